// A step runs in two passes. The first writes the cache, and leaves each token's rotated queries
// where its result will go. The second attends: by tiles for a prompt's tokens, and by parts of
// the keys for later ones. Those sum in different orders, so only the token may decide which.
#include "paged_attention.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "attention_tasks.h"
#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kSerialFloats = 8192;  // Of a first pass that is not worth sharing.
constexpr int64_t kTasksPerThread = 8;   // At least, if the keys can be cut so finely.

// Some work that is done for each key head.
struct Task {
  int64_t token;
  int64_t tokens, first_pair;  // For a tile: the run of tokens, and its place among their pairs.
  Interval parts;              // Otherwise `tokens` is 0, and these are parts of one token's keys.
  int64_t shared = -1;         // If other tasks have its other parts, the index of their results.
};

// The results of all parts, for the query heads of one token and key head.
struct Partials {
  static int64_t Bytes(int64_t heads, int64_t size) {
    return 64 + WholeLines(kMaxParts * heads * (size * sizeof(float) + sizeof(PartialSoftmax)));
  }

  Partials(char* memory, int64_t heads, int64_t size)
      : parts_done(reinterpret_cast<std::atomic<int64_t>*>(memory)),
        sums(reinterpret_cast<float*>(memory + 64)),
        softmaxes(reinterpret_cast<PartialSoftmax*>(sums + kMaxParts * heads * size)) {}

  std::atomic<int64_t>* parts_done;
  float* sums;                // [parts, heads, size]
  PartialSoftmax* softmaxes;  // [parts, heads]
};

// A calling thread keeps this between calls, so that a step allocates nothing.
struct Workspace {
  std::vector<int32_t> key_ranges;  // [tokens, 2]
  std::vector<Task> tasks;
  Buffer partials{0};
  int64_t partials_bytes = 0;
};

class Step {
 public:
  Step(const Kernels& kernels, const PagedAttention& step, Workspace& workspace)
      : kernels_(kernels), s_(step), workspace_(workspace), group_(step.heads / step.key_heads) {}

  void Run() {
    const int64_t keys = FindKeyRanges();
    ReservePartials(PlanTasks(keys));
    const int64_t floats = s_.tokens * (s_.heads + 2 * s_.key_heads) * s_.size;
    ParallelIf(floats > kSerialFloats, s_.tokens, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) Prepare(token);
    });
    // Tasks are in order of key head, so the tokens of a sequence find its keys in the CPU's cache.
    const int64_t count = workspace_.tasks.size();
    const double work = 1.0 * keys * s_.heads * s_.size;
    ParallelIf(work > kSerialWork, s_.key_heads * count, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) Attend(workspace_.tasks[i % count], i / count);
    });
  }

 private:
  bool IsPadding(int64_t token) const {
    const int64_t sequence = s_.sequences[token], position = s_.positions[token];
    return sequence < 0 || sequence >= s_.sequence_count || position < 0 ||
           position >= s_.table_width * kPage;
  }

  bool TakesTiles(int64_t token) const {
    const bool in_prompt = s_.positions[token] < s_.prompt_lengths[s_.sequences[token]];
    return in_prompt || s_.size % kernels_.lanes != 0;
  }

  const int32_t* TableOf(int64_t token) const {
    return s_.table + s_.sequences[token] * s_.table_width;
  }

  Interval KeysOf(int64_t token) const {
    const int64_t end = IsPadding(token) ? 0 : s_.positions[token] + 1;
    return {std::max<int64_t>(0, end - s_.window), end};
  }

  // Returns how many keys the tokens see in all.
  int64_t FindKeyRanges() {
    workspace_.key_ranges.resize(2 * s_.tokens);
    int64_t total = 0;
    for (int64_t token = 0; token < s_.tokens; ++token) {
      const Interval keys = KeysOf(token);
      workspace_.key_ranges[2 * token] = keys.begin;
      workspace_.key_ranges[2 * token + 1] = keys.end;
      total += keys.end - keys.begin;
    }
    return total;
  }

  // Returns how many tokens are cut into several tasks.
  int64_t PlanTasks(int64_t all_keys) {
    std::vector<Task>& tasks = workspace_.tasks;
    tasks.clear();
    const int64_t keys_in_task = CeilDiv(all_keys * s_.key_heads, kTasksPerThread * Threads());
    int64_t shared = 0;
    for (int64_t token = 0, end; token < s_.tokens; token = end) {
      end = token + 1;
      if (IsPadding(token)) continue;
      if (TakesTiles(token)) {
        const int32_t sequence = s_.sequences[token];
        while (end < s_.tokens && s_.sequences[end] == sequence && !IsPadding(end) &&
               TakesTiles(end))
          ++end;
        const int64_t tiles = CeilDiv((end - token) * group_, kernels_.query_tile);
        for (int64_t i = 0; i < tiles; ++i) {
          tasks.push_back({token, end - token, TileInTurn(i, tiles) * kernels_.query_tile, {}});
        }
        continue;
      }
      const Interval keys = KeysOf(token);
      const int64_t parts = KeyParts(keys).count();
      const int64_t wanted = Threads() > 1 ? CeilDiv(keys.end - keys.begin, keys_in_task) : 1;
      const int64_t cuts = std::min(parts, wanted), index = cuts > 1 ? shared++ : -1;
      for (int64_t i = 0; i < cuts; ++i) {
        tasks.push_back({token, 0, 0, {parts * i / cuts, parts * (i + 1) / cuts}, index});
      }
    }
    return shared;
  }

  // Each thread has partials of its own, and after them come those that several tasks share.
  void ReservePartials(int64_t shared_tokens) {
    const int64_t count = Threads() + shared_tokens * s_.key_heads;
    if (const int64_t bytes = count * Partials::Bytes(group_, s_.size);
        bytes > workspace_.partials_bytes) {
      workspace_.partials = Buffer(bytes);
      workspace_.partials_bytes = bytes;
    }
    for (int64_t i = Threads(); i < count; ++i)
      new (PartialsAt(i).parts_done) std::atomic<int64_t>(0);
  }

  Partials PartialsAt(int64_t index) const {
    return {workspace_.partials.data() + index * Partials::Bytes(group_, s_.size), group_, s_.size};
  }

  void Prepare(int64_t token) const {
    if (IsPadding(token)) {
      std::fill_n(s_.out + token * s_.heads * s_.size, s_.heads * s_.size, 0.0f);
      return;
    }
    const int64_t position = s_.positions[token], page = TableOf(token)[position / kPage];
    const bool writes = s_.k && 0 <= page && page < s_.pages;
    kernels_.prepare_token(s_, token,
                           writes ? page * s_.key_heads * 2 * kPage + position % kPage : -1);
  }

  // Some adjacent tokens of one sequence, as a call of plain attention.
  Attention View(int64_t token, int64_t tokens) const {
    Attention a{};
    a.q = a.out = s_.out + token * s_.heads * s_.size;
    a.k = s_.pool, a.type = s_.type, a.table = TableOf(token), a.pages = s_.pages;
    const int element = s_.type == CacheType::kF32 ? 4 : s_.type == CacheType::kInt8 ? 1 : 2;
    a.v = static_cast<const char*>(s_.pool) + kPage * s_.size * element;
    if (s_.scales) a.key_scale = s_.scales, a.value_scale = s_.scales + kPage;
    a.key_range = &workspace_.key_ranges[2 * token];
    a.batch = 1, a.queries = tokens, a.keys = s_.table_width * kPage;
    a.heads = s_.heads, a.key_heads = s_.key_heads, a.size = s_.size;
    a.scale = s_.scale, a.sinks = s_.sinks, a.masked_score = -__builtin_inff();
    return a;
  }

  void Attend(const Task& task, int64_t key_head) const {
    if (task.tokens > 0) {
      return kernels_.attend_tile(View(task.token, task.tokens), 0, key_head, task.first_pair);
    }
    const Attention a = View(task.token, 1);
    const KeyParts parts(KeysOf(task.token));
    const Interval heads{key_head * group_, (key_head + 1) * group_};
    const bool is_shared = task.shared >= 0;
    const Partials partials =
        PartialsAt(is_shared ? Threads() + task.shared * s_.key_heads + key_head : ThreadIndex());
    for (int64_t i = task.parts.begin; i < task.parts.end; ++i) {
      kernels_.attend_keys(a, 0, 0, parts[i], heads, partials.softmaxes + i * group_,
                           partials.sums + i * group_ * s_.size);
    }
    // The task that finishes last merges, since until then others still read the queries.
    const int64_t own = task.parts.end - task.parts.begin;
    if (is_shared && (*partials.parts_done += own) < parts.count()) return;
    kernels_.merge_parts(a, 0, 0, parts.count(), heads, partials.softmaxes, partials.sums);
  }

  const Kernels& kernels_;
  const PagedAttention& s_;
  Workspace& workspace_;
  const int64_t group_;
};

}  // namespace

void AttendPaged(const Kernels& kernels, const PagedAttention& step) {
  thread_local Workspace workspace;
  Step(kernels, step, workspace).Run();
}

}  // namespace bitfold

// A step runs in two passes. The first writes the cache, and leaves each token's rotated queries
// where its result will go. The second attends: by tiles for a prompt's tokens, and by parts of
// the keys for later ones. Those sum in different orders, so only the token may decide which.
#include <algorithm>
#include <atomic>
#include <vector>

#include "attention_tasks.h"
#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kSerialFloats = 8192;  // Of a first pass that is not worth sharing.
constexpr int64_t kTasksPerThread = 4;   // At least, if the keys can be cut so finely.

// Some tiles of queries, or some parts of one token's keys.
struct Task {
  int64_t token;
  Interval key_heads;
  int64_t tokens;  // In the run whose tiles these are, or 0 for parts of the keys.
  Interval parts;  // The tiles, or the parts.
  int64_t shared;  // If other tasks have the other parts, the index of their partials.
};

// The results of all parts, for some query heads of one token.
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

// A calling thread keeps this between calls, so that decoding allocates nothing.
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
    FindKeyRanges();
    ReservePartials(PlanTasks());
    const int64_t floats = s_.tokens * (s_.heads + 2 * s_.key_heads) * s_.size;
    // A page's first token writes the centres that its others need, so they share a task.
    const auto follows = [&](int64_t token) {
      return s_.centres && 0 < token && token < s_.tokens && s_.positions[token] % kPage != 0 &&
             s_.sequences[token] == s_.sequences[token - 1];
    };
    ParallelIf(floats > kSerialFloats, s_.tokens, [&](int64_t begin, int64_t end) {
      while (follows(begin)) ++begin;
      while (follows(end)) ++end;
      for (int64_t token = begin; token < end; ++token) Prepare(token);
    });
    const std::vector<Task>& tasks = workspace_.tasks;
    const double work = 1.0 * all_keys_ * s_.heads * s_.size;
    const Scratch scratch(tile_bytes_);
    ParallelIf(work > kSerialWork, tasks.size(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) Attend(tasks[i], scratch.Own());
    });
  }

 private:
  bool IsPadding(int64_t token) const {
    const int64_t sequence = s_.sequences[token], position = s_.positions[token];
    return sequence < 0 || sequence >= s_.sequence_count || position < 0 ||
           position >= s_.table_width * kPage;
  }

  bool TakesTiles(int64_t token) const {
    if (IsPadding(token)) return false;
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

  void FindKeyRanges() {
    workspace_.key_ranges.resize(2 * s_.tokens);
    for (int64_t token = 0; token < s_.tokens; ++token) {
      const Interval keys = KeysOf(token);
      workspace_.key_ranges[2 * token] = keys.begin;
      workspace_.key_ranges[2 * token + 1] = keys.end;
      all_keys_ += keys.end - keys.begin, all_parts_ += KeyParts(keys).count();
    }
  }

  // Returns how many partials are shared between tasks.
  int64_t PlanTasks() {
    std::vector<Task>& tasks = workspace_.tasks;
    tasks.clear();
    // A task with all heads reads whole pages in order, so heads split only if parts are few.
    const int64_t wanted = Threads() > 1 ? kTasksPerThread * Threads() : 1;
    key_heads_in_task_ = 2 * all_parts_ < wanted ? 1 : s_.key_heads;
    const int64_t keys_in_task = CeilDiv(all_keys_ * s_.key_heads / key_heads_in_task_, wanted);
    int64_t shared = 0;
    for (int64_t token = 0, end; token < s_.tokens; token = end) {
      end = token + 1;
      if (IsPadding(token)) continue;
      if (TakesTiles(token)) {
        while (end < s_.tokens && s_.sequences[end] == s_.sequences[token] && TakesTiles(end))
          ++end;
        PlanTiles(token, end - token);
        continue;
      }
      const Interval keys = KeysOf(token);
      const int64_t parts = KeyParts(keys).count();
      const int64_t cuts = std::min(parts, CeilDiv(keys.end - keys.begin, keys_in_task));
      for (int64_t head = 0; head < s_.key_heads; head += key_heads_in_task_) {
        const int64_t index = cuts > 1 ? Threads() + shared++ : -1;
        for (int64_t i = 0; i < cuts; ++i) {
          const Interval own{parts * i / cuts, parts * (i + 1) / cuts};
          tasks.push_back({token, {head, head + key_heads_in_task_}, 0, own, index});
        }
      }
    }
    return shared;
  }

  void PlanTiles(int64_t token, int64_t tokens) {
    const TileBlocks blocks(kernels_, tokens * group_, s_.size, s_.key_heads);
    tile_bytes_ = std::max(tile_bytes_, kernels_.attention_bytes(s_.size, blocks.most_tiles()));
    for (int64_t head = 0; head < s_.key_heads; ++head) {
      for (int64_t turn = 0; turn < blocks.count(); ++turn) {
        workspace_.tasks.push_back({token, {head, head + 1}, tokens, blocks[turn], -1});
      }
    }
  }

  // Each thread has partials of its own, and after them come those that tasks share.
  void ReservePartials(int64_t shared) {
    const int64_t count = Threads() + shared;
    const int64_t bytes = count * Partials::Bytes(key_heads_in_task_ * group_, s_.size);
    if (bytes > workspace_.partials_bytes) {
      workspace_.partials = Buffer(bytes);
      workspace_.partials_bytes = bytes;
    }
    for (int64_t i = Threads(); i < count; ++i) {
      new (PartialsAt(i).parts_done) std::atomic<int64_t>(0);
    }
  }

  Partials PartialsAt(int64_t index) const {
    const int64_t heads = key_heads_in_task_ * group_;
    return {workspace_.partials.data() + index * Partials::Bytes(heads, s_.size), heads, s_.size};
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
    const int bits = s_.type == CacheType::kF32    ? 32
                     : !s_.centres                 ? 16
                     : s_.type == CacheType::kInt8 ? 8
                                                   : 4;
    a.v = static_cast<const char*>(s_.pool) + kPage * s_.size * bits / 8;
    a.shares = s_.shares, a.centres = s_.centres;
    if (s_.scales) a.key_scale = s_.scales, a.value_scale = s_.scales + kPage;
    a.key_range = &workspace_.key_ranges[2 * token];
    a.batch = 1, a.queries = tokens, a.keys = KeysOf(token + tokens - 1).end;
    a.heads = s_.heads, a.key_heads = s_.key_heads, a.size = s_.size;
    a.scale = s_.scale, a.rounds = s_.rounds, a.sinks = s_.sinks;
    a.masked_score = -__builtin_inff();
    if (const int64_t keys = s_.table_width * kPage; s_.bias) {
      const OverScores bias{s_.bias + token * s_.heads * keys, 0, keys, s_.heads * keys};
      a.edits[a.edit_count++] = {ScoreEdit::kAdd, 0, bias};
    }
    return a;
  }

  void Attend(const Task& task, char* scratch) const {
    const Attention a = View(task.token, std::max<int64_t>(task.tokens, 1));
    if (task.tokens > 0)
      return kernels_.attend_tiles(a, 0, task.key_heads.begin, task.parts, scratch);
    const KeyParts parts(KeysOf(task.token));
    const Partials partials = PartialsAt(task.shared >= 0 ? task.shared : ThreadIndex());
    for (int64_t i = task.parts.begin; i < task.parts.end; ++i) {
      const int64_t first = i * key_heads_in_task_ * group_;
      kernels_.attend_keys(a, 0, 0, parts[i], task.key_heads, partials.softmaxes + first,
                           partials.sums + first * s_.size);
    }
    // The task that finishes last merges, since until then others still read the queries.
    const int64_t own = task.parts.end - task.parts.begin;
    if (task.shared >= 0 && (*partials.parts_done += own) < parts.count()) return;
    kernels_.merge_parts(a, 0, 0, parts.count(), task.key_heads, partials.softmaxes, partials.sums);
  }

  const Kernels& kernels_;
  const PagedAttention& s_;
  Workspace& workspace_;
  const int64_t group_;
  int64_t all_keys_ = 0, all_parts_ = 0;  // Summed over the tokens.
  int64_t key_heads_in_task_ = 0;         // Unless it has tiles.
  int64_t tile_bytes_ = 0;                // The scratch that any task's tiles need.
};

}  // namespace

void AttendPaged(const Kernels& kernels, const PagedAttention& step) {
  thread_local Workspace workspace;
  Step(kernels, step, workspace).Run();
}

}  // namespace bitfold

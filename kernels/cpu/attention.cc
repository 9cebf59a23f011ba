#include <algorithm>
#include <memory>

#include "attention_tasks.h"
#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

// Many queries: a task is a block of them, which reads its keys and values once.
void AttendByTile(const Kernels& kernels, const Attention& a) {
  const int64_t key_heads = a.batch * a.key_heads;
  const TileBlocks blocks(kernels, a.queries * (a.heads / a.key_heads), a.size, key_heads);
  const Scratch scratch(kernels.attention_bytes(a.size, blocks.most_tiles()));
  const double work = 1.0 * a.batch * a.queries * a.heads * a.keys * a.size;
  ParallelIf(work > kSerialWork, key_heads * blocks.count(), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t head = task / blocks.count();
      kernels.attend_tiles(a, head / a.key_heads, head % a.key_heads, blocks[task % blocks.count()],
                           scratch.Own());
    }
  });
}

// Few queries: a task is a part of one's keys.
void AttendByKeys(const Kernels& kernels, const Attention& a) {
  struct Part {
    int64_t query;
    Interval keys;
  };
  std::vector<Part> parts;
  parts.reserve(kMaxParts);
  double work = 0;
  for (int64_t query = 0; query < a.batch * a.queries; ++query) {
    const int64_t begin = std::clamp<int64_t>(a.key_range[2 * query], 0, a.keys);
    const int64_t end = std::clamp<int64_t>(a.key_range[2 * query + 1], begin, a.keys);
    work += 1.0 * (end - begin) * a.heads * a.size;
    const KeyParts own({begin, end});
    for (int64_t i = 0; i < own.count(); ++i) parts.push_back({query, own[i]});
  }

  const int64_t count = parts.size(), width = a.heads * a.size;
  const std::unique_ptr<PartialSoftmax[]> softmaxes(new PartialSoftmax[count * a.heads]);
  const std::unique_ptr<float[]> sums(new float[count * width]);
  // With fewer parts than threads, each key head is a task of its own.
  const int64_t cuts = count < Threads() ? a.key_heads : 1, each = a.key_heads / cuts;
  ParallelIf(work > kSerialWork, count * cuts, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t i = task / cuts, head = task % cuts * each, first = task * (a.heads / cuts);
      const Part& part = parts[i];
      kernels.attend_keys(a, part.query / a.queries, part.query % a.queries, part.keys,
                          {head, head + each}, &softmaxes[first], &sums[first * a.size]);
    }
  });

  for (int64_t query = 0, begin = 0, end = 0; query < a.batch * a.queries; ++query, begin = end) {
    while (end < count && parts[end].query == query) ++end;
    kernels.merge_parts(a, query / a.queries, query % a.queries, end - begin, {0, a.key_heads},
                        &softmaxes[begin * a.heads], &sums[begin * width]);
  }
}

}  // namespace

void Attend(const Kernels& kernels, const Attention& a) {
  const bool few = a.queries == 1 || 3 * a.queries * (a.heads / a.key_heads) < kernels.query_tile;
  // A short text must be rounded as it would be with more padding.
  const bool is_rounded_text = a.rounds && a.queries == a.keys;
  const bool is_by_keys = few && !is_rounded_text && a.size % kernels.lanes == 0;
  (is_by_keys ? AttendByKeys : AttendByTile)(kernels, a);
}

}  // namespace bitfold

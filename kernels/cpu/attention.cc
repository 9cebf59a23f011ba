#include <algorithm>
#include <cmath>
#include <memory>

#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kMinKeysInPart = 32, kMaxParts = 16;
constexpr double kSerialWork = 30'000;  // Multiply-adds that are not worth sharing.

// Many queries: a task is a tile of them, which reads its keys and values once.
void AttendByTile(const Kernels& kernels, const Attention& a) {
  const int64_t tiles = CeilDiv(a.queries * (a.heads / a.key_heads), kernels.query_tile);
  const double work = 1.0 * a.batch * a.queries * a.heads * a.keys * a.size;
  ParallelIf(work > kSerialWork, a.batch * a.key_heads * tiles, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      // Under a causal mask late tiles cost the most, so alternate them with early ones.
      const int64_t head = task / tiles, turn = task % tiles;
      const int64_t tile = turn % 2 ? turn / 2 : tiles - 1 - turn / 2;
      kernels.attend_tile(a, head / a.key_heads, head % a.key_heads, tile * kernels.query_tile);
    }
  });
}

// Writes one head's output from its parts, which lie `a.heads` apart.
void Merge(const Attention& a, int64_t parts, const PartialSoftmax* softmaxes, const float* sums,
           float sink, float* out) {
  float max = sink, weights[kMaxParts];
  for (int64_t i = 0; i < parts; ++i) max = std::max(max, softmaxes[i * a.heads].max);
  float total = sink == -INFINITY ? 0 : std::exp(sink - max);
  for (int64_t i = 0; i < parts; ++i) {
    weights[i] = parts == 1 && !a.sinks ? 1 : std::exp(softmaxes[i * a.heads].max - max);
    total += weights[i] * softmaxes[i * a.heads].sum;
  }
  std::fill_n(out, a.size, total == 0 ? a.empty : 0);
  if (total == 0) return;
  for (int64_t i = 0; i < parts; ++i) {
    const float weight = weights[i] / total, *part = sums + i * a.heads * a.size;
    for (int64_t h = 0; h < a.size; ++h) out[h] += weight * part[h];
  }
}

// Few queries: a task is a part of one's keys. The parts depend on that query's range alone, so
// its result is the same in any batch and with any number of threads.
void AttendByKeys(const Kernels& kernels, const Attention& a) {
  struct Part {
    int64_t query;
    Interval keys;
  };
  std::vector<Part> parts;
  parts.reserve(kMaxParts);
  double work = 0;
  for (int64_t query = 0; query < a.batch * a.queries; ++query) {
    int64_t begin = std::clamp<int64_t>(a.key_range[2 * query], 0, a.keys);
    const int64_t end = std::clamp<int64_t>(a.key_range[2 * query + 1], begin, a.keys);
    const int64_t step = CeilDiv(end - begin, kMaxParts * kMinKeysInPart) * kMinKeysInPart;
    work += 1.0 * (end - begin) * a.heads * a.size;
    for (; begin < end; begin += step)
      parts.push_back({query, {begin, std::min(begin + step, end)}});
  }

  const int64_t count = parts.size(), width = a.heads * a.size;
  const std::unique_ptr<PartialSoftmax[]> softmaxes(new PartialSoftmax[count * a.heads]);
  const std::unique_ptr<float[]> sums(new float[count * width]);
  // With fewer parts than threads, each key head is a task of its own.
  const int64_t cuts = count < Threads() ? a.key_heads : 1, heads = a.heads / cuts;
  ParallelIf(work > kSerialWork, count * cuts, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t i = task / cuts, head = task % cuts * heads;
      const Part& part = parts[i];
      kernels.attend_keys(a, part.query / a.queries, part.query % a.queries, part.keys,
                          {head, head + heads}, &softmaxes[i * a.heads], &sums[i * width]);
    }
  });

  for (int64_t query = 0, begin = 0, end = 0; query < a.batch * a.queries; ++query, begin = end) {
    while (end < count && parts[end].query == query) ++end;
    for (int64_t head = 0; head < a.heads; ++head) {
      const int64_t first = end > begin ? begin * a.heads + head : 0;
      const float sink = a.sinks ? a.sinks[query / a.queries * a.heads + head] : -INFINITY;
      Merge(a, end - begin, softmaxes.get() + first, sums.get() + first * a.size, sink,
            a.out + query * width + head * a.size);
    }
  }
}

}  // namespace

void Attend(const Kernels& kernels, const Attention& a) {
  const bool few = a.queries == 1 || 3 * a.queries * (a.heads / a.key_heads) < kernels.query_tile;
  few&& a.size % kernels.lanes == 0 ? AttendByKeys(kernels, a) : AttendByTile(kernels, a);
}

}  // namespace bitfold

// Attention for one query, as in decoding: a vector holds part of a head, and the query heads
// that share a key head are served by one pass over it.
#pragma once

#include "cache.h"
#include "prefetch.h"

namespace bitfold {
namespace {

// `count` consecutive keys of one key head, met by `kHeads` query heads.
template <typename T, int kHeads>
class KeyRun {
 public:
  KeyRun(const Attention& a, int64_t key, int count, int64_t slot, int64_t next_slot)
      : a_(a),
        key_(key),
        slot_(slot),
        stride_(SlotStep(a) * a.size),
        count_(count),
        next_keys_(From(a.k, next_slot)),
        next_values_(From(a.v, next_slot)) {}

  // Folds the run into the heads' running softmaxes and sums.
  void Attend(int64_t batch, int64_t query, int64_t head, PartialSoftmax* softmaxes, float* sums) {
    Score(a_.q + ((batch * a_.queries + query) * a_.heads + head) * a_.size);
    float decays[kHeads];
    hidden_ = a_.masked_score == kMasked ? ~0u : 0;
    for (int h = 0; h < kHeads; ++h) {
      float* row = weights_[h];
      ScaleBy(a_.key_scale, row);
      for (int i = 0; i < a_.edit_count; ++i) Edit(a_.edits[i], batch, query, head + h, row);
      hidden_ &= ~Mask(a_.mask, a_.masked_score, batch, query, head + h, row);
      decays[h] = Soften(row, softmaxes[h]);
      Mask(a_.kept, 0, batch, query, head + h, row);
    }
    constexpr int kWide = kRegisters / 8;
    int64_t at = 0;
    for (; at + kWide * kLanes <= a_.size; at += kWide * kLanes) AddValues<kWide>(at, decays, sums);
    for (; at < a_.size; at += kLanes) AddValues<1>(at, decays, sums);
  }

 private:
  Prefetcher From(const void* cache, int64_t slot) const {
    const int64_t bytes = a_.size * sizeof(T);
    return {cache, slot * bytes, bytes};
  }

  // Leaves in each head's vector the dot products with `kKeys` keys, each spread over
  // `kLanes / kKeys` lanes. Past the run's end, its last key stands in.
  template <int kKeys>
  BITFOLD_INLINE void Dots(const float* q, int first, F32 (&dots)[kHeads]) {
    F32 halves[2][kHeads] = {};
    if constexpr (kKeys > 2) {
      Dots<kKeys / 2>(q, first, halves[0]);
      Dots<kKeys / 2>(q, first + kKeys / 2, halves[1]);
    } else {
      next_keys_.Step<kMaxHead * sizeof(T)>(), next_keys_.Step<kMaxHead * sizeof(T)>();
      const T* keys = static_cast<const T*>(a_.k) + slot_ * a_.size;
      const T* pair[2] = {keys + Min(first, count_ - 1) * stride_,
                          keys + Min(first + 1, count_ - 1) * stride_};
      for (int64_t at = 0; at < a_.size; at += kLanes) {
        BITFOLD_UNROLL
        for (int i = 0; i < 2 * kHeads; ++i) {
          halves[i % 2][i / 2] +=
              LoadCached(pair[i % 2] + at) * Load<F32>(q + i / 2 * a_.size + at);
        }
      }
    }
    BITFOLD_UNROLL
    for (int h = 0; h < kHeads; ++h) dots[h] = AddPairs(halves[0][h], halves[1][h], LaneIndices{});
  }

  void Score(const float* q) {
    for (int first = 0; first < count_; first += kLanes) {
      F32 dots[kHeads];
      Dots<kLanes>(q, first, dots);
      BITFOLD_UNROLL
      for (int h = 0; h < kHeads; ++h) Store(weights_[h] + first, dots[h] * a_.scale);
    }
  }

  void ScaleBy(const float* scales, float* row) const {
    for (int i = 0; scales && i < count_; ++i) row[i] *= scales[slot_ + i * SlotStep(a_)];
  }

  // Puts `fill` where the mask is false, and returns a bit for each key where it is true.
  BITFOLD_INLINE uint32_t Mask(const OverScores& mask, float fill, int64_t batch, int64_t query,
                               int64_t head, float* row) const {
    if (!mask.data) return ~0u;
    const uint32_t seen = MaskBits(RowOf<uint8_t>(mask, batch, query, head) + key_, count_);
    for (int i = 0; i < count_; ++i) row[i] = seen >> i & 1 ? row[i] : fill;
    return seen;
  }

  void Edit(const ScoreEdit& edit, int64_t batch, int64_t query, int64_t head, float* row) const {
    if (edit.kind == ScoreEdit::kMask) {
      Mask(edit.operand, edit.constant, batch, query, head, row);
      return;
    }
    const float* operand = RowOf<float>(edit.operand, batch, query, head);
    for (int i = 0; i < count_; i += kLanes) {
      const F32 values = operand ? LoadFirst(operand + key_ + i, count_ - i) : F32{};
      Store(row + i, Edited(edit.kind, edit.constant, Load<F32>(row + i), values));
    }
  }

  // Turns one head's scores into weights, and returns the factor by which earlier ones shrink.
  BITFOLD_INLINE float Soften(float* row, PartialSoftmax& softmax) const {
    for (int i = count_; i % kLanes; ++i) row[i] = kMasked;
    F32 max = Splat(softmax.max), sum{};
    for (int i = 0; i < count_; i += kLanes) max = Max(Load<F32>(row + i), max);
    max = MaxOfLanes(max);
    for (int i = 0; i < count_; i += kLanes) {
      const F32 weights = Exp(Load<F32>(row + i) - max);
      Store(row + i, weights);
      sum += weights;
    }
    ScaleBy(a_.value_scale, row);
    const float decay = Exp(softmax.max - max)[0];
    softmax = {max[0], softmax.sum * decay + SumOfLanes(sum)};
    return decay;
  }

  template <int kVectors>
  BITFOLD_INLINE void AddValues(int64_t at, const float* decays, float* sums) {
    F32 totals[kHeads][kVectors];
    const auto sum = [&](int i) {
      return sums + i / kVectors * a_.size + at + i % kVectors * kLanes;
    };
    BITFOLD_UNROLL
    for (int i = 0; i < kHeads * kVectors; ++i) {
      totals[i / kVectors][i % kVectors] = Load<F32>(sum(i)) * decays[i / kVectors];
    }
    const T* value = static_cast<const T*>(a_.v) + slot_ * a_.size + at;
    for (int key = 0; key < count_; ++key) {
      if (at == 0) next_values_.Step<kMaxHead * sizeof(T)>();
      if (hidden_ >> key & 1) continue;
      BITFOLD_UNROLL
      for (int i = 0; i < kHeads * kVectors; ++i) {
        const int h = i / kVectors, v = i % kVectors;
        totals[h][v] += LoadCached(value + key * stride_ + v * kLanes) * weights_[h][key];
      }
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kHeads * kVectors; ++i) Store(sum(i), totals[i / kVectors][i % kVectors]);
  }

  const Attention& a_;
  const int64_t key_, slot_, stride_;
  const int count_;
  uint32_t hidden_;  // A bit for each key that no head sees, whose value may be NaN.
  Prefetcher next_keys_, next_values_;
  alignas(64) float weights_[kHeads][kPage];
};

// Where the `kPage` vectors start that a run fetches ahead.
BITFOLD_INLINE int64_t NextSlot(const Attention& a, int64_t batch, int64_t key, int64_t key_head) {
  if (a.table) return SlotOf(a, batch, key, key_head);
  // The heads of a key lie together, so each key head fetches its share of the next run in order.
  return SlotOf(a, batch, key, 0) + key_head * kPage;
}

void AttendKeys(const Attention& a, int64_t batch, int64_t query, Interval keys, Interval heads,
                PartialSoftmax* softmaxes, float* sums) {
  for (int64_t i = 0; i < heads.end - heads.begin; ++i) softmaxes[i] = {kLowestScore, 0};
  __builtin_memset(sums, 0, (heads.end - heads.begin) * a.size * sizeof(float));
  const int64_t group = a.heads / a.key_heads;
  WithCacheType(a.type, [&](auto element) {
    for (int64_t key = keys.begin, next; key < keys.end; key = next) {
      next = Min((key / kPage + 1) * kPage, keys.end);
      for (int64_t head = heads.begin; head < heads.end;) {
        const int64_t slot = SlotOf(a, batch, key, head / group), i = head - heads.begin;
        if (slot < 0) break;
        const auto attend = [&](auto at_once) {
          KeyRun<decltype(element), decltype(at_once)::value>(
              a, key, next - key, slot, NextSlot(a, batch, next, head / group))
              .Attend(batch, query, head, softmaxes + i, sums + i * a.size);
          head += at_once;
        };
        switch (group - head % group) {
          case 1:
            attend(std::integral_constant<int, 1>{});
            break;
          case 2:
            attend(std::integral_constant<int, 2>{});
            break;
          case 3:
            attend(std::integral_constant<int, 3>{});
            break;
          default:
            attend(std::integral_constant<int, 4>{});
        }
      }
    }
  });
}

void MergeParts(const Attention& a, int64_t batch, int64_t query, int64_t parts, Interval heads,
                const PartialSoftmax* softmaxes, const float* sums) {
  const int64_t count = heads.end - heads.begin, size = a.size;
  for (int64_t head = heads.begin; head < heads.end; ++head, ++softmaxes, sums += size) {
    const float sink = a.sinks ? a.sinks[batch * a.heads + head] : kMasked;
    float max = Max(sink, kLowestScore), weights[kMaxParts];
    for (int64_t i = 0; i < parts; ++i) max = Max(softmaxes[i * count].max, max);
    float total = Exp(Splat(sink - max))[0];
    for (int64_t i = 0; i < parts; ++i) {
      weights[i] = Exp(Splat(softmaxes[i * count].max - max))[0];
      total += weights[i] * softmaxes[i * count].sum;
    }
    float* out = a.out + ((batch * a.queries + query) * a.heads + head) * size;
    for (int64_t at = 0; at < size; at += kLanes) {
      F32 sum{};
      for (int64_t i = 0; i < parts; ++i)
        sum += weights[i] * Load<F32>(sums + i * count * size + at);
      Store(out + at, total == 0 ? Splat(a.empty) : sum * (1 / total));
    }
  }
}

}  // namespace
}  // namespace bitfold

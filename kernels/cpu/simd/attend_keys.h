// Attention for one query, as in decoding: a vector holds part of a head, and the query heads
// that share a key head are served by one pass over it.
#pragma once

#include "attend_codes.h"
#include "cache_codes.h"
#include "prefetch.h"

namespace bitfold {
namespace {

// Narrows each of some vectors to `kLanes / kCount` lanes with the same sum, and joins them.
template <int kCount>
BITFOLD_INLINE F32 AddNeighbours(const F32* x) {
  if constexpr (kCount == 1) {
    return x[0];
  } else {
    return AddPairs(AddNeighbours<kCount / 2>(x), AddNeighbours<kCount / 2>(x + kCount / 2),
                    LaneIndices{});
  }
}

// `count` consecutive keys of one key head, met by `kHeads` query heads.
template <typename T, int kHeads>
class KeyRun {
 public:
  KeyRun(const Attention& a, int64_t key, int count, int64_t slot, int64_t next_slot)
      : a_(a),
        key_(key),
        slot_(slot),
        next_slot_(next_slot),
        size_(a.size),
        stride_(SlotStep(a) * a.size),
        keys_(static_cast<const T*>(a.k) + slot * a.size),
        count_(count) {}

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
    Prefetcher next = From(a_.v);
    int64_t at = 0;
    for (; at + kWide * kLanes <= a_.size; at += kWide * kLanes)
      AddValues<kWide>(at, decays, next, sums);
    for (; at < a_.size; at += kLanes) AddValues<1>(at, decays, next, sums);
  }

 private:
  // These share each load of a query. Their dot products take at most half of the registers.
  static constexpr int kKeysAtOnce = 8 * kHeads <= kRegisters ? 4 : 2;

  // Leaves in each head's vector the dot products with `kKeys` keys, each spread over
  // `kLanes / kKeys` lanes. Past the run's end, its last key stands in.
  template <int kKeys>
  BITFOLD_INLINE void Dots(const float* q, int first, Prefetcher& next, F32 (&dots)[kHeads]) const {
    F32 halves[2][kHeads];
    if constexpr (kKeys > kKeysAtOnce) {
      Dots<kKeys / 2>(q, first, next, halves[0]);
      Dots<kKeys / 2>(q, first + kKeys / 2, next, halves[1]);
      BITFOLD_UNROLL
      for (int h = 0; h < kHeads; ++h)
        dots[h] = AddPairs(halves[0][h], halves[1][h], LaneIndices{});
    } else {
      const T* keys[kKeys];
      BITFOLD_UNROLL
      for (int i = 0; i < kKeys; ++i) keys[i] = keys_ + Min(first + i, count_ - 1) * stride_;
      F32 sums[kHeads][kKeys] = {};
      int64_t at = 0;
      do {
        next.StepExactly<kKeys * kLanes * sizeof(T), kIntoL2>();
        BITFOLD_UNROLL
        for (int n = 0; n < kHeads * kKeys; ++n) {
          const int h = n / kKeys, i = n % kKeys;
          sums[h][i] += LoadCached(keys[i] + at) * Load<F32>(q + h * size_ + at);
        }
      } while ((at += kLanes) < size_);
      BITFOLD_UNROLL
      for (int h = 0; h < kHeads; ++h) dots[h] = AddNeighbours<kKeys>(sums[h]);
    }
  }

  void Score(const float* q) {
    Prefetcher next = From(a_.k);
    for (int first = 0; first < count_; first += kLanes) {
      F32 dots[kHeads];
      Dots<kLanes>(q, first, next, dots);
      BITFOLD_UNROLL
      for (int h = 0; h < kHeads; ++h) Store(weights_[h] + first, dots[h] * a_.scale);
    }
  }

  Prefetcher From(const void* cache) const {
    return {cache, next_slot_ * size_ * int64_t(sizeof(T)), 0};
  }

  void ScaleBy(const float* scales, float* row) const {
    if (!scales) return;
    if (const int64_t step = SlotStep(a_); step > 1) {
      for (int i = 0; i < count_; ++i) row[i] *= scales[slot_ + i * step];
      return;
    }
    for (int i = 0; i < count_; i += kLanes) {
      Store(row + i, Load<F32>(row + i) * LoadFirst(scales + slot_ + i, count_ - i));
    }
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
  BITFOLD_INLINE void AddValues(int64_t at, const float* decays, Prefetcher& next, float* sums) {
    F32 totals[kHeads][kVectors];
    const auto sum = [&](int i) {
      return sums + i / kVectors * size_ + at + i % kVectors * kLanes;
    };
    BITFOLD_UNROLL
    for (int i = 0; i < kHeads * kVectors; ++i) {
      totals[i / kVectors][i % kVectors] = Load<F32>(sum(i)) * decays[i / kVectors];
    }
    const T* value = static_cast<const T*>(a_.v) + slot_ * a_.size + at;
    for (int key = 0; key < count_; ++key) {
      next.StepExactly<kVectors * kLanes * sizeof(T), kIntoL2>();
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
  const int64_t key_, slot_, next_slot_, size_, stride_;
  const T* const keys_;
  const int count_;
  uint32_t hidden_;  // A bit for each key that no head sees, whose value may be NaN.
  alignas(64) float weights_[kHeads][kPage];
};

void AttendKeys(const Attention& a, int64_t batch, int64_t query, Interval keys, Interval key_heads,
                PartialSoftmax* softmaxes, float* sums) {
  const int64_t group = a.heads / a.key_heads, heads = (key_heads.end - key_heads.begin) * group;
  for (int64_t i = 0; i < heads; ++i) softmaxes[i] = {kLowestScore, 0};
  __builtin_memset(sums, 0, heads * a.size * sizeof(float));
  if (a.centres) {
    const auto attend = a.type == CacheType::kInt4 ? AttendCodes<Nibbles> : AttendCodes<int8_t>;
    return attend(a, query, keys, key_heads, softmaxes, sums);
  }
  WithCacheType(a.type, [&](auto element) {
    for (int64_t key = keys.begin, next; key < keys.end; key = next) {
      next = Min((key / kPage + 1) * kPage, keys.end);
      for (int64_t key_head = key_heads.begin, i = 0; key_head < key_heads.end; ++key_head) {
        const int64_t slot = SlotOf(a, batch, key, key_head);
        if (slot < 0) break;
        const int64_t next_slot = NextSlot(a, batch, key, key_head, key_heads);
        const auto attend = [&](auto at_once) {
          KeyRun<decltype(element), decltype(at_once)::value>(a, key, next - key, slot, next_slot)
              .Attend(batch, query, key_heads.begin * group + i, softmaxes + i, sums + i * a.size);
          i += at_once;
        };
        for (int64_t left = group; left >= 4; left -= 4) attend(std::integral_constant<int, 4>{});
        if (group % 4 == 3) attend(std::integral_constant<int, 3>{});
        if (group % 4 == 2) attend(std::integral_constant<int, 2>{});
        if (group % 4 == 1) attend(std::integral_constant<int, 1>{});
      }
    }
  });
}

void MergeParts(const Attention& a, int64_t batch, int64_t query, int64_t parts, Interval key_heads,
                const PartialSoftmax* softmaxes, const float* sums) {
  const int64_t group = a.heads / a.key_heads, size = a.size;
  const int64_t first = key_heads.begin * group, count = key_heads.end * group - first;
  for (int64_t head = first; head < first + count; ++head, ++softmaxes, sums += size) {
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
    if (a.centres) RotateHead<true>(out, size, out);
  }
}

}  // namespace
}  // namespace bitfold

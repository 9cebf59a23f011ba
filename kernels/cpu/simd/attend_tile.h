// Attention for many queries, as in prefill: each lane holds one (query, head) pair, so both
// products are small matmuls and the running softmax needs no sums across lanes.
#pragma once

#include "cache.h"
#include "prefetch.h"

namespace bitfold {
namespace {

constexpr int kQueryVectors = kLanes == 16 ? 2 : kRegisters == 32 ? 4 : 3;  // To stay in L1.
constexpr int kQueryTile = kQueryVectors * kLanes;
constexpr int kOutputsAtOnce = kLanes == 16 ? 8 : 4;
constexpr float kNegligible = 104;  // A score this far below the largest has a weight of 0.

// One value for each pair of the tile.
struct Across {
  F32 vectors[kQueryVectors];
};

// out[i] = out[i] * decay + the sum over j of factors[i * i_step + j * j_step] * terms[j], for i
// below `outputs`, rounded up. Without a decay, `out` is only written.
template <int kVectors>
__attribute__((noinline)) void Combine(const float* factors, int64_t i_step, int64_t j_step,
                                       const Across* terms, int64_t count, const Across* decay,
                                       Across* out, int64_t outputs) {
  constexpr int kSums = kOutputsAtOnce * kVectors;
  for (; outputs > 0; outputs -= kOutputsAtOnce) {
    F32 sums[kOutputsAtOnce][kVectors];
    BITFOLD_UNROLL
    for (int n = 0; n < kSums; ++n) {
      const int i = n / kVectors, v = n % kVectors;
      sums[i][v] = decay ? out[i].vectors[v] * decay->vectors[v] : F32{};
    }
    for (int64_t j = 0; j < count; ++j) {
      BITFOLD_UNROLL
      for (int n = 0; n < kSums; ++n) {
        const int i = n / kVectors, v = n % kVectors;
        sums[i][v] += factors[i * i_step + j * j_step] * terms[j].vectors[v];
      }
    }
    BITFOLD_UNROLL
    for (int n = 0; n < kSums; ++n) {
      out[n / kVectors].vectors[n % kVectors] = sums[n / kVectors][n % kVectors];
    }
    factors += kOutputsAtOnce * i_step, out += kOutputsAtOnce;
  }
}

// For each pair, a bit for each of a run of keys.
struct KeyBits {
  alignas(64) uint32_t of_pair[kQueryTile];
  uint32_t any, all;
};

class QueryTile {
 public:
  QueryTile(const Attention& a, int64_t batch, int64_t key_head, int64_t first)
      : a_(a), batch_(batch), key_head_(key_head), width_((a.size + kLanes - 1) / kLanes * kLanes) {
    const int64_t group = a.heads / a.key_heads;
    pairs_ = Min<int64_t>(kQueryTile, a.queries * group - first);
    vectors_ = (pairs_ + kLanes - 1) / kLanes;
    int64_t query = first / group, member = first % group;
    for (int pair = 0; pair < vectors_ * kLanes; ++pair) {  // Spare lanes repeat the last pair.
      queries_[pair] = query, heads_[pair] = key_head * group + member;
      const int32_t* range = a.key_range + 2 * (batch * a.queries + query);
      const int32_t start = Max(range[0], 0), stop = Min<int64_t>(range[1], a.keys);
      starts_[pair] = start, stops_[pair] = stop;
      if (start < stop) any_ = {Min(any_.start, start), Max(any_.stop, stop)};
      all_ = {Max(all_.start, start), Min(all_.stop, stop)};
      if (pair + 1 < pairs_ && ++member == group) ++query, member = 0;
    }
    const float scale = a.scale;
    ReadAcross(
        a.size, [&](int pair) { return a.q + Offset(pair); },
        [&](int64_t h, int v, F32 x) { q_[h].vectors[v] = x * scale; });
    __builtin_memset(out_, 0, width_ * sizeof(Across));
    for (int v = 0; v < vectors_; ++v) max_[v] = Splat(kLowestScore), sum_[v] = F32{};
    for (int v = 0; a.sinks && v < vectors_; ++v) {
      F32 sinks;
      for (int i = 0; i < kLanes; ++i) sinks[i] = a.sinks[batch * a.heads + heads_[v * kLanes + i]];
      max_[v] = Max(sinks, max_[v]), sum_[v] = Exp(sinks - max_[v]);
    }
  }

  template <typename T>
  void Attend() {
    // Keys that the mask hides from all pairs count only if some pair has seen nothing better.
    if (Sweep<T>(false) && MaskedScoresCount()) Sweep<T>(true);
    for (int v = 0; v < vectors_; ++v) {
      const F32 inverse = 1 / sum_[v];
      for (int64_t h = 0; h < a_.size; h += kLanes) {
        F32 block[kLanes];
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          block[i] = sum_[v] == 0 ? Splat(a_.empty) : out_[h + i].vectors[v] * inverse;
        }
        Transpose(block);
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          StoreFirst(a_.out + Offset(v * kLanes + i) + h, a_.size - h, block[i]);
        }
      }
    }
  }

 private:
  int64_t Offset(int pair) const {
    return ((batch_ * a_.queries + queries_[pair]) * a_.heads + heads_[pair]) * a_.size;
  }

  // Takes `count` floats from each pair's row, and calls `use(index, vector, values)`.
  template <typename Row, typename Use>
  BITFOLD_INLINE void ReadAcross(int64_t count, Row row, Use use) const {
    for (int v = 0; v < vectors_; ++v) {
      for (int64_t at = 0; at < count; at += kLanes) {
        F32 block[kLanes];
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes; ++i) block[i] = LoadFirst(row(v * kLanes + i) + at, count - at);
        Transpose(block);
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes; ++i) use(at + i, v, block[i]);
      }
    }
  }

  // Folds in the runs of keys that are `blank`, or those that are not. Returns whether it left any.
  template <typename T>
  bool Sweep(bool blank) {
    bool skipped = false;
    // Runs end where pages do, so the order of a pair's sums does not depend on the other pairs.
    for (int64_t key = any_.start, next; key < any_.stop; key = next) {
      next = Min<int64_t>((key / kPage + 1) * kPage, any_.stop);
      const int count = next - key;
      const int64_t slot = SlotOf(a_, batch_, key, key_head_);
      const int64_t next_slot = SlotOf(a_, batch_, next, key_head_);
      if (slot < 0) continue;
      KeyBits seen = Bits(a_.mask, key, count);
      if (key < all_.start || key + count > all_.stop) KeepToRanges(key, count, seen);
      if ((seen.any == 0) != blank) {
        skipped = true;
        continue;
      }
      Convert(static_cast<const T*>(a_.k), a_.key_scale, slot, next_slot, count);
      Multiply(width_, 1, q_, a_.size, nullptr, weights_, count);
      for (int i = 0; i < a_.edit_count; ++i) Edit(a_.edits[i], key, count);
      Mask(seen, a_.masked_score, count);
      const Across decay = Soften(count);
      if (a_.kept.data) Mask(Bits(a_.kept, key, count), 0, count);
      Convert(static_cast<const T*>(a_.v), a_.value_scale, slot, next_slot, count);
      uint32_t hidden = a_.masked_score == kMasked ? ~seen.any & Ones(count) : 0;
      for (; hidden; hidden &= hidden - 1) {  // A weight of 0 would not cancel a NaN.
        __builtin_memset(rows_ + __builtin_ctz(hidden) * width_, 0, width_ * sizeof(float));
      }
      Multiply(1, width_, weights_, count, &decay, out_, a_.size);
    }
    return skipped;
  }

  bool MaskedScoresCount() const {
    for (int pair = 0; pair < pairs_; ++pair) {
      if (max_[pair / kLanes][pair % kLanes] - a_.masked_score < kNegligible) return true;
    }
    return false;
  }

  // As Combine, with `rows_` for factors.
  template <int kVectors = kQueryVectors, typename... Arguments>
  BITFOLD_INLINE void Multiply(Arguments... arguments) {
    if constexpr (kVectors > 1) {
      if (vectors_ < kVectors) return Multiply<kVectors - 1>(arguments...);
    }
    Combine<kVectors>(rows_, arguments...);
  }

  // Copies keys or values into `rows_` as floats, padded with zeros as far as Combine reads.
  template <typename T>
  void Convert(const T* cache, const float* scales, int64_t slot, int64_t next_slot, int count) {
    const int64_t size = a_.size, width = width_, step = SlotStep(a_), bytes = size * sizeof(T);
    const int64_t ahead = (next_slot - slot) * bytes;
    for (float* to = rows_; to < rows_ + count * width; to += width, slot += step) {
      const T* from = cache + slot * size;
      const float scale = scales ? scales[slot] : 1;
      // The next run's rows lie too far apart for the hardware to foresee.
      Prefetcher(from, ahead, bytes).Step();
      int64_t h = 0;
      for (; h + kLanes <= size; h += kLanes) Store(to + h, LoadCached(from + h) * scale);
      if (h == size) continue;
      T rest[kLanes] = {};
      __builtin_memcpy(rest, from + h, (size - h) * sizeof(T));
      Store(to + h, LoadCached(rest) * scale);
    }
    if (const int spare = -count & (kOutputsAtOnce - 1)) {
      __builtin_memset(rows_ + count * width, 0, spare * width * sizeof(float));
    }
  }

  static uint32_t Ones(int64_t count) { return (uint64_t(1) << count) - 1; }

  bool SharedByAllPairs(const OverScores& array) const {
    return array.query_stride == 0 && (array.head_stride == 0 || a_.heads == a_.key_heads);
  }

  KeyBits Bits(const OverScores& mask, int64_t key, int count) const {
    const auto of = [&](int pair) {
      return MaskBits(RowOf<uint8_t>(mask, batch_, queries_[pair], heads_[pair]) + key, count);
    };
    KeyBits bits;
    bits.any = bits.all = mask.data ? of(0) : Ones(count);
    for (uint32_t& own : bits.of_pair) own = bits.all;
    for (int pair = 1; !SharedByAllPairs(mask) && pair < vectors_ * kLanes; ++pair) {
      const uint32_t own = bits.of_pair[pair] = of(pair);
      bits.any |= own, bits.all &= own;
    }
    return bits;
  }

  void KeepToRanges(int64_t key, int count, KeyBits& bits) const {
    const auto before = [&](int64_t end) {
      return Ones(Max<int64_t>(0, Min<int64_t>(end - key, count)));
    };
    bits.any = 0;
    for (int pair = 0; pair < vectors_ * kLanes; ++pair) {
      const uint32_t own = bits.of_pair[pair] &= before(stops_[pair]) & ~before(starts_[pair]);
      bits.any |= own, bits.all &= own;
    }
  }

  void Mask(const KeyBits& bits, float fill, int count) {
    for (uint32_t keys = ~bits.all & Ones(count); keys; keys &= keys - 1) {
      const int i = __builtin_ctz(keys);
      for (int v = 0; v < vectors_; ++v) {
        F32& scores = weights_[i].vectors[v];
        scores = (Load<U32>(bits.of_pair + v * kLanes) & 1u << i) != 0 ? scores : Splat(fill);
      }
    }
  }

  void Edit(const ScoreEdit& edit, int64_t key, int count) {
    const auto apply = [this, kind = edit.kind, constant = edit.constant](int i, int v, F32 x) {
      weights_[i].vectors[v] = Edited(kind, constant, weights_[i].vectors[v], x);
    };
    const auto operand = [&](int pair) {
      return RowOf<float>(edit.operand, batch_, queries_[pair], heads_[pair]) + key;
    };
    if (edit.kind == ScoreEdit::kMask) {
      Mask(Bits(edit.operand, key, count), edit.constant, count);
    } else if (SharedByAllPairs(edit.operand)) {
      const float* row = edit.operand.data ? operand(0) : nullptr;
      for (int i = 0; i < count; ++i) {
        for (int v = 0; v < vectors_; ++v) apply(i, v, row ? Splat(row[i]) : F32{});
      }
    } else {
      ReadAcross(count, operand, [&](int64_t i, int v, F32 x) {
        if (i < count) apply(i, v, x);
      });
    }
  }

  // Turns scores into weights, and returns the factor by which earlier ones shrink.
  Across Soften(int count) {
    Across decay;
    for (int v = 0; v < vectors_; ++v) {
      F32 max = max_[v], sum{};
      for (int i = 0; i < count; ++i) max = Max(weights_[i].vectors[v], max);
      for (int i = 0; i < count; ++i) {
        sum += weights_[i].vectors[v] = Exp(weights_[i].vectors[v] - max);
      }
      decay.vectors[v] = Exp(max_[v] - max);
      sum_[v] = sum_[v] * decay.vectors[v] + sum;
      max_[v] = max;
    }
    return decay;
  }

  struct Range {
    int32_t start, stop;
  };

  const Attention& a_;
  const int64_t batch_, key_head_, width_;
  int pairs_, vectors_;
  Range any_{INT32_MAX, 0}, all_{0, INT32_MAX};  // Keys that some pair, and that every pair, sees.
  int32_t starts_[kQueryTile], stops_[kQueryTile];
  int64_t queries_[kQueryTile], heads_[kQueryTile];
  F32 max_[kQueryVectors], sum_[kQueryVectors];
  Across weights_[kPage], q_[kMaxHead], out_[kMaxHead];
  alignas(64) float rows_[kPage * kMaxHead];
};

void AttendTile(const Attention& a, int64_t batch, int64_t key_head, int64_t first) {
  QueryTile tile(a, batch, key_head, first);
  WithCacheType(a.type, [&](auto element) { tile.Attend<decltype(element)>(); });
}

}  // namespace
}  // namespace bitfold

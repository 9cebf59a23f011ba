// The running softmax of a tile of (query, head) pairs. Each lane holds one pair, so it needs no
// sums across lanes.
#pragma once

#include "attend_products.h"
#include "cache_codes.h"

namespace bitfold {
namespace {

constexpr float kNegligible = 104;  // A score this far below the largest has a weight of 0.

BITFOLD_INLINE uint64_t Ones(Keys keys) { return Ones(keys.end) & ~Ones(keys.begin); }

// The keys from the first to the last of some bits, which must not all be 0.
BITFOLD_INLINE Keys Spanned(uint64_t bits) {
  return {__builtin_ctzll(bits) & -kOutputsAtOnce, 64 - __builtin_clzll(bits)};
}

// For each pair, a bit for each key of a run.
struct KeyBits {
  BITFOLD_INLINE void Set(int pair, uint64_t bits) {
    halves[0][pair] = bits, halves[1][pair] = bits >> 32;
    any |= bits, all &= bits;
  }

  alignas(64) uint32_t halves[2][kQueryTile];  // Valid only where `any` and `all` differ.
  uint64_t any, all;
};

template <typename Products>
class QueryTile {
 public:
  // `memory` has room for two heads' whole vectors.
  QueryTile(const Attention& a, int64_t batch, int64_t key_head, int64_t first,
            const Products& products, Across* memory)
      : a_(a), products_(products), batch_(batch), q_(memory), out_(q_ + WholeVectors(a.size)) {
    const int64_t group = a.heads / a.key_heads;
    pairs_ = Min<int64_t>(kQueryTile, a.queries * group - first);
    vectors_ = (pairs_ + kLanes - 1) / kLanes;
    int64_t query = first / group, member = first % group;
    Interval any = any_, all = all_;
    for (int pair = 0; pair < vectors_ * kLanes; ++pair) {  // Spare lanes repeat the last pair.
      queries_[pair] = query, heads_[pair] = key_head * group + member;
      offsets_[pair] = ((batch * a.queries + query) * a.heads + heads_[pair]) * a.size;
      const Interval own = RangeOf(pair);
      if (own.begin < own.end) any = {Min(any.begin, own.begin), Max(any.end, own.end)};
      all = {Max(all.begin, own.begin), Min(all.end, own.end)};
      if (pair + 1 < pairs_ && ++member == group) ++query, member = 0;
    }
    any_ = any, all_ = all;
    ReadAcross(
        a.size, [&](int pair) { return a.q + offsets_[pair]; },
        [q = q_, scale = a.scale](int64_t h, int v, F32 x) { q[h].vectors[v] = x * scale; });
    WithVectors([&](auto vectors) { products.template PrepareQueries<vectors()>(q_, q_steps_); });
    Start();
  }

  Interval keys() const { return any_; }

  // Returns a bit for each key that `Fold` needs, of the `present` ones in the run from `key` on.
  uint64_t Look(int64_t key, uint64_t present) {
    const auto within = [&](Interval keys) {
      const auto place = [&](int64_t at) {
        return int(Max<int64_t>(0, Min<int64_t>(at - key, 64)));
      };
      return present & Ones({place(keys.begin), place(keys.end)});
    };
    const uint64_t in_range = is_done_ ? 0 : within(any_);
    if (!in_range) return needed_ = 0;
    if (within(all_) == in_range) {
      ReadBits(a_.mask, key, Spanned(in_range), seen_, [&](int) { return in_range; }, true);
    } else {
      ReadBits(
          a_.mask, key, Spanned(in_range), seen_, [&](int i) { return within(RangeOf(i)); }, false);
    }
    needed_ = skips_ ? seen_.any : in_range;
    has_skipped_ |= needed_ != in_range;
    return needed_;
  }

  // Folds in the run that it has looked at, which the products must hold.
  void Fold(int64_t key, Ahead& ahead) {
    if (!needed_) return;
    const Keys keys = Spanned(needed_);
    Across weights[Products::kRun];
    ahead.StartTile(offsets_, pairs_);
    WithVectors([&](auto vectors) {
      products_.template Score<vectors()>(q_, q_steps_, keys, weights, ahead);
    });
    for (int i = 0; i < a_.edit_count; ++i) Edit(a_.edits[i], key, keys, weights);
    Mask(seen_, a_.masked_score, keys, weights);
    WithVectors([&](auto vectors) {
      const Across decay = Soften<vectors()>(keys.end - keys.begin, weights);
      if (a_.kept.data) Mask(a_.kept, 0, key, keys, weights);
      products_.template AddValues<vectors()>(weights, keys, decay, out_, ahead);
    });
  }

  // Writes the results, after all runs. But keys that the mask hides from all pairs were skipped,
  // and they count if some pair has seen nothing better. Then it starts again, and returns false.
  bool Finish() {
    if (is_done_) return true;
    if (has_skipped_ && MaskedScoresCount()) {
      skips_ = has_skipped_ = false;
      Start();
      return false;
    }
    const int64_t size = a_.size;
    float* const results = a_.out;
    for (int v = 0; v < vectors_; ++v) {
      const F32 sum = sum_[v], inverse = 1 / sum, empty = Splat(a_.empty);
      for (int64_t h = 0; h < size; h += kLanes) {
        F32 block[kLanes];
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          block[i] = sum == 0 ? empty : out_[h + i].vectors[v] * inverse;
        }
        Transpose(block);
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          StoreFirst(results + offsets_[v * kLanes + i] + h, size - h, block[i]);
        }
      }
    }
    for (int pair = 0; a_.centres && pair < pairs_; ++pair) {
      RotateHead<true>(results + offsets_[pair], size, results + offsets_[pair]);
    }
    return is_done_ = true;
  }

 private:
  Interval RangeOf(int pair) const {
    const int32_t* range = a_.key_range + 2 * (batch_ * a_.queries + queries_[pair]);
    return {Max(range[0], 0), Min<int64_t>(range[1], a_.keys)};
  }

  // Calls `f` with the number of vectors in use, as a constant.
  template <int kVectors = kQueryVectors, typename F>
  BITFOLD_INLINE void WithVectors(F f) const {
    if constexpr (kVectors > 1) {
      if (vectors_ < kVectors) return WithVectors<kVectors - 1>(f);
    }
    f(std::integral_constant<int, kVectors>{});
  }

  void Start() {
    __builtin_memset(out_, 0, WholeVectors(a_.size) * sizeof(Across));
    for (int v = 0; v < vectors_; ++v) max_[v] = Splat(kLowestScore), sum_[v] = F32{};
    for (int v = 0; a_.sinks && v < vectors_; ++v) {
      const float* own = a_.sinks + batch_ * a_.heads;
      F32 sinks;
      for (int i = 0; i < kLanes; ++i) sinks[i] = own[heads_[v * kLanes + i]];
      max_[v] = Max(sinks, max_[v]), sum_[v] = Exp(sinks - max_[v]);
    }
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

  bool MaskedScoresCount() const {
    for (int pair = 0; pair < pairs_; ++pair) {
      if (max_[pair / kLanes][pair % kLanes] - a_.masked_score < kNegligible) return true;
    }
    return false;
  }

  bool SharedByAllPairs(const OverScores& array) const {
    return array.query_stride == 0 && (array.head_stride == 0 || a_.heads == a_.key_heads);
  }

  // Reads a mask, which may be absent, at some keys. It keeps of each pair's bits those in `range`.
  template <typename Range>
  BITFOLD_INLINE void ReadBits(const OverScores& mask, int64_t key, Keys keys, KeyBits& bits,
                               Range range, bool shares_range) const {
    const auto of = [&](int pair) {
      const uint8_t* row = RowOf<uint8_t>(mask, batch_, queries_[pair], heads_[pair]);
      return MaskBits(row + key + keys.begin, keys.end - keys.begin) << keys.begin;
    };
    const uint64_t first = mask.data ? of(0) : ~0ull;
    const bool is_shared = SharedByAllPairs(mask);
    bits.any = bits.all = first & range(0);
    if (is_shared && shares_range) return;
    for (int pair = 0; pair < vectors_ * kLanes; ++pair) {
      bits.Set(pair, (is_shared ? first : of(pair)) & range(pair));
    }
  }

  void Mask(const KeyBits& bits, float fill, Keys keys, Across* scores) const {
    for (uint64_t left = ~bits.all & Ones(keys); left; left &= left - 1) {
      const int i = __builtin_ctzll(left);
      for (int v = 0; v < vectors_; ++v) {
        const U32 own = bits.any >> i & 1 ? Load<U32>(bits.halves[i / 32] + v * kLanes) : U32{};
        F32& score = scores[i - keys.begin].vectors[v];
        score = (own & 1u << i % 32) != 0 ? score : Splat(fill);
      }
    }
  }

  void Mask(const OverScores& mask, float fill, int64_t key, Keys keys, Across* scores) const {
    KeyBits bits;
    ReadBits(mask, key, keys, bits, [](int) { return ~0ull; }, true);
    Mask(bits, fill, keys, scores);
  }

  void Edit(const ScoreEdit& edit, int64_t key, Keys keys, Across* scores) const {
    const int count = keys.end - keys.begin;
    const auto apply = [=, kind = edit.kind, constant = edit.constant](int i, int v, F32 x) {
      scores[i].vectors[v] = Edited(kind, constant, scores[i].vectors[v], x);
    };
    const auto operand = [&](int pair) {
      return RowOf<float>(edit.operand, batch_, queries_[pair], heads_[pair]) + key + keys.begin;
    };
    if (edit.kind == ScoreEdit::kMask) {
      Mask(edit.operand, edit.constant, key, keys, scores);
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
  template <int kVectors>
  BITFOLD_INLINE Across Soften(int count, Across* scores) {
    F32 max[kVectors], sum[kVectors] = {};
    BITFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) max[v] = max_[v];
    for (int i = 0; i < count; ++i) {
      BITFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) max[v] = Max(scores[i].vectors[v], max[v]);
    }
    for (int i = 0; i < count; ++i) {
      BITFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sum[v] += scores[i].vectors[v] = Products::Weight(scores[i].vectors[v] - max[v]);
      }
    }
    Across decay;
    BITFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      decay.vectors[v] = Exp(max_[v] - max[v]);
      sum_[v] = sum_[v] * decay.vectors[v] + sum[v];
      max_[v] = max[v];
    }
    return decay;
  }

  const Attention& a_;
  const Products& products_;
  const int64_t batch_;
  Across *const q_, *const out_;
  int pairs_, vectors_;
  bool skips_ = true, has_skipped_ = false, is_done_ = false;
  Interval any_{INT32_MAX, 0},
      all_{0, INT32_MAX};  // Keys in some pair's range, and in every one's.
  uint64_t needed_;
  KeyBits seen_;
  Across q_steps_;
  F32 max_[kQueryVectors], sum_[kQueryVectors];
  int64_t queries_[kQueryTile], heads_[kQueryTile], offsets_[kQueryTile];
};

}  // namespace
}  // namespace bitfold

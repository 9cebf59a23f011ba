// Attention for many queries, as in prefill: each lane holds one (query, head) pair, so both
// products are small matmuls and the running softmax needs no sums across lanes.
#pragma once

#include "cache.h"

namespace bitfold {
namespace {

constexpr int kQueryVectors = kRegisters == 32 ? 4 : 3;
constexpr int kQueryTile = kQueryVectors * kLanes;
constexpr int kTileKeys = 32;
constexpr int kOutputsAtOnce = 4;

// One value for each pair of the tile.
struct Across {
  F32 vectors[kQueryVectors];
  float& operator[](int pair) { return reinterpret_cast<float*>(vectors)[pair]; }
};

// out[i] = out[i] * decay + the sum over j of factors[i * i_step + j * j_step] * terms[j], for a
// few i. Without a decay, `out` is only written.
BITFOLD_INLINE void Combine(const float* factors, int64_t i_step, int64_t j_step,
                            const Across* terms, int64_t count, const Across* decay, Across* out) {
  F32 sums[kOutputsAtOnce][kQueryVectors];
  BITFOLD_UNROLL
  for (int n = 0; n < kOutputsAtOnce * kQueryVectors; ++n) {
    const int i = n / kQueryVectors, v = n % kQueryVectors;
    sums[i][v] = decay ? out[i].vectors[v] * decay->vectors[v] : F32{};
  }
  for (int64_t j = 0; j < count; ++j) {
    BITFOLD_UNROLL
    for (int n = 0; n < kOutputsAtOnce * kQueryVectors; ++n) {
      const int i = n / kQueryVectors, v = n % kQueryVectors;
      sums[i][v] += factors[i * i_step + j * j_step] * terms[j].vectors[v];
    }
  }
  BITFOLD_UNROLL
  for (int n = 0; n < kOutputsAtOnce * kQueryVectors; ++n) {
    out[n / kQueryVectors].vectors[n % kQueryVectors] = sums[n / kQueryVectors][n % kQueryVectors];
  }
}

class QueryTile {
 public:
  QueryTile(const Attention& a, int64_t batch, int64_t key_head, int64_t first)
      : a_(a), batch_(batch), key_head_(key_head), width_((a.size + kLanes - 1) / kLanes * kLanes) {
    const int64_t group = a.heads / a.key_heads;
    pairs_ = Min<int64_t>(kQueryTile, a.queries * group - first);
    __builtin_memset(q_, 0, a.size * sizeof(Across));
    __builtin_memset(out_, 0, width_ * sizeof(Across));
    for (int pair = 0; pair < pairs_; ++pair) {
      const int64_t query = (first + pair) / group,
                    head = key_head * group + (first + pair) % group;
      offsets_[pair] = ((batch * a.queries + query) * a.heads + head) * a.size;
      if (a.mask) masks_[pair] = MaskRow(a, batch, query, head);
      for (int64_t h = 0; h < a.size; ++h) q_[h][pair] = a.q[offsets_[pair] + h] * a.scale;

      const int32_t* range = a.key_range + 2 * (batch * a.queries + query);
      const int32_t start = Max(range[0], 0), stop = Min<int64_t>(range[1], a.keys);
      starts_[pair] = start, stops_[pair] = stop;
      if (start < stop) any_ = {Min(any_.start, start), Max(any_.stop, stop)};
      all_ = {Max(all_.start, start), Min(all_.stop, stop)};
    }
    for (int v = 0; v < kQueryVectors; ++v) max_[v] = Splat(kLowestScore), sum_[v] = F32{};
  }

  template <typename T>
  void Attend() {
    for (int64_t key = any_.start; key < any_.stop; key += kTileKeys) {
      const int count = Min<int64_t>(kTileKeys, any_.stop - key);
      Convert(static_cast<const T*>(a_.k), a_.key_scale, key, count);
      for (int i = 0; i < count; i += kOutputsAtOnce) {
        Combine(rows_ + i * width_, width_, 1, q_, a_.size, nullptr, weights_ + i);
      }
      const bool masks = a_.mask || key < all_.start || key + count > all_.stop;
      uint32_t hidden = masks ? Mask(key, count) : 0;
      const Across decay = Soften(count);
      Convert(static_cast<const T*>(a_.v), a_.value_scale, key, count);
      for (; hidden; hidden &= hidden - 1) {  // A weight of 0 would not cancel a NaN.
        __builtin_memset(rows_ + __builtin_ctz(hidden) * width_, 0, width_ * sizeof(float));
      }
      for (int64_t h = 0; h < a_.size; h += kOutputsAtOnce) {
        Combine(rows_ + h, 1, width_, weights_, count, &decay, out_ + h);
      }
    }
    for (int pair = 0; pair < pairs_; ++pair) {
      const float sum = sum_[pair / kLanes][pair % kLanes], inverse = 1 / sum;
      float* out = a_.out + offsets_[pair];
      for (int64_t h = 0; h < a_.size; ++h) out[h] = sum == 0 ? 0 : out_[h][pair] * inverse;
    }
  }

 private:
  // Copies keys or values into `rows_` as floats, padded with zeros as far as Combine reads.
  template <typename T>
  void Convert(const T* cache, const float* scales, int64_t key, int count) {
    for (int i = 0; i < count; ++i) {
      const int64_t slot = (batch_ * a_.keys + key + i) * a_.key_heads + key_head_;
      const T* from = cache + slot * a_.size;
      const float scale = scales ? scales[slot] : 1;
      int64_t h = 0;
      for (; h + kLanes <= a_.size; h += kLanes) {
        Store(rows_ + i * width_ + h, LoadCached(from + h) * scale);
      }
      if (h == a_.size) continue;
      T rest[kLanes] = {};
      __builtin_memcpy(rest, from + h, (a_.size - h) * sizeof(T));
      Store(rows_ + i * width_ + h, LoadCached(rest) * scale);
    }
    __builtin_memset(rows_ + count * width_, 0,
                     (-count & (kOutputsAtOnce - 1)) * width_ * sizeof(float));
  }

  // Returns a bit for each key that no pair sees.
  uint32_t Mask(int32_t key, int count) {
    uint32_t hidden = 0;
    for (int i = 0; i < count; ++i) {
      for (int v = 0; v < kQueryVectors; ++v) {
        const I32 starts = Load<I32>(starts_ + v * kLanes), stops = Load<I32>(stops_ + v * kLanes);
        F32& scores = weights_[i].vectors[v];
        scores = starts <= key + i ? scores : Splat(kMasked);
        scores = stops > key + i ? scores : Splat(kMasked);
      }
      for (int pair = 0; a_.mask && pair < pairs_; ++pair) {
        if (!masks_[pair][key + i]) weights_[i][pair] = kMasked;
      }
      int pair = pairs_;  // Under a causal mask, the last pair sees the most.
      while (pair > 0 && weights_[i][pair - 1] == kMasked) --pair;
      hidden |= uint32_t(pair == 0) << i;
    }
    return hidden;
  }

  // Turns scores into weights, and returns the factor by which earlier ones shrink.
  Across Soften(int count) {
    Across decay;
    for (int v = 0; v < kQueryVectors; ++v) {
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
  int pairs_;
  Range any_{INT32_MAX, 0}, all_{0, INT32_MAX};  // Keys that some pair, and that every pair, sees.
  int32_t starts_[kQueryTile] = {}, stops_[kQueryTile] = {};
  int64_t offsets_[kQueryTile];
  const uint8_t* masks_[kQueryTile];
  F32 max_[kQueryVectors], sum_[kQueryVectors];
  Across weights_[kTileKeys], q_[kMaxHead], out_[kMaxHead];
  alignas(64) float rows_[kTileKeys * kMaxHead];
};

void AttendTile(const Attention& a, int64_t batch, int64_t key_head, int64_t first) {
  QueryTile tile(a, batch, key_head, first);
  WithCacheType(a.type, [&](auto element) { tile.Attend<decltype(element)>(); });
}

}  // namespace
}  // namespace bitfold

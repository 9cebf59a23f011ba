// Layer norm and RMS norm of a row, as bitfold/ops/norms.py defines them.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// The mean of `term(values, count)`, which must be 0 in the lanes from `count` on.
template <typename Term>
BITFOLD_INLINE float MeanOf(const float* x, int64_t depth, Term term) {
  F32 sums[4] = {};
  int64_t at = 0;
  for (; at + 4 * kLanes <= depth; at += 4 * kLanes) {
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += term(Load<F32>(x + at + i * kLanes), kLanes);
  }
  for (; at < depth; at += kLanes) {
    sums[0] += term(LoadFirst(x + at, depth - at), Min<int64_t>(depth - at, kLanes));
  }
  return SumOfLanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / depth;
}

// What the centered row is multiplied by.
BITFOLD_INLINE float Factor(const Norm& norm, float mean, float power) {
  constexpr float kInfinity = __builtin_inff();
  const float offset = norm.by_moments ? mean * mean : 0;
  if ((power + offset) * norm.depth < kInfinity) return 1 / __builtin_sqrtf(power + norm.epsilon);
  const bool is_nan = norm.overflow_is_nan || offset == kInfinity || power != power;
  return is_nan ? __builtin_nanf("") : 0;
}

// Each step takes several rows, since one row's steps would wait for each other.
void NormalizeRows(const Norm& norm, int64_t begin, int64_t end) {
  constexpr int kAtOnce = 4;
  const int64_t depth = norm.depth;
  const float *scales = norm.scale, *biases = norm.bias, offset = norm.scale_offset;
  for (; begin < end; begin += kAtOnce) {
    const int rows = Min<int64_t>(kAtOnce, end - begin);
    const float* x = norm.x + begin * depth;
    float *y = norm.y + begin * depth, means[kAtOnce] = {}, factors[kAtOnce];
    for (int r = 0; norm.centers && r < rows; ++r) {
      means[r] = MeanOf(x + r * depth, depth, [](F32 values, int) { return values; });
    }
    for (int r = 0; r < rows; ++r) {
      const float power = MeanOf(x + r * depth, depth, [mean = means[r]](F32 values, int count) {
        const F32 centered = LaneNumbers(LaneIndices{}) < count ? values - mean : F32{};
        return centered * centered;
      });
      factors[r] = Factor(norm, means[r], power);
    }
    for (int r = 0; r < rows; ++r, x += depth, y += depth) {
      const float mean = means[r], factor = factors[r];
      const auto finish = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
        const F32 normal = (LoadFirst(x + at, count) - mean) * factor;
        const F32 scale = offset + (scales ? LoadFirst(scales + at, count) : F32{});
        const F32 bias = biases ? LoadFirst(biases + at, count) : F32{};
        StoreFirst(y + at, count, normal * scale + bias);
      };
      int64_t at = 0;
      for (; at + kLanes <= depth; at += kLanes) finish(at, kLanes);
      if (at < depth) finish(at, depth - at);
    }
  }
}

}  // namespace
}  // namespace bitfold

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

template <int... kLane>
constexpr I32 LaneNumbers(std::integer_sequence<int, kLane...>) {
  return I32{kLane...};
}

// What the centered row is multiplied by.
BITFOLD_INLINE float Factor(const Norm& norm, float mean, float power) {
  constexpr float kInfinity = __builtin_inff();
  const float offset = norm.by_moments ? mean * mean : 0;
  if ((power + offset) * norm.depth < kInfinity) return 1 / __builtin_sqrtf(power + norm.epsilon);
  const bool is_nan = norm.overflow_is_nan || offset == kInfinity || power != power;
  return is_nan ? __builtin_nanf("") : 0;
}

void NormalizeRows(const Norm& norm, int64_t begin, int64_t end) {
  const int64_t depth = norm.depth;
  const float *scales = norm.scale, *biases = norm.bias, offset = norm.scale_offset;
  for (int64_t row = begin; row < end; ++row) {
    const float* x = norm.x + row * depth;
    float* y = norm.y + row * depth;
    const float mean = norm.centers ? MeanOf(x, depth, [](F32 values, int) { return values; }) : 0;
    const float power = MeanOf(x, depth, [mean](F32 values, int count) {
      const F32 centered = LaneNumbers(LaneIndices{}) < count ? values - mean : F32{};
      return centered * centered;
    });
    const float factor = Factor(norm, mean, power);
    for (int64_t at = 0; at < depth; at += kLanes) {
      const F32 normal = (LoadFirst(x + at, depth - at) - mean) * factor;
      const F32 scale = offset + (scales ? LoadFirst(scales + at, depth - at) : F32{});
      const F32 bias = biases ? LoadFirst(biases + at, depth - at) : F32{};
      StoreFirst(y + at, depth - at, normal * scale + bias);
    }
  }
}

}  // namespace
}  // namespace bitfold

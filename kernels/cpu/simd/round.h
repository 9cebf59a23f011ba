// Rounds activations to int8, as bitfold/ops/activations.py defines it.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// The least scale that fits each lane of a block into -128...127, as bits: in that order NaN is
// the largest.
BITFOLD_INLINE I32 ScaleBits(const float* block) {
  I32 most{};
  BITFOLD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const F32 x = Load<F32>(block + i);
    most = Max(most, I32(Max(x * (1.0f / 127), x * (-1.0f / 128))) & 0x7fffffff);
  }
  return most;
}

struct Step {
  float size, inverse;

  static BITFOLD_INLINE Step Fitting(I32 scale_bits) {
    const I32 most = MaxOfLanes(scale_bits);
    const float size = F32(most)[0];
    return {most[0] < 0x7f800000 ? size : __builtin_nanf(""), size >= 0x1p-126f ? 1 / size : 0};
  }

  // Rounds half a block, and returns lanes that add up to the sum of its codes.
  BITFOLD_INLINE U32 RoundHalf(const float* block, int half, RoundedBlock& out) const {
    U32 sum{};
    BITFOLD_UNROLL
    for (int i = half * kBlock / 2; i < (half + 1) * kBlock / 2; i += kLanes) {
      const I32 codes = RoundToInt(Load<F32>(block + i) * inverse);
      StoreNarrowed(out.codes + i, codes);
      sum += U32(codes);
    }
    return sum;
  }

  // Codes under a scale that is not finite mean nothing, and their sum could overflow.
  BITFOLD_INLINE int32_t Negated(U32 sum) const { return size == size ? -SumOfLanes(sum) : 0; }
};

void RoundRow(const float* x, int64_t depth, Rounding rounding, int stretch, RoundedBlock* out) {
  const int64_t whole = depth / kBlock, rest = depth % kBlock, blocks = whole + (rest > 0);
  float last[kBlock] = {};
  if (rest) __builtin_memcpy(last, x + whole * kBlock, rest * sizeof(float));
  const auto block = [&](int64_t i) { return i < whole ? x + i * kBlock : last; };

  Step step{};
  if (rounding != Rounding::kByBlock) {
    I32 most{};
    for (int64_t i = 0; i < blocks; ++i) most = Max(most, ScaleBits(block(i)));
    step = Step::Fitting(most);
    if (rounding == Rounding::kWhole && step.size < 2) step = {1, 1};  // NaN stays.
  }
  for (int64_t i = 0; i < blocks;) {
    if (rounding == Rounding::kByBlock) step = Step::Fitting(ScaleBits(block(i)));
    RoundedBlock& first = out[i];
    first.scale = step.size;
    U32 low = step.RoundHalf(block(i), 0, first), high = step.RoundHalf(block(i), 1, first);
    const int64_t end = Min(i + stretch / kBlock, blocks);
    while (++i < end) {
      low += step.RoundHalf(block(i), 0, out[i]), high += step.RoundHalf(block(i), 1, out[i]);
    }
    if (stretch < kBlock) {
      first.negated_halves[0] = step.Negated(low), first.negated_halves[1] = step.Negated(high);
    } else {
      first.negated_sum = step.Negated(low + high);
    }
  }
}

}  // namespace
}  // namespace bitfold

// Rounds activations to int8, as bitfold/ops/activations.py defines it.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// The least scale that fits a block into -128...127, as bits: in that order NaN is the largest.
BITFOLD_INLINE I32 ScaleBits(const float* block) {
  I32 most{};
  BITFOLD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const F32 x = Load<F32>(block + i);
    most = Max(most, I32(Max(x * (1.0f / 127), x * (-1.0f / 128))) & 0x7fffffff);
  }
  return MaxOfLanes(most);
}

BITFOLD_INLINE void RoundBlock(const float* block, I32 scale_bits, RoundedBlock& out) {
  const float scale = F32(scale_bits)[0];
  const float inverse = scale >= 0x1p-126f ? 1 / scale : 0;
  U32 sum{};
  BITFOLD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const I32 codes = RoundToInt(Load<F32>(block + i) * inverse);
    StoreNarrowed(out.codes + i, codes);
    sum -= U32(codes);
  }
  const bool finite = scale_bits[0] < 0x7f800000;
  out.scale = finite ? scale : __builtin_nanf("");
  out.negated_sum = finite ? SumOfLanes(sum) : 0;
}

void RoundRow(const float* x, int64_t depth, Rounding rounding, RoundedBlock* out) {
  const int64_t whole = depth / kBlock, rest = depth % kBlock, blocks = whole + (rest > 0);
  float last[kBlock] = {};
  if (rest) __builtin_memcpy(last, x + whole * kBlock, rest * sizeof(float));
  const auto block = [&](int64_t i) { return i < whole ? x + i * kBlock : last; };

  if (rounding == Rounding::kByBlock) {
    for (int64_t i = 0; i < blocks; ++i) RoundBlock(block(i), ScaleBits(block(i)), out[i]);
    return;
  }
  I32 scale{};
  for (int64_t i = 0; i < blocks; ++i) scale = Max(scale, ScaleBits(block(i)));
  for (int64_t i = 0; i < blocks; ++i) RoundBlock(block(i), scale, out[i]);
}

}  // namespace
}  // namespace bitfold

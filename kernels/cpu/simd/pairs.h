// Pairs of int16, one in each lane, which x86 multiplies at up to twice the rate of float32.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// Adds the products of the two int16 halves of each lane.
BITFOLD_INLINE I32 AddProducts(I32 sum, I32 a, I32 b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // GCC copies the intrinsic's sum.
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX512F__)
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(__m512i(a), __m512i(b))));
#elif defined(__AVX2__)
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(a), __m256i(b))));
#elif defined(__aarch64__)
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  sum +=
      vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
  sum += (I32(U32(a) << 16) >> 16) * (I32(U32(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
  return sum;
}

// The larger of two sizes, or NaN if either is.
BITFOLD_INLINE F32 Larger(F32 a, F32 b) { return F32(Max(I32(a), I32(b))); }

// Joins the low halves of two lanes.
BITFOLD_INLINE I32 Paired(I32 low, I32 high) { return I32((U32(low) & 0xffff) | U32(high) << 16); }

// Stores each lane, which must fit, as an int16.
BITFOLD_INLINE void StoreHalved(void* to, I32 x) {
#if defined(__AVX512F__)
  Store(to, _mm512_cvtepi32_epi16(__m512i(x)));
#elif defined(__AVX2__)
  const __m256i lanes = __m256i(x);
  Store(to, _mm_packs_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
#else
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  Store(to, __builtin_convertvector(x, Halves));
#endif
}

}  // namespace
}  // namespace bitfold

// Vectors of the target's width, and what the compiler's vector operators cannot say.
#pragma once

#include <utility>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define BITFOLD_INLINE inline __attribute__((always_inline))
#define BITFOLD_UNROLL _Pragma("GCC unroll 32")

namespace bitfold {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using U8 = uint8_t __attribute__((vector_size(4 * kLanes)));
using LaneIndices = std::make_integer_sequence<int, kLanes>;

template <typename T>
BITFOLD_INLINE T Load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
BITFOLD_INLINE void Store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename T>
BITFOLD_INLINE T Min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
BITFOLD_INLINE T Max(T a, T b) {
  return a > b ? a : b;
}

// GCC spends two instructions on the above if an operand is constant.
#if defined(__AVX512F__)
BITFOLD_INLINE F32 Max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
#elif defined(__AVX2__)
BITFOLD_INLINE F32 Max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
#endif

BITFOLD_INLINE F32 Splat(float x) { return x - F32{}; }
BITFOLD_INLINE I32 Splat(int32_t x) { return x - I32{}; }
BITFOLD_INLINE F32 ToFloat(I32 x) { return __builtin_convertvector(x, F32); }

template <int... kLane>
constexpr I32 LaneNumbers(std::integer_sequence<int, kLane...>) {
  return I32{kLane...};
}

// Picks lanes from `a` followed by `b`.
template <int... kIndices, typename V>
BITFOLD_INLINE V Shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndices...);
#else
  return __builtin_shuffle(a, b, I32{kIndices...});
#endif
}

template <int kDistance, typename V, int... kLane>
BITFOLD_INLINE V SwapLanes(V x, std::integer_sequence<int, kLane...>) {
  return Shuffle<(kLane ^ kDistance)...>(x, x);
}

// Combines all lanes, and leaves the result in each.
template <int kDistance = kLanes / 2, typename V, typename Combine>
BITFOLD_INLINE V Reduce(V x, Combine combine) {
  x = combine(x, SwapLanes<kDistance>(x, LaneIndices{}));
  if constexpr (kDistance > 1) x = Reduce<kDistance / 2>(x, combine);
  return x;
}

template <typename V>
BITFOLD_INLINE auto SumOfLanes(V x) {
  return Reduce(x, [](V a, V b) { return a + b; })[0];
}

template <typename V>
BITFOLD_INLINE V MaxOfLanes(V x) {
  return Reduce(x, [](V a, V b) { return Max(a, b); });
}

// The sums of neighbouring lanes: those of `a`, then those of `b`.
template <int... kLane>
BITFOLD_INLINE F32 AddPairs(F32 a, F32 b, std::integer_sequence<int, kLane...>) {
  return Shuffle<(2 * kLane)...>(a, b) + Shuffle<(2 * kLane + 1)...>(a, b);
}

// Exchanges the lanes of `a` that have the bit `kDistance` with those of `b` that lack it.
template <int kDistance, int... kLane>
BITFOLD_INLINE void Exchange(F32& a, F32& b, std::integer_sequence<int, kLane...>) {
  const F32 low = Shuffle<(kLane & kDistance ? kLanes + kLane - kDistance : kLane)...>(a, b);
  b = Shuffle<(kLane & kDistance ? kLanes + kLane : kLane + kDistance)...>(a, b);
  a = low;
}

// Lane i of the result combines all lanes of `x[i]`, for i below `kCount`. It overwrites `x`.
template <int kCount = kLanes, int kDistance = kLanes / 2, typename V, typename Combine>
BITFOLD_INLINE V ReduceEach(V* x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else if constexpr (kDistance >= kCount) {
    const V parts = ReduceEach<kCount, kDistance / 2>(x, combine);
    return combine(parts, SwapLanes<kDistance>(parts, LaneIndices{}));
  } else {
    BITFOLD_UNROLL
    for (int i = 0; i < kDistance; ++i) {
      F32 a = F32(x[i]), b = F32(x[i + kDistance]);
      Exchange<kDistance>(a, b, LaneIndices{});
      x[i] = combine(V(a), V(b));
    }
    return ReduceEach<kCount, kDistance / 2>(x, combine);
  }
}

template <int kDistance = kLanes / 2>
BITFOLD_INLINE void Transpose(F32 (&rows)[kLanes]) {
  BITFOLD_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kDistance)) Exchange<kDistance>(rows[i], rows[i | kDistance], LaneIndices{});
  }
  if constexpr (kDistance > 1) Transpose<kDistance / 2>(rows);
}

// Loads `count` floats, or a whole vector if there are more. The other lanes are 0.
BITFOLD_INLINE F32 LoadFirst(const float* from, int64_t count) {
  if (count >= kLanes) return Load<F32>(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
  F32 x{};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
#endif
}

BITFOLD_INLINE void StoreFirst(float* to, int64_t count, F32 x) {
  if (count >= kLanes) return Store(to, x);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
#endif
}

// Stores the selected lanes side by side, and returns their count. It may write a whole vector.
BITFOLD_INLINE int StoreSelected(float* to, I32 is_selected, F32 x) {
#if defined(__AVX512F__)
  const __mmask16 lanes = _mm512_movepi32_mask(__m512i(is_selected));
  Store(to, _mm512_mask_compress_ps(x, lanes, x));
  return __builtin_popcount(lanes);
#elif defined(__AVX2__)
  static constexpr struct Orders {
    uint8_t of[256][8] = {};
    constexpr Orders() {
      for (int lanes = 0; lanes < 256; ++lanes) {
        for (int lane = 0, count = 0; lane < 8; ++lane) {
          if (lanes >> lane & 1) of[lanes][count++] = lane;
        }
      }
    }
  } kOrders;
  const int lanes = _mm256_movemask_ps(F32(is_selected));
  const __m128i order = _mm_cvtsi64_si128(Load<int64_t>(kOrders.of[lanes]));
  Store(to, _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(order)));
  return __builtin_popcount(lanes);
#else
  int count = 0;
  BITFOLD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) to[count] = x[lane], count -= is_selected[lane];
  return count;
#endif
}

// Loads one narrow integer into each lane.
template <typename T>
BITFOLD_INLINE I32 LoadWidened(const T* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return I32(_mm512_cvtepu16_epi32(Load<__m256i>(from)));
  const auto bytes = Load<__m128i>(from);
  return I32(T(-1) < 0 ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 2) return I32(_mm256_cvtepu16_epi32(Load<__m128i>(from)));
  const auto bytes = _mm_cvtsi64_si128(Load<int64_t>(from));
  return I32(T(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return I32{from[0], from[1], from[2], from[3]};
#endif
}

BITFOLD_INLINE F32 LoadHalves(const uint16_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(Load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(Load<__m128i>(from));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
  const I32 bits = LoadWidened(from), size = bits & 0x7fff;
  const I32 normal = (size << 13) + (size >= 0x7c00 ? Splat(224 << 23) : Splat(112 << 23));
  const I32 subnormal = I32(ToFloat(size) * 0x1p-24f);
  return F32(U32(size < 0x400 ? subnormal : normal) | U32(bits & 0x8000) << 16);
#endif
}

// Reads the low byte of each lane as an E4M3FN float, without passing through a subnormal.
BITFOLD_INLINE F32 FromE4M3(U32 bytes) {
  const U32 size = bytes << 20 & 0x7f << 20;
  const F32 normal = F32(size + (120 << 23));
  const F32 finite = Min(normal, 2 * normal - 0x1p-6f);  // The second is less if the exponent is 0.
  return F32(U32(finite) | U32(size == 0x7f << 20) | (bytes << 24 & 1u << 31));
}

// Rounds values below 2**22 to the nearest integer, ties to even.
BITFOLD_INLINE I32 RoundToInt(F32 x) {
#if defined(__AVX512F__)
  return I32(_mm512_cvtps_epi32(x));
#elif defined(__AVX2__)
  return I32(_mm256_cvtps_epi32(x));
#elif defined(__aarch64__)  // The sum below would fuse with a product, and break ties differently.
  return vcvtnq_s32_f32(x);
#else
  return I32(U32(x + 0x1.8p23f) - 0x4b400000);
#endif
}

// Stores each lane, which must fit, as one byte.
BITFOLD_INLINE void StoreNarrowed(int8_t* to, I32 x) {
#if defined(__AVX512F__)
  Store(to, _mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(__AVX2__)
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  Store(to, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
#else
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = x[lane];
#endif
}

// The same for a whole block.
BITFOLD_INLINE void StoreNarrowed(int8_t* to, const I32 (&x)[kBlock / kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                           _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3])));
  Store(to, Shuffle<0, 4, 1, 5, 2, 6, 3, 7>(I32(bytes), I32{}));
#else
  BITFOLD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) StoreNarrowed(to + i, x[i / kLanes]);
#endif
}

// Fills a vector with copies of 16 bytes.
BITFOLD_INLINE U32 LoadTable(const int8_t* from) {
#if defined(__AVX512F__)
  return U32(_mm512_broadcast_i32x4(Load<__m128i>(from)));
#elif defined(__AVX2__)
  return U32(_mm256_broadcastsi128_si256(Load<__m128i>(from)));
#else
  return Load<U32>(from);
#endif
}

// Replaces each byte, which must be below 16, by that entry of a loaded table.
BITFOLD_INLINE U32 LookUpBytes(U32 table, U32 indices) {
#if defined(__AVX512F__)
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return U32(vqtbl1q_u8(U8(table), U8(indices)));
#else
  U8 bytes = U8(indices);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = U8(table)[bytes[i]];
  return U32(bytes);
#endif
}

// Replaces each lane by that entry of `table`. It must be below 16, except with AVX-512.
BITFOLD_INLINE F32 LookUpFloats(const float* table, I32 indices) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(indices), Load<F32>(table));
#elif defined(__AVX2__)
  const F32 low = _mm256_permutevar8x32_ps(Load<F32>(table), __m256i(indices));
  const F32 high = _mm256_permutevar8x32_ps(Load<F32>(table + 8), __m256i(indices));
  return indices > 7 ? high : low;
#else
  return F32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
#endif
}

}  // namespace
}  // namespace bitfold

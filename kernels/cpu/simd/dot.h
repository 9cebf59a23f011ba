// Exact sums of products of unsigned codes with signed activations, four bytes to a lane.
//
// A `DotSum<kBits>` starts from a value and takes the eight quads of one block, in steps that count
// from 0. Each code enters the sum as `code - kOffset`. A quad's codes are first made an `Operand`,
// which many rows can share. Each row should take `kQuadsAtOnce` quads before the next row does.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// With a dot-product instruction and 32 registers, loads set the pace. Otherwise the vector units
// do, so it pays to unpack codes once for many rows.
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kUnpackingPays = false;
constexpr int kLongestStretch = kWholeStretch;
#elif defined(__AVX2__)
constexpr bool kUnpackingPays = true;
constexpr int kLongestStretch = kWholeStretch;
#else  // The last resort is kept small.
constexpr bool kUnpackingPays = false;
constexpr int kLongestStretch = kBlock;
#endif

// Elsewhere the products take so long that copying their patches costs little.
constexpr bool kListsPixels = !kUnpackingPays && kLongestStretch == kWholeStretch;

template <int kCount>
struct Operand {
  static constexpr int kParts = kCount;
  U32 parts[kParts];
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

template <int kBits>
struct DotSum {
  static constexpr int kOffset = 0, kMaxRows = 6, kQuadsAtOnce = 1;
  I32 sum;

  static BITFOLD_INLINE Operand<1> Prepare(U32 codes) { return {codes}; }
  BITFOLD_INLINE void Start(I32 value) { sum = value; }
  BITFOLD_INLINE void Add(const Operand<1>& codes, I32 x, int) {
#if defined(__AVX512VNNI__)
    sum = I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes.parts[0]), __m512i(x)));
#else
    sum = I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes.parts[0]), __m256i(x)));
#endif
  }
  BITFOLD_INLINE I32 Total() const { return sum; }
};

#elif defined(__ARM_FEATURE_DOTPROD)

// SDOT takes signed bytes, so the widest codes are shifted down to fit.
template <int kBits>
struct DotSum {
  static constexpr int kOffset = kBits == 8 ? 128 : 0, kMaxRows = 6, kQuadsAtOnce = 1;
  I32 sum;

  static BITFOLD_INLINE Operand<1> Prepare(U32 codes) { return {codes ^ kOffset * 0x01010101u}; }
  BITFOLD_INLINE void Start(I32 value) { sum = value; }
  BITFOLD_INLINE void Add(const Operand<1>& codes, I32 x, int) {
    sum = vdotq_s32(sum, int8x16_t(codes.parts[0]), int8x16_t(x));
  }
  BITFOLD_INLINE I32 Total() const { return sum; }
};

#else

// Multiplies bytes and adds neighbours, into 16 bits.
BITFOLD_INLINE I16 MultiplyPairs(U32 codes, I32 x) {
#if defined(__AVX512F__)
  return I16(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
#elif defined(__AVX2__)
  return I16(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
#else
  return I16(U16(codes) & 0xff) * (I16(U16(x) << 8) >> 8) + I16(U16(codes) >> 8) * (I16(x) >> 8);
#endif
}

// Adds neighbours, times `factor`, into 32 bits.
BITFOLD_INLINE I32 Widen(I16 pairs, int16_t factor) {
#if defined(__AVX512F__)
  return I32(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(factor)));
#elif defined(__AVX2__)
  return I32(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(factor)));
#else
  return ((I32(U32(pairs) << 16) >> 16) + (I32(pairs) >> 16)) * factor;
#endif
}

// Stops the compiler from regrouping a chain of sums into a tree, which overflows the registers.
template <typename V>
BITFOLD_INLINE void Pin([[maybe_unused]] V& x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
}

// Sums stay in 16 bits for as many quads as cannot overflow them.
template <int kBits>
struct DotSum {
  static constexpr int kOffset = 0, kMaxRows = kRegisters == 32 ? 6 : 4;
  static constexpr int kQuadsInPairs = kBits <= 4 ? 8 : 1 << (7 - kBits);
  static constexpr int kQuadsAtOnce = kQuadsInPairs == 2 ? 2 : 1;  // Frees `pairs` at once.
  I32 sum;
  I16 pairs;

  static BITFOLD_INLINE Operand<1> Prepare(U32 codes) { return {codes}; }
  BITFOLD_INLINE void Start(I32 value) { sum = value; }
  BITFOLD_INLINE void Add(const Operand<1>& codes, I32 x, int step) {
    const I16 products = MultiplyPairs(codes.parts[0], x);
    pairs = step % kQuadsInPairs ? pairs + products : products;
    Pin(pairs);
    if ((step + 1) % kQuadsInPairs) return;
    sum += Widen(pairs, 1);
    Pin(sum);
  }
  BITFOLD_INLINE I32 Total() const { return sum; }
};

// Even one pair of 8-bit products can overflow 16 bits, so each nibble has a sum of its own.
template <>
struct DotSum<8> {
  static constexpr int kOffset = 0, kMaxRows = kRegisters == 32 ? 4 : 2, kQuadsAtOnce = 1;
  I32 start;
  I16 low, high;

  static BITFOLD_INLINE Operand<2> Prepare(U32 codes) {
    return {codes & 0x0f0f0f0f, codes >> 4 & 0x0f0f0f0f};
  }
  BITFOLD_INLINE void Start(I32 value) { start = value, low = high = I16{}; }
  BITFOLD_INLINE void Add(const Operand<2>& codes, I32 x, int) {
    low += MultiplyPairs(codes.parts[0], x);
    high += MultiplyPairs(codes.parts[1], x);
    Pin(low), Pin(high);
  }
  BITFOLD_INLINE I32 Total() const { return start + Widen(low, 1) + Widen(high, 16); }
};

#endif

template <int kBits>
using OperandOf = decltype(DotSum<kBits>::Prepare(U32{}));

}  // namespace
}  // namespace bitfold

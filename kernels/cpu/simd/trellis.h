// Turns trellis codes into their levels. bitfold/formats/trellis.py defines them.
#pragma once

#include "unpack.h"

namespace bitfold {
namespace {

// Loads a vector of a tile's words, with each lane taken from `kSteps` columns earlier in the ring.
template <int kSteps, int... kLane>
BITFOLD_INLINE U32 LoadEarlier(const uint32_t* words, bool starts_tile,
                               std::integer_sequence<int, kLane...>) {
  if (!starts_tile) return Load<U32>(words - kSteps);
  const U32 own = Load<U32>(words), last = Load<U32>(words + kTile - kLanes);
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i halves = _mm256_permute2x128_si256(__m256i(last), __m256i(own), 0x21);
  return U32(_mm256_alignr_epi8(__m256i(own), halves, 16 - 4 * kSteps));
#else
  return Shuffle<(kLanes + kLane - kSteps)...>(last, own);
#endif
}

// Takes each byte from `set` if that byte of `word` has the bit, and else from `clear`.
BITFOLD_INLINE U32 SelectBytes(U32 word, int bit, U32 set, U32 clear) {
#if defined(__AVX512F__)
  const __mmask64 has_bit = _mm512_test_epi8_mask(__m512i(word), _mm512_set1_epi8(1 << bit));
  return U32(_mm512_mask_blend_epi8(has_bit, __m512i(clear), __m512i(set)));
#elif defined(__AVX2__)
  return U32(_mm256_blendv_epi8(__m256i(clear), __m256i(set), __m256i(word << (7 - bit))));
#else
  return U32(U8(word & 0x01010101u << bit) != 0 ? U8(set) : U8(clear));
#endif
}

// Takes the bits of `mask` from `set`, and the others from `clear`.
BITFOLD_INLINE U32 SelectBits(uint32_t mask, U32 set, U32 clear) {
#if defined(__AVX512F__)  // GCC takes two instructions for the expression below.
  constexpr int kSelect = 0xe4;
  return U32(
      _mm512_ternarylogic_epi32(__m512i(set), __m512i(clear), _mm512_set1_epi32(mask), kSelect));
#else
  return (set & mask) | (clear & ~mask);
#endif
}

// Shifts a word so that bit `from` becomes bit `to`.
BITFOLD_INLINE U32 MoveBit(U32 word, int from, int to) {
  return from < to ? word << (to - from) : word >> (from - to);
}

// `LookUpLevels` replaces each byte by the entry of a table that its low `kIndexBits` name.
// `LoadLevels` fills a table by repeating `kCount` levels.
#if defined(__AVX512VBMI__)

constexpr int kIndexBits = 6;

template <int kCount>
BITFOLD_INLINE U32 LoadLevels(const int8_t* from) {
  if constexpr (kCount == 16) return LoadTable(from);
  return kCount == 32 ? U32(_mm512_broadcast_i64x4(Load<__m256i>(from))) : Load<U32>(from);
}
BITFOLD_INLINE U32 LookUpLevels(U32 table, U32 bytes) {
  return U32(_mm512_permutexvar_epi8(__m512i(bytes), __m512i(table)));
}

#else

constexpr int kIndexBits = 4;

template <int kCount>
BITFOLD_INLINE U32 LoadLevels(const int8_t* from) {
  return LoadTable(from);
}
BITFOLD_INLINE U32 LookUpLevels(U32 table, U32 bytes) {
  return LookUpBytes(table, bytes & 0x0f0f0f0f);
}

#endif

template <int kBits>
class TrellisDecoder {
 public:
  BITFOLD_INLINE void TakeLevels(const Weight& w) {
    BITFOLD_UNROLL
    for (int i = 0; i < kTables; ++i) {
      const U8 levels = U8(LoadLevels<kLevelCount>(w.trellis_levels + 16 * i));
      tables_[i] = U32(levels + uint8_t(1 << (kTrellisLevelBits<kBits> - 1)));
    }
  }

  // Returns a quad's levels, made unsigned, for the vector of columns at `block`.
  BITFOLD_INLINE U32 Quad(const uint32_t* block, bool starts_tile, int quad) const {
    constexpr int kWidth = kBits % 2 ? 1 : kBits;  // Of the plane that has the path's bits.
    constexpr uint32_t kPathBits = kWidth == 1 ? ~0u : kWidth == 2 ? 0xaaaaaaaa : 0x88888888;
    const int bit = quad | (kWidth - 1);  // This quad's, in each byte of that plane.
    const uint32_t* path = block + (kBits - kWidth + quad % kWidth) * kTile;
    const U32 previous = LoadEarlier<1>(path, starts_tile, LaneIndices{});
    const U32 before_that = LoadEarlier<2>(path, starts_tile, LaneIndices{});
    const U32 own = Load<U32>(path) ^ (before_that & kPathBits);
    const auto plain = [=] { return Load<U32>(block + quad % (kBits - 1) * kTile); };
    // For an odd width, the two path bits of each index, side by side. Four quads share this.
    const U32 pairs = SelectBits(0x55555555, own >> quad % 2, previous << (1 - quad % 2));
    const int nibble = quad / 4 * 4;
    const auto look_up = [=](int table, U32 nibbles) {
      return LookUpLevels(tables_[table], nibbles >> nibble);
    };
    // Below 4 bits, a nibble has room for all of the index. Two quads share these.
    const int field = quad % 4 / 2 * 2;
    if constexpr (kBits == 2) {
      return look_up(0, (own >> field & 0x33333333) | (previous << (2 - field) & 0x88888888));
    } else if constexpr (kBits == 3) {
      return look_up(0, SelectBits(0x33333333, plain() >> field, pairs << (2 - field)));
    } else if constexpr (kTables == 1) {
      const U32 high = kBits == 4 ? MoveBit(previous, bit, 4) : MoveBit(pairs, quad / 2 * 2, 4);
      const U32 low = (kBits == 4 ? own : plain()) >> nibble;
      return LookUpLevels(tables_[0], SelectBits(0x0f0f0f0f, low, high));
    } else if constexpr (kBits == 4) {
      return SelectBytes(previous, bit, look_up(1, own), look_up(0, own));
    } else {  // An odd place has `-x - 1` for an even one's `x`. Unsigned, that is 127 less it.
      const U32 even = SelectBytes(own ^ previous, bit, look_up(1, plain()), look_up(0, plain()));
      return SelectBytes(previous, bit, U32(127 - U8(even)), even);
    }
  }

 private:
  static constexpr int kLevelCount = kBits < 4 ? 16 : 2 << kBits;
  static constexpr int kTables = kBits < kIndexBits ? 1 : 2;
  U32 tables_[kTables] = {};
};

}  // namespace
}  // namespace bitfold

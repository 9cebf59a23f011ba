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

template <int kBits>
class TrellisDecoder {
 public:
  BITFOLD_INLINE void TakeLevels(const Weight& w) {
    BITFOLD_UNROLL
    for (int i = 0; i < kTables; ++i) {
      const U8 levels = U8(LoadTable(w.trellis_levels + 16 * i));
      tables_[i] = U32(levels + uint8_t(1 << (kTrellisLevelBits<kBits> - 1)));
    }
  }

  // Returns a quad's levels, made unsigned, for the vector of columns at `block`.
  BITFOLD_INLINE U32 Quad(const uint32_t* block, bool starts_tile, int quad) const {
    constexpr int kWidth = kBits < 4 ? 2 : 4;  // Of the plane that has the lowest bits.
    const uint32_t* lowest = block + quad % kWidth * kTile;
    const U32 previous = LoadEarlier<1>(lowest, starts_tile, LaneIndices{});
    const U32 before_that = LoadEarlier<2>(lowest, starts_tile, LaneIndices{});
    U32 nibbles = Load<U32>(lowest) ^ (before_that & (kWidth == 2 ? 0x55555555 : 0x11111111));
    const auto top = [=] { return Load<U32>(block + kWidth * kTile); };  // An odd width's last bit.
    if constexpr (kBits < 4) {  // A nibble has room for all of the index. Two quads share this.
      const int shift = quad % 4 / 2 * 2;
      nibbles = (nibbles >> shift & 0x33333333) | (previous << (3 - shift) & 0x88888888);
      if (kBits == 3) nibbles |= (quad % 4 < 3 ? top() << (2 - quad % 4) : top() >> 1) & 0x44444444;
    }
    const U32 index = nibbles >> quad / 4 * 4 & 0x0f0f0f0f;
    if constexpr (kBits < 4) return LookUpBytes(tables_[0], index);
    const auto by_parity = [&](int table) {
      return SelectBytes(previous, quad / 4 * 4, LookUpBytes(tables_[kTables / 2 + table], index),
                         LookUpBytes(tables_[table], index));
    };
    if constexpr (kBits == 5) return SelectBytes(top(), quad, by_parity(1), by_parity(0));
    return by_parity(0);
  }

 private:
  static constexpr int kTables = kBits == 5 ? 4 : kBits == 4 ? 2 : 1;  // Of 16 levels each.
  U32 tables_[kTables] = {};
};

}  // namespace
}  // namespace bitfold

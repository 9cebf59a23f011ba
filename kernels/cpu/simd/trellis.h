// Turns trellis codes into their levels. bitfold/formats/trellis.py defines them.
#pragma once

#include "unpack.h"

namespace bitfold {
namespace {

// Moves each column `kSteps` lanes on. `before` holds the columns that precede `own` in the ring.
template <int kSteps, int... kLane>
BITFOLD_INLINE U32 EarlierColumns(U32 before, U32 own, std::integer_sequence<int, kLane...>) {
  if constexpr (kLanes == kTile) return Shuffle<(kLanes + kLane - kSteps) % kLanes...>(own, own);
  return Shuffle<(kLanes + kLane - kSteps)...>(before, own);
}

// Takes each byte from `set` if that byte of `word` has the bit, and else from `clear`.
BITFOLD_INLINE U32 SelectBytes(U32 word, int bit, U32 set, U32 clear) {
  return U32((U8(word) & uint8_t(1 << bit)) != 0 ? U8(set) : U8(clear));
}

template <int kBits>
class TrellisDecoder {
 public:
  BITFOLD_INLINE void TakeLevels(const Weight& w) {
    BITFOLD_UNROLL
    for (int i = 0; i < 2 * kTables; ++i) {
      const U8 levels = U8(LoadTable(w.trellis_levels[i % 2] + i / 2 * 16));
      tables_[i % 2][i / 2] = U32(levels + uint8_t(1 << (kTrellisLevelBits<kBits> - 1)));
    }
  }

  // Returns a quad's levels, made unsigned. `own` and `before` point into one block: at a vector of
  // columns, and at the vector that precedes it in the ring.
  BITFOLD_INLINE U32 Quad(const uint32_t* own, const uint32_t* before, int quad) const {
    constexpr int kWidth = kBits < 4 ? 2 : 4;  // Of the plane that has the lowest bits.
    constexpr uint32_t kLowestBits = kWidth == 2 ? 0x55555555 : 0x11111111;
    const auto word_at = [](const uint32_t* block, int i) { return Load<U32>(block + i * kTile); };
    const U32 word = word_at(own, quad % kWidth), earlier = word_at(before, quad % kWidth);
    const U32 previous = EarlierColumns<1>(earlier, word, LaneIndices{});
    const U32 mixed = word ^ (EarlierColumns<2>(earlier, word, LaneIndices{}) & kLowestBits);
    const U32 index = UnpackQuad<(kBits < 4 ? kBits : 4)>(
        [&](int i) { return i < kWidth ? mixed : word_at(own, i); }, quad);
    const auto in_table = [&](int table) {
      return SelectBytes(previous, quad / kWidth * kWidth, LookUpBytes(tables_[1][table], index),
                         LookUpBytes(tables_[0][table], index));
    };
    if constexpr (kTables > 1) return SelectBytes(word_at(own, 4), quad, in_table(1), in_table(0));
    return in_table(0);
  }

 private:
  static constexpr int kTables = kBits > 4 ? 2 : 1;  // Of 16 levels, for each parity.
  U32 tables_[2][kTables] = {};
};

}  // namespace
}  // namespace bitfold

// Matmul on Arm's SMMLA, which multiplies 2 rows of 8 bytes by 2 such columns. A vector of its sums
// is [2 rows, 2 columns].
#include "matrix_operands.h"
#include "results.h"

namespace bitfold {
namespace {

constexpr int kGroupRows = 4, kStep = 8;
constexpr int kVectors = 2;  // Of columns. Their integer and float sums fill half the registers.
using RowLayout = OperandLayout<kGroupRows>;
using TileLayout = OperandLayout<kTile>;

// Turns two quads of four columns into eight bytes of the first two columns, and of the last two.
BITFOLD_INLINE void Interleave(U32& first, U32& second) {
  const U32 low = Shuffle<0, 4, 1, 5>(first, second);
  second = Shuffle<2, 6, 3, 7>(first, second);
  first = low;
}

// Spread four rows' or columns' values as the sums of a pair of them lie.
BITFOLD_INLINE F32 ForRows(F32 x, int pair) {
  return pair ? Shuffle<2, 2, 3, 3>(x, x) : Shuffle<0, 0, 1, 1>(x, x);
}
BITFOLD_INLINE F32 ForColumns(const float* x, int pair) {
  return F32(vdupq_n_u64(Load<uint64_t>(x + 2 * pair)));
}

// Multiplies one group of rows by the columns of an unpacked tile from `lane` on.
template <bool kCorrects>
__attribute__((noinline)) void MultiplyBlock(const Product& p, int64_t row, int64_t tile, int lane,
                                             const char* unpacked, NextPanel& next) {
  const Weight& w = *p.weight;
  const RowLayout of_rows(w.blocks, p.stretch);
  const TileLayout of_tile(w.blocks, p.stretch);
  const char* group = static_cast<const char*>(p.x) + row / kGroupRows * of_rows.bytes();
  F32 y[2][2 * kVectors] = {};  // By pair of rows and pair of columns.
  for (int64_t stretch = 0, at = 0; stretch < of_rows.stretches; ++stretch) {
    I32 sums[2][2 * kVectors] = {};
    for (const int64_t end = Min(at + p.stretch, w.blocks * kBlock); at < end;) {
      if (at % kBlock == 0) next.Step();
      BITFOLD_UNROLL
      for (int half = 0; half < 2; ++half, at += kStep) {
        BITFOLD_UNROLL
        for (int i = 0; i < 4 * kVectors; ++i) {
          const int r = i % 2, c = i / 2;
          const char* columns = unpacked + (at + c % 2 * 4) * kTile + 4 * (lane + c / 2 * kLanes);
          sums[r][c] = vmmlaq_s32(sums[r][c], Load<int8x16_t>(group + at * kGroupRows + r * 16),
                                  Load<int8x16_t>(columns));
        }
      }
    }
    const auto* rows = reinterpret_cast<const float*>(group + of_rows.scales(stretch));
    const auto* columns = reinterpret_cast<const float*>(unpacked + of_tile.scales(stretch)) + lane;
    BITFOLD_UNROLL
    for (int i = 0; i < 4 * kVectors; ++i) {
      const int r = i % 2, c = i / 2;
      F32 sum = ToFloat(sums[r][c]);
      if (kCorrects)
        sum += ForColumns(columns + kTile, c) * ForRows(Load<F32>(rows + kGroupRows), r);
      y[r][c] += sum * (ForColumns(columns, c) * ForRows(Load<F32>(rows), r));
    }
  }
  F32 results[kGroupRows * kVectors];
  BITFOLD_UNROLL
  for (int i = 0; i < 2 * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    const F32 left = y[r][2 * v] * w.unit, right = y[r][2 * v + 1] * w.unit;
    results[2 * r * kVectors + v] = Shuffle<0, 1, 4, 5>(left, right);
    results[(2 * r + 1) * kVectors + v] = Shuffle<2, 3, 6, 7>(left, right);
  }
  StoreBlock(p, row, tile * kTile + lane, results, Min<int64_t>(kGroupRows, p.rows - row),
             kVectors);
}

void Multiply(const Product& p, int64_t begin, int64_t end, char* scratch) {
  const auto multiply = p.weight->zeros ? MultiplyBlock<true> : MultiplyBlock<false>;
  for (int64_t tile = begin; tile < end; ++tile) {
    UnpackTile(*p.weight, tile, p.stretch, Interleave, scratch);
    auto next = NextPanel::After(*p.weight, tile * kTile, (p.rows + kGroupRows - 1) / kGroupRows);
    for (int64_t row = 0; row < p.rows; row += kGroupRows) {
      for (int lane = 0; lane < kTile; lane += kVectors * kLanes) {
        multiply(p, row, tile, lane, scratch, next);
      }
    }
  }
}

}  // namespace

extern const MatrixUnit BITFOLD_TARGET = {
    kGroupRows,
    2 * kGroupRows,
    256'000,
    [](int64_t blocks, int stretch) { return RowLayout(blocks, stretch).bytes(); },
    [](int64_t blocks, int stretch) { return TileLayout(blocks, stretch).bytes(); },
    ArrangeRows<kGroupRows, kStep>,
    Multiply,
};

}  // namespace bitfold

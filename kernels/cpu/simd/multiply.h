// The inner loops of matmul. Each keeps a few rows by a few vectors of columns in registers, and
// runs down the depth.
#pragma once

#include "listed.h"
#include "many_rows.h"

namespace bitfold {
namespace {

// Takes `kRows` rows at a time, and returns the first one that is left.
template <typename C, bool kLong, int kRows, int kVectors, typename Upcoming>
__attribute__((noinline)) int64_t MultiplyPacked(const Product& p, int64_t row, int64_t end,
                                                 int64_t column, Upcoming& upcoming) {
  const Weight& w = *p.weight;
  const Panel<C, kVectors> panel(w, column);
  for (; row + kRows <= end; row += kRows) {
    PrefetchResults<kRows, kVectors>(p, kRows > 2 ? row + kRows : row, column);
    F32 y[kRows][kVectors] = {};
    AddBlocks<kLong>(p, panel, RoundedRow(p, row), w.blocks, upcoming, y);
    StoreResults(p, row, column, y, C::kTable ? w.unit : 1);
  }
  return row;
}

// Memory sets the pace for a single row, and is fastest read in order.
template <typename C, bool kLong>
__attribute__((noinline)) void MultiplyRow(const Product& p, int64_t row, int64_t begin,
                                           int64_t end) {
  for (int64_t tile = begin; tile < end; ++tile) {
    auto next = FurtherOn<C::kBits, C::kZeros>::From(*p.weight, tile);
    MultiplyPacked<C, kLong, 1, kTileVectors>(p, row, row + 1, tile * kTile, next);
  }
}

template <int kCount>
using Count = std::integral_constant<int, kCount>;

// Cuts rows into passes of 4 to 6, since fewer would wait on each product's latency. Calls `f` with
// the rows of a pass as a type, and with those of all such passes. Returns how many rows they have.
template <typename F>
BITFOLD_INLINE int64_t ForPasses(int64_t rows, F f) {
  if (rows < 4) return 0;
  rows -= rows == 7;
  const int64_t missing = -rows + (rows + 5) / 6 * 6, fours = missing / 2, fives = missing % 2;
  const int64_t sixes_end = rows - 4 * fours - 5 * fives, fives_end = rows - 4 * fours;
  if (sixes_end) f(Count<6>{}, Interval{0, sixes_end});
  if (fives) f(Count<5>{}, Interval{sixes_end, fives_end});
  if (fours) f(Count<4>{}, Interval{fives_end, rows});
  return rows;
}

template <typename C, bool kLong, int kVectors>
void MultiplyRounded(const Product& p, int64_t column) {
  constexpr int kMaxRows = DotSum<C::kDotBits>::kMaxRows;
  auto next = NextPanel::After(*p.weight, column, (p.rows + kMaxRows - 1) / kMaxRows);
  int64_t row = 0;
  if constexpr ((kUnpackingPays || C::kTrellis) && !C::kZeros && C::kScales == 1) {
    row = MultiplyManyRows<C, kLong, kVectors>(p, column, next);
  } else if (kLong && C::kBits == 8 && p.stretch == kWholeStretch && p.rows >= kMaxRows) {
    if constexpr (kLong && C::kBits == 8) {  // Bytes need no unpacking.
      const Panel<C, kVectors> panel(*p.weight, column);
      row = ForPasses(p.rows, [&](auto count, Interval rows) {
        MultiplyWhole<count>(p, rows, {0, p.weight->blocks}, column, panel, next, nullptr);
      });
    }
  } else {
    row = MultiplyPacked<C, kLong, kMaxRows, kVectors>(p, row, p.rows, column, next);
  }
  if constexpr (kMaxRows > 4 && kVectors > 1) {
    if (row + 4 <= p.rows)
      row = MultiplyPacked<C, kLong, 4, kVectors>(p, row, p.rows, column, next);
  }
  if constexpr (kVectors > 1) {
    if (row + 2 <= p.rows)
      row = MultiplyPacked<C, kLong, 2, kVectors>(p, row, p.rows, column, next);
  }
  // The tiles that end in this panel.
  const int64_t begin = column / kTile, end = (column + kVectors * kLanes) / kTile;
  for (; row < p.rows; ++row) MultiplyRow<C, kLong>(p, row, begin, end);
}

template <typename C, int kRows, int kVectors>
__attribute__((noinline)) void MultiplyFloats(const Product& p, int64_t row, int64_t column) {
  constexpr int kQuads = 8 / C::kScales;
  const Weight& w = *p.weight;
  const int64_t depth = w.blocks * kBlock;
  Panel<C, kVectors> panel(w, column);
  F32 y[kRows][kVectors] = {};
  for (const float *x = static_cast<const float*>(p.x) + row * depth, *end = x + depth; x < end;
       x += kBlock) {
    U32 quads[8][kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < 8 * kVectors; ++i) {
      quads[i / kVectors][i % kVectors] = panel.Quad(i % kVectors, i / kVectors);
    }
    for (int part = 0; part < C::kScales; ++part) {
      F32 sums[kRows][kVectors] = {};
      for (int quad = part * kQuads; quad < (part + 1) * kQuads; ++quad) {
        BITFOLD_UNROLL
        for (int i = 0; i < 4 * kVectors; ++i) {
          const int byte = i / kVectors, v = i % kVectors;
          const I32 code = I32(quads[quad][v] >> 8 * byte & 0xff);
          const F32 level = Decode(w, C::kLevels, code, panel.Origins(v));
          BITFOLD_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][v] += level * x[r * depth + 4 * quad + byte];
        }
      }
      BITFOLD_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        y[r][v] += sums[r][v] * panel.Scale(v, part);
      }
    }
    panel.NextBlock();
  }
  StoreResults(p, row, column, y, 1);
}

// Calls `f` with each panel's first column, and its number of vectors as a type.
template <typename F>
BITFOLD_INLINE void ForPanels(int64_t begin, int64_t end, F f) {
  int64_t column = begin * kTile;
  for (; column + 2 * kLanes <= end * kTile; column += 2 * kLanes) {
    f(column, Count<2>{});
  }
  if constexpr (kLanes == kTile) {
    if (column < end * kTile) f(column, Count<1>{});
  }
}

template <typename C>
void MultiplyFloatTiles(const Product& p, int64_t begin, int64_t end) {
  ForPanels(begin, end, [&](int64_t column, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    int64_t row = 0;
    for (; row + 4 <= p.rows; row += 4) MultiplyFloats<C, 4, kVectors>(p, row, column);
    for (; row < p.rows; ++row) MultiplyFloats<C, 1, kVectors>(p, row, column);
  });
}

template <typename C, bool kLong>
void MultiplyRoundedTiles(const Product& p, int64_t begin, int64_t end) {
  if (p.rows == 1) return MultiplyRow<C, kLong>(p, 0, begin, end);
  ForPanels(begin, end, [&](int64_t column, auto vectors) {
    MultiplyRounded<C, kLong, decltype(vectors)::value>(p, column);
  });
}

template <typename C>
void MultiplyTiles(const Product& p, int64_t begin, int64_t end) {
  using Floats =
      Codes<C::kBits, C::kLevels, C::kZeros, C::kTable ? C::kBits : C::kDotBits, C::kScales>;
  if (!p.stretch) return MultiplyFloatTiles<Floats>(p, begin, end);
  if constexpr (kLongestStretch > kBlock && !C::kZeros && C::kScales == 1) {
    if (p.stretch > kBlock) return MultiplyRoundedTiles<C, true>(p, begin, end);
  }
  MultiplyRoundedTiles<C, false>(p, begin, end);
}

void MultiplyListedTiles(const Product& p, int64_t begin, int64_t end) {
  if constexpr (kListsPixels) {
    ForPanels(begin, end, [&](int64_t column, auto vectors) {
      const Panel<Codes<8, Levels::kIntegers>, vectors> panel(*p.weight, column);
      auto next = NextPanel::After(*p.weight, column, (p.rows + 5) / 6, p.stretch / kBlock);
      const auto multiply = [&](auto count, Interval rows) {
        MultiplyListed<count>(p, rows, column, panel, next);
      };
      const int64_t done = ForPasses(p.rows, multiply);
      if (done < p.rows) multiply(Count<1>{}, {done, p.rows});
    });
  }
}

void Multiply(const Product& p, int64_t begin, int64_t end) {
  const Weight& w = *p.weight;
  if (p.is_listed) return MultiplyListedTiles(p, begin, end);
  if (w.level_type == Levels::kE4M3)
    return MultiplyFloatTiles<Codes<8, Levels::kE4M3>>(p, begin, end);
  WithCodes(w, [&](auto codes) { MultiplyTiles<decltype(codes)>(p, begin, end); });
}

}  // namespace
}  // namespace bitfold

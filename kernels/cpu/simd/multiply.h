// The inner loops of matmul. Each keeps a few rows by a few vectors of columns in registers, and
// runs down the depth. All add in the same order, so a row's result does not depend on the others.
#pragma once

#include "panel.h"
#include "results.h"

namespace bitfold {
namespace {

BITFOLD_INLINE const RoundedBlock* RoundedRow(const Product& p, int64_t row) {
  return static_cast<const RoundedBlock*>(p.x) + row * p.weight->blocks;
}

// The order in which to take `kQuads` quads. In a whole block, those that share a word come
// together, so that its register is soon free.
template <int kQuads>
constexpr int QuadAt(int step) {
  return kQuads == 8 ? (step & 1) << 2 | (step & 2) | step >> 2 : step;
}

// Adds to `sums` the products of quads [first, first + kQuads) of one block.
template <int kQuads, typename P, int kRows, typename Sum>
BITFOLD_INLINE void AddQuads(const P& panel, const RoundedBlock* x, int64_t stride, int first,
                             Sum (&sums)[kRows][P::kVectors]) {
  constexpr int kVectors = P::kVectors, kAtOnce = Sum::kQuadsAtOnce;
  BITFOLD_UNROLL
  for (int step = 0; step < kQuads; step += kAtOnce) {
    OperandOf<P::kDotBits> codes[kAtOnce][kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < kAtOnce * kVectors; ++i) {
      const int q = i / kVectors, v = i % kVectors;
      codes[q][v] = panel.Operand(v, first + QuadAt<kQuads>(step + q));
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kRows * kAtOnce * kVectors; ++i) {
      const int r = i / kVectors / kAtOnce, q = i / kVectors % kAtOnce, v = i % kVectors;
      const int8_t* quad = x[r * stride].codes + 4 * (first + QuadAt<kQuads>(step + q));
      sums[r][v].Add(codes[q][v], Splat(Load<int32_t>(quad)), first + step + q);
    }
  }
}

// Adds to `y` the products of the next `count` blocks. With `kLong`, a stretch has several.
template <bool kLong, typename P, int kRows, typename Upcoming>
BITFOLD_INLINE void AddBlocks(const Product& p, P panel, const RoundedBlock* x, int64_t count,
                              Upcoming& upcoming, F32 (&y)[kRows][P::kVectors]) {
  using Sum = DotSum<P::kDotBits>;
  constexpr int kVectors = P::kVectors, kQuads = 8 / P::kScales, kMiddle = 1 << (P::kDotBits - 1);
  const int64_t stride = p.weight->blocks, stretch = p.stretch / kBlock;
  Upcoming next = upcoming;
  for (const RoundedBlock* end = x + count; x < end; ++x, panel.NextBlock()) {
    next.Step();
    BITFOLD_UNROLL
    for (int part = 0; part < P::kScales; ++part) {
      const RoundedBlock* first = x;
      Sum sums[kRows][kVectors];
      I32 earlier[kRows][kVectors] = {};
      BITFOLD_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const RoundedBlock& own = x[i / kVectors * stride];
        const int32_t negated = P::kScales > 1 ? own.negated_halves[part] : own.negated_sum;
        sums[i / kVectors][i % kVectors].Start(Splat(negated * (kMiddle - Sum::kOffset)));
      }
      for (const RoundedBlock* last = x + Min<int64_t>(stretch, end - x) - 1;;
           ++x, panel.NextBlock()) {
        AddQuads<kQuads>(panel, x, stride, part * kQuads, sums);
        if (!kLong || x == last) break;
        next.Step();
        BITFOLD_UNROLL
        for (int i = 0; i < kRows * kVectors; ++i) {
          Sum& sum = sums[i / kVectors][i % kVectors];
          // With few sums, one chain through a whole stretch would wait on each product's latency.
          if (kRows == 1) earlier[0][i] += sum.Total();
          sum.Start(kRows == 1 ? I32{} : sum.Total());
        }
      }
      BITFOLD_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        F32 sum = ToFloat(earlier[r][v] + sums[r][v].Total());
        if constexpr (P::kZeros)
          sum += (panel.Origins(v) - float(kMiddle)) * float(x[r * stride].negated_sum);
        y[r][v] += sum * (panel.Scale(v, part) * first[r * stride].scale);
      }
    }
  }
  upcoming = next;
}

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

// Takes some rows through `count` blocks from `block`. Their sums wait in `partial` for the rest.
template <bool kLong, typename P, int kRows>
__attribute__((noinline)) void MultiplyUnpacked(const Product& p, int64_t row, int64_t column,
                                                P panel, int64_t block, int64_t count,
                                                NextPanel& next,
                                                F32 (&partial)[kRows][P::kVectors]) {
  const Weight& w = *p.weight;
  constexpr int kVectors = P::kVectors;
  F32 y[kRows][kVectors];
  BITFOLD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    y[i / kVectors][i % kVectors] = block ? partial[i / kVectors][i % kVectors] : F32{};
  }
  if (block + count == w.blocks) PrefetchResults<kRows, kVectors>(p, row + kRows, column);
  AddBlocks<kLong>(p, panel, RoundedRow(p, row) + block, count, next, y);
  if (block + count == w.blocks) return StoreResults(p, row, column, y, w.unit);
  BITFOLD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    partial[i / kVectors][i % kVectors] = y[i / kVectors][i % kVectors];
  }
}

// Unpacks as much of a panel as stays in L1, for many passes. Returns how many rows it has done.
template <typename C, bool kLong, int kVectors>
int64_t MultiplyManyRows(const Product& p, int64_t column, NextPanel& next) {
  using Unpacked = UnpackedPanel<C::kDotBits, kVectors>;
  constexpr int kRows = DotSum<C::kDotBits>::kMaxRows, kMaxPasses = 192 / kRows;
  constexpr int kWhole = kLong ? kUnpackedStretch / kBlock : 1;  // No stretch may be cut.
  constexpr int kMaxBlocks = 24 / OperandOf<C::kDotBits>::kParts / kWhole * kWhole;
  typename Unpacked::Block blocks[kMaxBlocks];
  F32 partial[kMaxPasses][kRows][kVectors];
  const Weight& w = *p.weight;
  int64_t row = 0;
  for (int passes; (passes = Min<int64_t>(kMaxPasses, (p.rows - row) / kRows));
       row += passes * kRows) {
    Panel<C, kVectors> packed(w, column);
    for (int64_t block = 0; block < w.blocks; block += kMaxBlocks) {
      const int count = Min<int64_t>(kMaxBlocks, w.blocks - block);
      for (int i = 0; i < count; ++i) blocks[i].Take(packed);
      for (int pass = 0; pass < passes; ++pass) {
        MultiplyUnpacked<kLong>(p, row + pass * kRows, column, Unpacked{blocks}, block, count, next,
                                partial[pass]);
      }
    }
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

template <typename C, bool kLong, int kVectors>
void MultiplyRounded(const Product& p, int64_t column) {
  constexpr int kMaxRows = DotSum<C::kDotBits>::kMaxRows;
  auto next = NextPanel::After(*p.weight, column, (p.rows + kMaxRows - 1) / kMaxRows);
  int64_t row = 0;
  if constexpr ((kUnpackingPays || C::kTrellis) && !C::kZeros && C::kScales == 1) {
    row = MultiplyManyRows<C, kLong, kVectors>(p, column, next);
  } else {
    row = MultiplyPacked<C, kLong, kMaxRows, kVectors>(p, row, p.rows, column, next);
  }
  if constexpr (kMaxRows > 4 && kVectors > 1) {
    if (row + 4 <= p.rows)
      row = MultiplyPacked<C, kLong, 4, kVectors>(p, row, p.rows, column, next);
  }
  if constexpr (kMaxRows > 2 && kVectors > 1) {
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
    f(column, std::integral_constant<int, 2>{});
  }
  if constexpr (kLanes == kTile) {
    if (column < end * kTile) f(column, std::integral_constant<int, 1>{});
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

void Multiply(const Product& p, int64_t begin, int64_t end) {
  const Weight& w = *p.weight;
  if (w.level_type == Levels::kE4M3)
    return MultiplyFloatTiles<Codes<8, Levels::kE4M3>>(p, begin, end);
  WithCodes(w, [&](auto codes) { MultiplyTiles<decltype(codes)>(p, begin, end); });
}

}  // namespace
}  // namespace bitfold

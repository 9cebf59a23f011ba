// The loops of matmul that take many rows through a panel that needs no more unpacking.
#pragma once

#include "results.h"
#include "sums.h"

namespace bitfold {
namespace {

constexpr int kRowsOfOneVector = 6;

// Takes whole passes of `rows` through some `blocks`, where one stretch is the whole depth. Their
// integer sums wait in `partial` for any later blocks.
template <int kRows, typename P>
__attribute__((noinline)) void MultiplyWhole(const Product& p, Interval rows, Interval blocks,
                                             int64_t column, const P start, NextPanel& upcoming,
                                             F32* partial) {
  using Sum = DotSum<P::kDotBits>;
  constexpr int kVectors = P::kVectors, kSums = kRows * kVectors, kMiddle = 1 << (P::kDotBits - 1);
  const int64_t stride = p.weight->blocks;
  const bool prefetches = blocks.end == stride && stride >= 8;  // Short passes lose by it.
  const PanelResults<kVectors> results(p, column);
  F32 scales[kVectors];
  for (int v = 0; v < kVectors; ++v) scales[v] = start.Scale(v, 0);
  NextPanel next = upcoming;
  for (int64_t row = rows.begin, waiting = 0; row < rows.end; row += kRows, waiting += kSums) {
    const RoundedBlock* first = RoundedRow(p, row);
    if (prefetches) PrefetchResults<kRows, kVectors, kIntoL2>(p, row + kRows, column);
    Sum sums[kRows][kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const int32_t negated = first[i / kVectors * stride].negated_sum;
      sums[i / kVectors][i % kVectors].Start(
          blocks.begin ? I32(partial[waiting + i]) : Splat(negated * (kMiddle - Sum::kOffset)));
    }
    P panel = start;
    const RoundedBlock* x = first + blocks.begin;
    do {
      next.Step();
      AddQuads<8>(panel, [=](int r) { return x + r * stride; }, 0, sums);
      panel.NextBlock();
      BITFOLD_UNROLL
      for (int i = 0; i < kSums; ++i) {
        Sum& sum = sums[i / kVectors][i % kVectors];
        sum.Start(sum.Total());
      }
    } while (++x < first + blocks.end);
    if (blocks.end < stride) {
      BITFOLD_UNROLL
      for (int i = 0; i < kSums; ++i) {
        partial[waiting + i] = F32(sums[i / kVectors][i % kVectors].Total());
      }
      continue;
    }
    F32 y[kRows][kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      y[r][v] = ToFloat(sums[r][v].Total()) * (scales[v] * first[r * stride].scale);
    }
    results.Finish(row, y);
  }
  upcoming = next;
}

// Takes one pass through some `blocks`. Its results wait in `partial` for any later blocks.
template <bool kLong, int kRows, typename P>
__attribute__((noinline)) void MultiplyUnpacked(const Product& p, int64_t row, Interval blocks,
                                                int64_t column, P panel, NextPanel& next,
                                                F32* partial) {
  constexpr int kVectors = P::kVectors;
  const bool is_last = blocks.end == p.weight->blocks;
  F32 y[kRows][kVectors];
  BITFOLD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    y[i / kVectors][i % kVectors] = blocks.begin ? partial[i] : F32{};
  }
  if (is_last) PrefetchResults<kRows, kVectors>(p, row + kRows, column);
  AddBlocks<kLong>(p, panel, RoundedRow(p, row) + blocks.begin, blocks.end - blocks.begin, next, y);
  if (is_last) return StoreResults(p, row, column, y, p.weight->unit);
  BITFOLD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) partial[i] = y[i / kVectors][i % kVectors];
}

// Takes whole passes of `rows` through some unpacked `blocks`.
template <bool kLong, int kRows, typename P>
BITFOLD_INLINE void MultiplyPasses(const Product& p, Interval rows, Interval blocks, int64_t column,
                                   P panel, NextPanel& next, F32* partial) {
  if (kLong && p.stretch == kWholeStretch) {
    return MultiplyWhole<kRows>(p, rows, blocks, column, panel, next, partial);
  }
  for (int64_t row = rows.begin; row < rows.end; row += kRows, partial += kRows * P::kVectors) {
    MultiplyUnpacked<kLong, kRows>(p, row, blocks, column, panel, next, partial);
  }
}

// Unpacks as much of a panel as stays in L1, for many passes. Returns how many rows it has done.
template <typename C, bool kLong, int kVectors>
int64_t UnpackAndMultiply(const Product& p, int64_t column, NextPanel& next) {
  using Unpacked = UnpackedPanel<C::kDotBits, kVectors>;
  constexpr int kRows = kVectors == 1 ? kRowsOfOneVector : DotSum<C::kDotBits>::kMaxRows;
  constexpr int kWhole = kLong ? kUnpackedStretch / kBlock : 1;  // No stretch may be cut.
  constexpr int kMaxBlocks = 48 / kVectors / OperandOf<C::kDotBits>::kParts / kWhole * kWhole;
  constexpr int kMostRows = 288;
  typename Unpacked::Block unpacked[kMaxBlocks];
  F32 partial[kMostRows * kVectors];
  const Weight& w = *p.weight;
  const int64_t rows = p.rows < kRows ? 0 : p.rows / 2 * 2;
  for (int64_t row = 0; row < rows; row += kMostRows) {
    const int64_t end = Min<int64_t>(row + kMostRows, rows), last = end - (end - row) % kRows;
    F32* const of_last = partial + (last - row) * kVectors;
    Panel<C, kVectors> packed(w, column);
    for (int64_t block = 0; block < w.blocks; block += kMaxBlocks) {
      const Interval blocks{block, Min(block + kMaxBlocks, w.blocks)};
      const Unpacked panel{unpacked};
      for (int i = 0; i < blocks.end - block; ++i) unpacked[i].Take(packed);
      MultiplyPasses<kLong, kRows>(p, {row, last}, blocks, column, panel, next, partial);
      if (kRows > 4 && end - last == 4) {
        MultiplyPasses<kLong, 4>(p, {last, end}, blocks, column, panel, next, of_last);
      } else if (end > last) {
        MultiplyPasses<kLong, 2>(p, {last, end}, blocks, column, panel, next, of_last);
      }
    }
  }
  return rows;
}

// Returns how many rows it has done: none of a few, and else all but an odd one.
template <typename C, bool kLong, int kVectors>
int64_t MultiplyManyRows(const Product& p, int64_t column, NextPanel& next) {
  // If a result needs two sums, 16 registers are best spent on one vector of columns.
  constexpr int kOwn = OperandOf<C::kDotBits>::kParts > 1 && kRegisters < 32 ? 1 : kVectors;
  int64_t rows = 0;
  for (int v = 0; v < kVectors; v += kOwn) {
    rows = UnpackAndMultiply<C, kLong, kOwn>(p, column + v * kLanes, next);
  }
  return rows;
}

}  // namespace
}  // namespace bitfold

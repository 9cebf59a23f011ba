// The loop of a convolution that reads each rounded pixel where it lies, with no copy into patches.
// It takes weights that are bytes, with one scale for each column.
#pragma once

#include "results.h"
#include "sums.h"

namespace bitfold {
namespace {

template <int kRows, typename P>
__attribute__((noinline)) void MultiplyListed(const Product& p, Interval rows, int64_t column,
                                              const P start, NextPanel& upcoming) {
  using Sum = DotSum<P::kDotBits>;
  constexpr int kVectors = P::kVectors, kSums = kRows * kVectors, kMiddle = 1 << (P::kDotBits - 1);
  const int64_t blocks = p.stretch / kBlock, taps = p.weight->blocks / blocks;
  const PanelResults<kVectors> results(p, column);
  F32 scales[kVectors];
  for (int v = 0; v < kVectors; ++v) scales[v] = start.Scale(v, 0);
  NextPanel next = upcoming;
  for (int64_t row = rows.begin; row < rows.end; row += kRows) {
    PrefetchResults<kRows, kVectors, kIntoL2>(p, row + kRows, column);
    const auto* pixels = static_cast<const RoundedBlock* const*>(p.x) + row;
    F32 y[kRows][kVectors] = {};
    P panel = start;
    for (const auto* end = pixels + taps * p.rows; pixels < end; pixels += p.rows) {
      next.Step();
      Sum sums[kRows][kVectors];
      BITFOLD_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const I32 negated = Splat(pixels[i / kVectors]->negated_sum);
        sums[i / kVectors][i % kVectors].Start(negated * (kMiddle - Sum::kOffset));
      }
      int64_t block = 0;
      do {
        AddQuads<8>(panel, [&](int r) { return pixels[r] + block; }, 0, sums);
        panel.NextBlock();
      } while (++block < blocks);
      BITFOLD_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        y[r][v] += ToFloat(sums[r][v].Total()) * pixels[r]->scale;
      }
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kSums; ++i) y[i / kVectors][i % kVectors] *= scales[i % kVectors];
    results.Finish(row, y);
  }
  upcoming = next;
}

}  // namespace
}  // namespace bitfold

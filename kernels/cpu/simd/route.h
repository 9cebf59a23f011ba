// The float32 product of a router. Each result is one chain of sums, whatever rows lie beside it.
#pragma once

#include "../router.h"
#include "vectors.h"

namespace bitfold {
namespace {

// Multiplies `kRows` rows from `row` on by `count` columns, which fit `kVectors` vectors.
template <int kRows, int kVectors>
BITFOLD_INLINE void ScoreStrip(const Router& r, int64_t row, Interval depth, int64_t column,
                               int64_t count, float* logits) {
  F32 sums[kRows][kVectors] = {};
  for (int64_t k = depth.begin; k < depth.end; ++k) {
    BITFOLD_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const F32 w = LoadFirst(r.w + k * r.experts + column + i * kLanes, count - i * kLanes);
      BITFOLD_UNROLL
      for (int j = 0; j < kRows; ++j) sums[j][i] += w * r.x[(row + j) * r.depth + k];
    }
  }
  for (int j = 0; j < kRows; ++j) {
    for (int i = 0; i < kVectors; ++i) {
      float* to = logits + (row + j) * r.experts + column + i * kLanes;
      StoreFirst(to, count - i * kLanes, sums[j][i]);
    }
  }
}

template <int kRows>
void ScoreRows(const Router& r, int64_t row, Interval depth, float* logits) {
  int64_t column = 0;
  for (; column + 2 * kLanes <= r.experts; column += 2 * kLanes) {
    ScoreStrip<kRows, 2>(r, row, depth, column, 2 * kLanes, logits);
  }
  for (; column < r.experts; column += kLanes) {
    ScoreStrip<kRows, 1>(r, row, depth, column, r.experts - column, logits);
  }
}

void ScoreExperts(const Router& r, Interval rows, Interval depth, float* logits) {
  int64_t row = rows.begin;
  for (; row + 4 <= rows.end; row += 4) ScoreRows<4>(r, row, depth, logits);
  for (; row < rows.end; ++row) ScoreRows<1>(r, row, depth, logits);
}

}  // namespace
}  // namespace bitfold

// Stores the results of matmul's inner loops.
#pragma once

#include "epilogue.h"
#include "prefetch.h"

namespace bitfold {
namespace {

// Stores `y` [rows, vectors], which starts before the product's first column, at `at`.
__attribute__((noinline)) void StoreCropped(const Product& p, int64_t row, int64_t at, const F32* y,
                                            int rows, int vectors) {
  for (int r = 0; r < rows; ++r) {
    for (int64_t lane = -at; lane < vectors * kLanes; lane += kLanes) {
      const int64_t count = Min<int64_t>(kLanes, vectors * kLanes - lane);
      F32 moved = LoadFirst(reinterpret_cast<const float*>(y + r * vectors) + lane, count);
      // A row of its own, which ends where these lanes do.
      Epilogue own = p.epilogue;
      if (own.residual) own.residual += (row + r) * p.count;
      if (own.factor) own.factor += (row + r) * p.count;
      const Destination to{p.y + (row + r) * p.count, 0, at + lane,
                           Min(p.count, at + lane + count)};
      StoreFinished(own, &moved, 1, 1, to);
    }
  }
}

// Stores `y` [rows, vectors], but for the lanes outside the product's columns.
BITFOLD_INLINE void StoreBlock(const Product& p, int64_t row, int64_t column, F32* y, int rows,
                               int vectors) {
  const int64_t at = column - p.first;
  if (at < 0) return StoreCropped(p, row, at, y, rows, vectors);
  StoreFinished(p.epilogue, y, rows, vectors, {p.y, row, at, p.count});
}

template <int kRows, int kVectors>
BITFOLD_INLINE void StoreResults(const Product& p, int64_t row, int64_t column,
                                 const F32 (&y)[kRows][kVectors], float factor) {
  const int64_t at = column - p.first;
  if (kRows == 1 && DoesNothing(p.epilogue) && 0 <= at && at + kVectors * kLanes <= p.count) {
    BITFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      Store(p.y + row * p.count + at + v * kLanes, y[0][v] * factor);
    return;
  }
  F32 stored[kRows * kVectors];
  BITFOLD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) stored[i] = y[i / kVectors][i % kVectors] * factor;
  StoreBlock(p, row, column, stored, kRows, kVectors);
}

// Rows lie far apart, so the hardware would not foresee where a panel's results go.
template <int kRows, int kVectors>
BITFOLD_INLINE void PrefetchResults(const Product& p, int64_t row, int64_t column) {
  const int64_t first = sizeof(float) * (row * p.count + column - p.first);
  for (const float* array : {const_cast<const float*>(p.y), p.epilogue.residual}) {
    if (!array) return;
    Prefetcher rows(array, first, sizeof(float) * p.count);
    BITFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) rows.Step<kVectors * sizeof(F32), kIntoL1>();
  }
}

}  // namespace
}  // namespace bitfold

// Rescales and rotates a row, as bitfold/formats/channels.py defines it, and reorders channels.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

void ScaleRow(const float* x, const uint16_t* gains, int64_t depth, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= depth; i += kLanes) Store(out + i, Load<F32>(x + i) * LoadHalves(gains + i));
  if (i == depth) return;
  uint16_t last[kLanes] = {};
  __builtin_memcpy(last, gains + i, (depth - i) * sizeof *last);
  const F32 rest = LoadHalves(last);
  for (int lane = 0; i + lane < depth; ++lane) out[i + lane] = x[i + lane] * rest[lane];
}

// The butterflies between the lanes of one vector.
template <int kDistance = kLanes / 2, int... kLane>
BITFOLD_INLINE F32 MixLanes(F32 x, std::integer_sequence<int, kLane...> lanes) {
  x = x * F32{(kLane & kDistance ? -1.0f : 1.0f)...} + SwapLanes<kDistance>(x, lanes);
  if constexpr (kDistance > 1) x = MixLanes<kDistance / 2>(x, lanes);
  return x;
}

// Writes the rotation of each whole block, whose vectors `read(channel)` gives.
template <typename Read>
BITFOLD_INLINE void RotateBlocks(int64_t depth, Read read, float* out) {
  constexpr int kVectors = kRotatedBlock / kLanes;
  for (int64_t at = 0; at + kRotatedBlock <= depth; at += kRotatedBlock) {
    F32 v[kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < kVectors; ++i)
      v[i] = MixLanes(read(at + i * kLanes) * 0.125f, LaneIndices{});
    BITFOLD_UNROLL
    for (int stage = 0; stage < __builtin_ctz(kVectors); ++stage) {
      BITFOLD_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const int other = i | 1 << stage;
        if (other == i) continue;
        const F32 difference = v[i] - v[other];
        v[i] += v[other], v[other] = difference;
      }
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kVectors; ++i) Store(out + at + i * kLanes, v[i]);
  }
}

void RotateRow(float* x, int64_t depth) {
  RotateBlocks(depth, [=](int64_t at) { return Load<F32>(x + at); }, x);
}

void ScaleAndRotateRow(const float* x, const uint16_t* gains, int64_t depth, float* out) {
  RotateBlocks(depth, [=](int64_t at) { return Load<F32>(x + at) * LoadHalves(gains + at); }, out);
  const int64_t rotated = depth - depth % kRotatedBlock;
  ScaleRow(x + rotated, gains + rotated, depth - rotated, out + rotated);
}

void CopyRuns(const float* from, int64_t from_step, float* to, int64_t to_step, int64_t count,
              int64_t length) {
  for (; count > 0; --count, from += from_step, to += to_step) {
    for (int64_t i = 0; i < length; i += kLanes) {
      StoreFirst(to + i, length - i, LoadFirst(from + i, length - i));
    }
  }
}

void TransposeMatrix(const float* x, int64_t rows, int64_t columns, float* out) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      F32 block[kLanes];
      BITFOLD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = LoadFirst(x + Min(row + i, rows - 1) * columns + column, columns - column);
      }
      Transpose(block);
      BITFOLD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (column + i < columns) StoreFirst(out + (column + i) * rows + row, rows - row, block[i]);
      }
    }
  }
}

}  // namespace
}  // namespace bitfold

// Finishes results on their way to memory, as bitfold/ops/epilogue.py defines it.
#pragma once

#include "functions.h"

namespace bitfold {
namespace {

BITFOLD_INLINE bool DoesNothing(const Epilogue& e) {
  return !e.scale && !e.bias && !e.residual && !e.factor && !e.earlier_count &&
         e.activation.kind == Activation::kNone;
}

// Where some rows of vectors go: from `column` on, in `out` [rows, columns] from `row` on.
struct Destination {
  float* out;
  int64_t row, column, columns;
};

BITFOLD_INLINE void Apply(const Affine& map, F32* y, int rows, int vectors, const Destination& to) {
  for (int64_t v = 0, column = to.column; v < vectors && column < to.columns;
       ++v, column += kLanes) {
    const int64_t count = to.columns - column;
    const F32 scale = map.scale ? LoadFirst(map.scale + column, count) : Splat(1.0f);
    const F32 bias = map.bias ? LoadFirst(map.bias + column, count) : F32{};
    for (int r = 0; r < rows; ++r) y[r * vectors + v] = y[r * vectors + v] * scale + bias;
  }
}

// Stores `y` [rows, vectors] after the epilogue, but for the lanes past the last column. It may
// overwrite `y`.
__attribute__((noinline)) void StoreFinished(const Epilogue& epilogue, F32* y, int rows,
                                             int vectors, const Destination& to) {
  for (int i = 0; i < epilogue.earlier_count; ++i) Apply(epilogue.earlier[i], y, rows, vectors, to);
  WithActivation(epilogue.activation, [&](auto activate) {
    const float *scales = epilogue.scale, *biases = epilogue.bias, *residual = epilogue.residual;
    const float* factor = epilogue.factor;
    float* out = to.out;
    const int64_t stride = to.columns, origin = to.row * stride;
    for (int64_t v = 0, column = to.column; v < vectors && column < stride; ++v, column += kLanes) {
      const int64_t count = stride - column;
      const F32 scale = scales ? LoadFirst(scales + column, count) : Splat(1.0f);
      const F32 bias = biases ? LoadFirst(biases + column, count) : F32{};
      for (int64_t r = 0, at = origin + column; r < rows; ++r, at += stride) {
        const F32 value = y[r * vectors + v] * scale + bias;
        const F32 sum = residual ? value + LoadFirst(residual + at, count) : value;
        const F32 activated = activate(sum);
        StoreFirst(out + at, count, factor ? activated * LoadFirst(factor + at, count) : activated);
      }
    }
  });
}

}  // namespace
}  // namespace bitfold

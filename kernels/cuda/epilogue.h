// Finishes a result on its way to memory, as bitfold/ops/epilogue.py defines it.
#pragma once

#include "products.h"
#include "vectors.h"

namespace bitfold::cuda {

BITFOLD_DEVICE float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Each passes NaN on.
BITFOLD_DEVICE float Activate(const Activation& activation, float x) {
  const float a = activation.a, b = activation.b;
  const auto clamp = [](float y, float low, float high) {
    y = y < low ? low : y;
    return y > high ? high : y;
  };
  switch (activation.kind) {
    case Activation::kClamp:
      return clamp(x, a, b);
    case Activation::kLeakyRelu:
      return x < 0 ? a * x : x;
    case Activation::kSigmoid:
      return Sigmoid(x);
    case Activation::kSwish:
      return x * Sigmoid(a * x);
    case Activation::kHardSwish:
      return x * clamp(x * (1.0f / 6) + 0.5f, 0, 1);
    case Activation::kGelu:
      return x * (0.5f * erfcf(-0.707106781f * x));
    case Activation::kTanhGelu:
      return x * Sigmoid(2 * 0.797884561f * x * (1 + 0.044715f * x * x));
    default:
      return x;
  }
}

BITFOLD_DEVICE float Finish(const Product& p, int row, int column, float y) {
  const auto read = [](Floats array, int64_t at, float otherwise) {
    return array.data ? LoadFloat(array.data, array.type, at) : otherwise;
  };
  const Epilogue& e = p.epilogue;
  const float scale = read(e.scale, column, 1), bias = read(e.bias, column, 0);
  const float residual = read(e.residual, int64_t(row) * p.span.count + column, 0);
  BITFOLD_NO_UNROLL
  for (int i = 0; i < e.earlier_count; ++i) {
    y = y * read(e.earlier[i].scale, column, 1) + read(e.earlier[i].bias, column, 0);
  }
  return Activate(e.activation, y * scale + bias + residual);
}

// Writes one result of a sibling, or of both in a gate. `sum(sibling)` gives a product's own sum.
// A row that is in no run has the result 0.
template <typename Sum>
BITFOLD_DEVICE void StoreResult(const Matmul& m, int sibling, int row, int column, bool is_in_run,
                                Sum sum) {
  float y = is_in_run;
  BITFOLD_NO_UNROLL
  for (int i = sibling; is_in_run && i <= sibling + m.is_gated; ++i) {
    y *= Finish(m.products[i], row, column, sum(i));
  }
  const Product& p = m.products[sibling];
  StoreFloat(p.y, p.type, int64_t(row) * p.span.count + column, y);
}

}  // namespace bitfold::cuda

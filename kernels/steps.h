// The steps around a matmul, on any device. Plain data only: see cpu/kernels.h.
//
// An `Array` is how a device's kernels point to floats. It may be null.
#pragma once

namespace bitfold {

enum class Rounding { kNone, kByBlock, kByRow, kWhole };  // The last are int8 codes already.

// As bitfold/ops/norms.py defines it.
template <typename Array>
struct NormOf {
  Array scale, bias;   // [depth]. Null stands for zeros.
  float scale_offset;  // Is added to each entry of `scale`.
  float epsilon;
  bool centers, by_moments, overflow_is_nan;
};

// As bitfold/ops/epilogue.py defines it.
struct Activation {
  enum Kind { kNone, kClamp, kLeakyRelu, kSigmoid, kSwish, kHardSwish, kGelu, kTanhGelu, kKinds };
  Kind kind;
  float a, b;
};

template <typename Array>
struct AffineOf {
  Array scale, bias;  // [columns]
};
constexpr int kMaxEarlier = 3;

// Turns a result y into activation(y * scale + bias + residual) * factor, after the `earlier` maps.
template <typename Array>
struct EpilogueOf {
  Array scale, bias;  // [columns]
  Array residual;     // [rows, columns]
  Activation activation;
  Array factor = {};  // [rows, columns]. It may be where the results go.
  int earlier_count = 0;
  AffineOf<Array> earlier[kMaxEarlier] = {};
};

}  // namespace bitfold

// Small arithmetic, and loads of several words at once.
#pragma once

#include "device.h"

namespace bitfold::cuda {

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

template <typename T, int kCount>
BITFOLD_DEVICE Vector<T, kCount> Load(const void* from) {
  return *static_cast<const Vector<T, kCount>*>(from);
}

BITFOLD_DEVICE float ToFloat(Float type, uint32_t bits) {
  if (type == Float::kFloat16) return FromFloat16(bits);
  return FromBits(type == Float::kBfloat16 ? bits << 16 : bits);
}

template <typename T>
BITFOLD_DEVICE T Least(T a, T b) {
  return b < a ? b : a;
}

BITFOLD_DEVICE int64_t Clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : Least(value, high);
}

// Needs every lane of the warp, and gives each the same sum.
BITFOLD_DEVICE float WarpSum(float value) {
  BITFOLD_UNROLL
  for (int mask = kWarp / 2; mask > 0; mask /= 2) value += FromPartner(value, mask);
  return value;
}

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace bitfold::cuda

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

template <typename T, int kCount>
BITFOLD_DEVICE void Store(void* to, const Vector<T, kCount>& vector) {
  *static_cast<Vector<T, kCount>*>(to) = vector;
}

BITFOLD_DEVICE int Lane() { return ThreadIndex() & (kWarp - 1); }
// From one lane, so that the compiler knows that a warp's branches do not diverge.
BITFOLD_DEVICE int Warp() { return FromLane(ThreadIndex() / kWarp, 0); }

BITFOLD_DEVICE float ToFloat(Float type, uint32_t bits) {
  if (type == Float::kFloat16) return FromFloat16(bits);
  return FromBits(type == Float::kBfloat16 ? bits << 16 : bits);
}

BITFOLD_DEVICE float FromE4M3(uint32_t byte) {
  // Its fields, put in float16's, are too small by the difference of their biases.
  const uint32_t moved = (byte & 0x80) << 8 | (byte & 0x7F) << 7;
  return (byte & 0x7F) == 0x7F ? FromBits(0x7FC00000) : 256 * FromFloat16(moved);
}

BITFOLD_DEVICE float LoadFloat(const void* array, Float type, int64_t at) {
  if (type == Float::kFloat32) return static_cast<const float*>(array)[at];
  return ToFloat(type, static_cast<const uint16_t*>(array)[at]);
}

BITFOLD_DEVICE void StoreFloat(void* array, Float type, int64_t at, float value) {
  if (type == Float::kFloat32) {
    static_cast<float*>(array)[at] = value;
  } else {
    static_cast<uint16_t*>(array)[at] = ToHalf(type, value);
  }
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

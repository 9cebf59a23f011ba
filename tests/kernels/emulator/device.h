// kernels/cuda/gpu/device.h for a CPU, after NVIDIA's "Parallel Thread Execution ISA".
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "ops.h"

#define BITFOLD_DEVICE inline
#define BITFOLD_KERNEL(threads, blocks) void
#define BITFOLD_ARGUMENT const
#define BITFOLD_UNROLL
#define BITFOLD_NO_UNROLL

namespace bitfold::cuda {

// In threads.cc.
void Expect(bool holds, const char* otherwise);
int ThreadIndex();
int BlockIndex();
void Barrier();
void SyncWarp();
uint8_t* Shared();
void StartCopy(uint8_t* to, const void* from);
void EndCopyGroup();
void FinishCopies(int pending);
Limits DeviceLimits();
void RunGrid(const Grid& grid, const std::function<void()>& kernel);

// Waits for the whole warp, and returns what each of its lanes has offered.
struct Offer {
  uint32_t words[6];
};
const Offer* Exchange(const Offer& offer);

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = bytes >> 8 * (selector & 7) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

inline uint32_t RotateLeft(uint32_t word, int bits) {
  return (uint64_t(word) << 32 | word) << (bits & 31) >> 32;
}

inline uint32_t HighProduct(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline int RoundToInt(float value) { return std::lrint(value); }
inline uint32_t BitsOf(float value) { return BitCast<uint32_t>(value); }

inline uint32_t MaskThenXor(uint32_t a, uint32_t mask, uint32_t b) { return (a & mask) ^ b; }

inline const uint8_t* Opaque(const uint8_t* pointer) { return pointer; }

inline void LoadOnceIf(bool condition, uint32_t (&words)[4], const void* from) {
  if (!condition) return;
  Expect(uintptr_t(from) % 16 == 0, "a load is not aligned");
  std::memcpy(words, from, 16);
}

inline uint32_t Ballot(bool vote) {
  const Offer* votes = Exchange({{vote}});
  uint32_t result = 0;
  for (int lane = 0; lane < kWarp; ++lane) result |= votes[lane].words[0] << lane;
  return result;
}

inline int FromLane(int value, int lane) { return Exchange({{uint32_t(value)}})[lane].words[0]; }

inline uint32_t FromLaneOfFour(uint32_t value, int lane) {
  return FromLane(value, ThreadIndex() % kWarp / 4 * 4 + lane);
}

inline float FromPartner(float value, int mask) {
  return BitCast<float>(FromLane(BitCast<int>(value), (ThreadIndex() % kWarp) ^ mask));
}

inline void Increment(int* counter) { ++*counter; }

inline int LowestBit(uint64_t bits) { return __builtin_ffsll(bits) - 1; }
inline float FromBits(uint32_t bits) { return BitCast<float>(bits); }
inline float FromFloat16(uint16_t bits) { return BitCast<_Float16>(bits); }

inline uint16_t ToHalf(Float type, float value) {
  if (type == Float::kFloat16) return BitCast<uint16_t>(_Float16(value));
  const uint32_t bits = BitCast<uint32_t>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <Float kType>
float Element(uint32_t pair, int which) {
  const uint16_t bits = pair >> 16 * which;
  return kType == Float::kFloat16 ? FromFloat16(bits) : FromBits(uint32_t(bits) << 16);
}

template <Float kType>
uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  const auto one = [&](int i) -> uint32_t {
    return ToHalf(kType, Element<kType>(a, i) - Element<kType>(b, i));
  };
  return one(0) | one(1) << 16;
}

// mma.m16n8k16, by the ISA's own formulas for which lane and register hold an element.
template <Float kType>
void MultiplyTiles(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Offer* lanes = Exchange({{a[0], a[1], a[2], a[3], b0, b1}});
  const int lane = ThreadIndex() % kWarp;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
    double sum = c[i];
    for (int k = 0; k < 16; ++k) {
      const uint32_t left = lanes[4 * (row % 8) + k % 8 / 2].words[row / 8 + 2 * (k / 8)];
      const uint32_t right = lanes[4 * column + k % 8 / 2].words[4 + k / 8];
      sum += double(Element<kType>(left, k % 2)) * Element<kType>(right, k % 2);
    }
    c[i] = sum;
  }
}

template <Float kType>
uint32_t ToPair(float first, float second) {
  return ToHalf(kType, first) | uint32_t(ToHalf(kType, second)) << 16;
}

inline float Exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline int CountBits(uint32_t bits) { return __builtin_popcount(bits); }
inline int Arrive(int* counter) { return (*counter)++; }

// mma.m16n8k32 of int8, likewise.
inline void MultiplyBytes(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Offer* lanes = Exchange({{a[0], a[1], a[2], a[3], b0, b1}});
  const int lane = ThreadIndex() % kWarp;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
    for (int k = 0; k < 32; ++k) {
      const uint32_t left = lanes[4 * (row % 8) + k % 16 / 4].words[row / 8 + 2 * (k / 16)];
      const uint32_t right = lanes[4 * column + k % 16 / 4].words[4 + k / 16];
      c[i] += int8_t(left >> 8 * (k % 4)) * int8_t(right >> 8 * (k % 4));
    }
  }
}

template <int kPending>
void WaitForCopies() {
  FinishCopies(kPending);
}

template <typename... Args>
void Launch(void (*kernel)(Args...), const Grid& grid, Stream, Args... args) {
  RunGrid(grid, [&] { kernel(args...); });
}

}  // namespace bitfold::cuda

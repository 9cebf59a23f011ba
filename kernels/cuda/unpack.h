// Turns one block of 32 columns into operands of the tensor cores, without leaving the registers.
//
// A product does not care in which order it sums, so the weights stay in the layout of the CPU's
// kernels. Lane 4g + t takes the columns 4g to 4g + 3, and of each the codes 4t to 4t + 3 and
// 16 + 4t to 16 + 4t + 3. At 4 bits, those are one 16-byte load.
#pragma once

#include "vectors.h"

namespace bitfold::cuda {

enum class Codes { kNibbles, kBytes, kPlanes, kTable };  // Planes are the other widths.

// A slot of shared memory holds one block of a warp's columns: 16 bytes for each lane with the
// words 0 to 3, as many again if there are more, and then the scales and the zero points.
constexpr int kQuadBytes = 16 * kWarp, kScaleBytes = 64, kZeroBytes = 32;

BITFOLD_DEVICE int WordOffset(int g, int word) {
  return word / 4 * kQuadBytes + 16 * (4 * g + word % 4);
}

// The low and the high bytes of 16 levels in half precision.
struct Table {
  uint32_t low[4], high[4];
};

// Levels, less their zero points: [half of the block][pair of columns][operand of MultiplyTiles].
using Fragments = uint32_t[2][2][4];

// Gives two bytes of `bytes`, which `selector` picks, as a pair with some offset that is the same
// for all. Within 128 in bfloat16, and 1024 in float16, the last bit of a float counts ones.
template <Half kType, bool kFullBytes>
BITFOLD_DEVICE uint32_t ToPair(uint32_t bytes, uint32_t selector) {
  if constexpr (kType == Half::kFloat16) return Permute(bytes, 0x64646464, selector);
  if constexpr (!kFullBytes) return Permute(bytes, 0x43434343, selector);
  const uint32_t low = Permute(bytes & 0x7F7F7F7F, 0x43434343, selector);  // 128 + low bits.
  const uint32_t top = Permute(bytes & 0x80808080, 0x43434343, selector);  // 128 or 256.
  return SubtractPairs<kType>(low, SubtractPairs<kType>(0x43804380, top));
}

// Returns one byte of the level of each of the four low nibbles of `codes`.
BITFOLD_DEVICE uint32_t LookUp(const uint32_t (&bytes)[4], uint32_t codes) {
  const uint32_t within = codes & 0x7777, which = 0x3210 | (codes & 0x8888) >> 1;
  return Permute(Permute(bytes[0], bytes[1], within), Permute(bytes[2], bytes[3], within), which);
}

// Adds a plane's bits of this lane's codes to `quads`. See bitfold/formats/layout.py.
template <int kWidth>
BITFOLD_DEVICE void AddPlane(const uint8_t* slot, int lane, int low, uint32_t (&quads)[2][4]) {
  constexpr uint32_t kMask = ((1 << kWidth) - 1) * 0x01010101u;
  const int t = lane % 4, shift = t / kWidth * kWidth;
  const auto words = Load<uint32_t, 4>(slot + WordOffset(lane / 4, low + t % kWidth));
  BITFOLD_UNROLL
  for (int column = 0; column < 4; ++column) {
    quads[0][column] |= (words.at[column] >> shift & kMask) << low;
    quads[1][column] |= (words.at[column] >> (shift + 4) & kMask) << low;
  }
}

template <Half kType, Codes kCodes>
BITFOLD_DEVICE void UnpackIntegers(const uint8_t* slot, int lane, int bits, uint32_t zeros,
                                   Fragments& a) {
  uint32_t quads[2][4] = {};  // For each half and column, four codes in a byte each.
  if constexpr (kCodes == Codes::kNibbles) {
    AddPlane<4>(slot, lane, 0, quads);
  } else if constexpr (kCodes == Codes::kPlanes) {
    if (bits & 4) AddPlane<4>(slot, lane, 0, quads);
    if (bits & 2) AddPlane<2>(slot, lane, bits & 4, quads);
    if (bits & 1) AddPlane<1>(slot, lane, bits & 6, quads);
  } else {
    BITFOLD_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto words = Load<uint32_t, 4>(slot + half * kQuadBytes + 16 * lane);
      BITFOLD_UNROLL
      for (int column = 0; column < 4; ++column) quads[half][column] = words.at[column];
    }
  }
  constexpr bool kFull = kCodes == Codes::kBytes;
  BITFOLD_UNROLL
  for (int column = 0; column < 4; ++column) {
    const uint32_t zero = ToPair<kType, kFull>(zeros, 0x4040 + 0x0101 * column);
    BITFOLD_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t* operands = &a[half][column / 2][column % 2];
      operands[0] = SubtractPairs<kType>(ToPair<kType, kFull>(quads[half][column], 0x4140), zero);
      operands[2] = SubtractPairs<kType>(ToPair<kType, kFull>(quads[half][column], 0x4342), zero);
    }
  }
}

BITFOLD_DEVICE void UnpackLevels(const uint8_t* slot, int lane, const Table& table, Fragments& a) {
  const auto words = Load<uint32_t, 4>(slot + 16 * lane);
  BITFOLD_UNROLL
  for (int column = 0; column < 4; ++column) {
    BITFOLD_UNROLL
    for (int pair = 0; pair < 2; ++pair) {  // The nibbles alternate between the two halves.
      const uint32_t codes = words.at[column] >> 16 * pair;
      const uint32_t low = LookUp(table.low, codes), high = LookUp(table.high, codes);
      a[0][column / 2][column % 2 + 2 * pair] = Permute(low, high, 0x6240);
      a[1][column / 2][column % 2 + 2 * pair] = Permute(low, high, 0x7351);
    }
  }
}

// Reads the scales of the columns 4g to 4g + 3. Only E4M3 scales differ between the halves.
BITFOLD_DEVICE void UnpackScales(const uint8_t* stored, int g, Scales type, int half,
                                 float (&scales)[4]) {
  if (type == Scales::kFloat16) {
    const auto halves = Load<uint16_t, 4>(stored + 8 * g);
    BITFOLD_UNROLL
    for (int column = 0; column < 4; ++column) scales[column] = FromFloat16(halves.at[column]);
    return;
  }
  const auto bytes = Load<uint8_t, 4>(stored + 32 * half + 4 * g);
  BITFOLD_UNROLL
  for (int column = 0; column < 4; ++column) {
    // E4M3's fields, put in float16's, are too small by the difference of their biases.
    const uint32_t byte = bytes.at[column], moved = (byte & 0x80) << 8 | (byte & 0x7F) << 7;
    const float e4m3 = (byte & 0x7F) == 0x7F ? FromBits(0x7FC00000) : 256 * FromFloat16(moved);
    scales[column] = type == Scales::kE8M0 ? FromBits(byte << 23) : e4m3;
  }
}

}  // namespace bitfold::cuda

// Turns one block of 32 columns into operands of the tensor cores, in a warp's registers.
//
// A product does not care in which order it sums, so the weights stay in the layout of the CPU's
// kernels. Lane 4g + t takes the columns 4g to 4g + 3, and of each the codes 4t to 4t + 3 and
// 16 + 4t to 16 + 4t + 3. At 4 bits, those are one 16-byte load.
#pragma once

#include "vectors.h"

namespace bitfold::cuda {

// Integers of 4 bits with whole zero points, of 8 bits, and all others; and levels from a table.
enum class Codes { kNibbles, kBytes, kPlanes, kLookup };

inline Codes CodesOf(const Weight& w) {
  if (w.level_type != Levels::kIntegers) return Codes::kLookup;
  return w.bits == 8                     ? Codes::kBytes
         : w.bits == 4 && !w.float_zeros ? Codes::kNibbles
                                         : Codes::kPlanes;
}

// Returns the width of a code, so that the compiler knows what it can.
template <Codes kCodes>
BITFOLD_DEVICE int BitsOf(const Weight& w) {
  if (kCodes == Codes::kPlanes) return w.bits & 7;
  return kCodes == Codes::kNibbles ? 4 : kCodes == Codes::kBytes ? 8 : w.bits;
}

// A slot of shared memory holds one block of a warp's columns: 16 bytes for each lane with the
// words 0 to 3, as many again unless they are nibbles, and then the scales and the zero points.
constexpr int kQuadBytes = 16 * kWarp, kScaleBytes = 128, kZeroBytes = 64;
constexpr int kTableLevels = 256;  // In half precision, also in shared memory.

// For each half of the block and each of the lane's columns, four codes in a byte each.
using Quads = uint32_t[2][4];
// Levels, less their zero points: [half of the block][pair of columns][operand of MultiplyTiles].
using Fragments = uint32_t[2][2][4];

BITFOLD_DEVICE float FromE4M3(uint32_t byte) {
  // Its fields, put in float16's, are too small by the difference of their biases.
  const uint32_t moved = (byte & 0x80) << 8 | (byte & 0x7F) << 7;
  return (byte & 0x7F) == 0x7F ? FromBits(0x7FC00000) : 256 * FromFloat16(moved);
}

// Returns an entry of the table for `Codes::kLookup`.
BITFOLD_DEVICE float LevelAt(const Weight& w, int index, bool whole_levels) {
  if (w.level_type == Levels::kE4M3) return FromE4M3(index);
  if (w.level_type == Levels::kTrellis) {
    return w.trellis_levels[index % 2 * w.odd_levels + index / 2 % w.odd_levels];
  }
  return whole_levels ? w.level_bytes[index % 16] : w.levels[index % 16];
}

// Adds a plane's bits of a lane's codes to `quads`. See bitfold/formats/layout.py.
template <int kWidth>
BITFOLD_DEVICE void AddPlane(const uint8_t* slot, int lane, int low, Quads& quads) {
  constexpr uint32_t kMask = ((1 << kWidth) - 1) * 0x01010101u;
  BITFOLD_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int t = lane % 4, word = low + (kWidth == 8 ? 4 * half + t : t % kWidth);
    const int shift = kWidth == 8 ? 0 : 4 * half + t / kWidth * kWidth;
    const int offset = word / 4 * kQuadBytes + 16 * (lane / 4 * 4 + word % 4);
    const auto words = Load<uint32_t, 4>(slot + offset);
    BITFOLD_UNROLL
    for (int column = 0; column < 4; ++column) {
      quads[half][column] |= (words.at[column] >> shift & kMask) << low;
    }
  }
}

BITFOLD_DEVICE void ReadCodes(const uint8_t* slot, int lane, int bits, Quads& quads) {
  if (bits & 8) AddPlane<8>(slot, lane, 0, quads);
  if (bits & 4) AddPlane<4>(slot, lane, 0, quads);
  if (bits & 2) AddPlane<2>(slot, lane, bits & 4, quads);
  if (bits & 1) AddPlane<1>(slot, lane, bits & 6, quads);
}

// Gives two bytes of `bytes`, which `selector` picks, as a pair with some offset that is the same
// for all. Within 128 in bfloat16, and 1024 in float16, the last bit of a float counts ones.
template <Float kType, bool kFullBytes>
BITFOLD_DEVICE uint32_t ToPair(uint32_t bytes, uint32_t selector) {
  if constexpr (kType == Float::kFloat16) return Permute(bytes, 0x64646464, selector);
  if constexpr (!kFullBytes) return Permute(bytes, 0x43434343, selector);
  const uint32_t low = Permute(bytes & 0x7F7F7F7F, 0x43434343, selector);  // 128 + low bits.
  const uint32_t top = Permute(bytes & 0x80808080, 0x43434343, selector);  // 128 or 256.
  return SubtractPairs<kType>(low, SubtractPairs<kType>(0x43804380, top));
}

// Levels are exact, unless their zero points are floats.
template <Float kType, Codes kCodes>
BITFOLD_DEVICE void UnpackIntegers(const Weight& w, const uint8_t* slot, const uint8_t* zeros,
                                   Fragments& a) {
  constexpr bool kFull = kCodes == Codes::kBytes;
  const int lane = ThreadIndex() % kWarp, g = lane / 4;
  const int bits = BitsOf<kCodes>(w), middle = 1 << (bits - 1);
  const bool float_zeros = kCodes != Codes::kNibbles && w.float_zeros;
  Quads quads = {};
  ReadCodes(slot, lane, bits, quads);
  const uint32_t origins =
      w.zeros && !float_zeros ? Load<uint32_t, 1>(zeros + 4 * g).at[0] : 0x01010101u * middle;
  BITFOLD_UNROLL
  for (int column = 0; column < 4; ++column) {
    const uint32_t origin = ToPair<kType, kFull>(origins, 0x4040 + 0x0101 * column);
    BITFOLD_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t* operands = &a[half][column / 2][column % 2];
      operands[0] = SubtractPairs<kType>(ToPair<kType, kFull>(quads[half][column], 0x4140), origin);
      operands[2] = SubtractPairs<kType>(ToPair<kType, kFull>(quads[half][column], 0x4342), origin);
    }
  }
  if (!float_zeros) return;
  const auto points = Load<uint16_t, 4>(zeros + 8 * g);
  BITFOLD_UNROLL
  for (int column = 0; column < 4; ++column) {
    const uint32_t shift = 0x10001u * ToHalf(kType, FromFloat16(points.at[column]) - middle);
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t& operand = a[i / 2][column / 2][column % 2 + i % 2 * 2];
      operand = SubtractPairs<kType>(operand, shift);
    }
  }
}

// Turns a trellis's codes into entries of the table that `LevelAt` fills. See
// bitfold/formats/trellis.py.
BITFOLD_DEVICE void FollowTrellis(const uint8_t* slot, int lane, int bits, Quads& quads) {
  Quads earlier = {};  // The four columns before the lane's own, around their tile.
  const int neighbour = (lane & 16) | ((lane - 4) & 15);
  if (bits == 2) AddPlane<2>(slot, neighbour, 0, earlier);
  if (bits == 4) AddPlane<4>(slot, neighbour, 0, earlier);
  if (bits & 1) AddPlane<1>(slot, neighbour, bits - 1, earlier);
  const uint32_t path_bits = 0x01010101 << (bits - 1);
  BITFOLD_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t before_that = earlier[half][2] & path_bits, previous = earlier[half][3] & path_bits;
    BITFOLD_UNROLL
    for (uint32_t& codes : quads[half]) {
      const uint32_t own = codes & path_bits;
      codes = 2 * (codes ^ before_that) + (previous >> (bits - 1));
      before_that = previous, previous = own;
    }
  }
}

// Up to 64 levels lie in different banks, so those lookups never conflict.
BITFOLD_DEVICE void LookUpLevels(const Weight& w, const uint8_t* slot, const uint16_t* table,
                                 Fragments& a) {
  const int lane = ThreadIndex() % kWarp;
  Quads quads = {};
  ReadCodes(slot, lane, w.bits, quads);
  if (w.level_type == Levels::kTrellis) FollowTrellis(slot, lane, w.bits, quads);
  BITFOLD_UNROLL
  for (int i = 0; i < 16; ++i) {
    const int half = i / 8, column = i / 2 % 4, pair = i % 2;
    const uint32_t places = quads[half][column] >> 16 * pair;
    a[half][column / 2][column % 2 + 2 * pair] =
        Permute(table[places & 0xFF], table[places >> 8 & 0xFF], 0x5410);
  }
}

// Reads the scales of the lane's columns, for the first or second of a block's groups.
BITFOLD_DEVICE void UnpackScales(const uint8_t* stored, Scales type, int group,
                                 float (&scales)[4]) {
  const int first = 2 * kTile * group + ThreadIndex() % kWarp / 4 * 4;
  if (type == Scales::kFloat16) {
    const auto halves = Load<uint16_t, 4>(stored + 2 * first);
    BITFOLD_UNROLL
    for (int column = 0; column < 4; ++column) scales[column] = FromFloat16(halves.at[column]);
    return;
  }
  const auto bytes = Load<uint8_t, 4>(stored + first);
  BITFOLD_UNROLL
  for (int column = 0; column < 4; ++column) {
    const uint32_t byte = bytes.at[column];
    scales[column] = type == Scales::kE8M0 ? FromBits(byte << 23) : FromE4M3(byte);
  }
}

}  // namespace bitfold::cuda

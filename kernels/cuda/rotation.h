// Brings 64 channels of activations into the basis of a scaled or rotated weight, in one warp.
#pragma once

#include "vectors.h"

namespace bitfold::cuda {

// A lane's two channels, `lane` and `32 + lane`. They stay as stored, so that no load is waited
// for.
struct Piece {
  uint32_t bits[2];
};

// Reads from channel `start` on in row `row` of `[rows, depth]`, with zeros past the depth.
BITFOLD_DEVICE Piece ReadPiece(const void* array, Float type, int64_t row, int start, int depth) {
  Piece own = {};
  const int channel = start + ThreadIndex() % kWarp;
  const int64_t at = row * depth + channel;
  BITFOLD_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (channel + i * kWarp >= depth) continue;
    own.bits[i] = type == Float::kFloat32 ? static_cast<const uint32_t*>(array)[at + i * kWarp]
                                          : static_cast<const uint16_t*>(array)[at + i * kWarp];
  }
  return own;
}

// Null gains are ones.
BITFOLD_DEVICE Piece ReadGains(const uint16_t* gains, int64_t row, int start, int depth) {
  return gains ? ReadPiece(gains, Float::kFloat16, row, start, depth) : Piece{0x3C00, 0x3C00};
}

// Returns the channels in bfloat16. If they are `rotated`, it needs every lane of the warp.
BITFOLD_DEVICE Piece InStoredBasis(Piece x, Float type, Piece gains, bool rotated) {
  float values[2];
  BITFOLD_UNROLL
  for (int i = 0; i < 2; ++i) values[i] = ToFloat(type, x.bits[i]) * FromFloat16(gains.bits[i]);
  if (rotated) {
    // Sylvester's Hadamard matrix is a butterfly on each bit of the channel's number.
    const int lane = ThreadIndex() % kWarp;
    const float sum = values[0] + values[1], difference = values[0] - values[1];
    values[0] = sum / 8, values[1] = difference / 8;
    BITFOLD_UNROLL
    for (int bit = 1; bit < kWarp; bit *= 2) {
      BITFOLD_UNROLL
      for (float& value : values) value = FromPartner(value, bit) + (lane & bit ? -value : value);
    }
  }
  return {ToHalf(Float::kBfloat16, values[0]), ToHalf(Float::kBfloat16, values[1])};
}

}  // namespace bitfold::cuda

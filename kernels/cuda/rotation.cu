// Brings activations into the basis of a scaled or rotated weight. A warp takes 64 channels.
#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 4;

BITFOLD_DEVICE float Read(const Rotation& r, int64_t row, int64_t channel) {
  if (channel >= r.depth) return 0;
  const int64_t at = row * r.depth + channel;
  const float gain = FromFloat16(r.gains[row / r.rows_per_gain * r.depth + channel]);
  if (r.is_float32) return gain * static_cast<const float*>(r.x)[at];
  const uint32_t bits = static_cast<const uint16_t*>(r.x)[at];
  return gain * (r.type == Half::kFloat16 ? FromFloat16(bits) : FromBits(bits << 16));
}

BITFOLD_KERNEL(kWarps* kWarp, 1) Rotate(Rotation r, int64_t pieces) {
  const int lane = ThreadIndex() % kWarp;
  const int64_t warp = int64_t(BlockIndex()) * kWarps + ThreadIndex() / kWarp;
  const int64_t row = warp / pieces, start = warp % pieces * kRotatedBlock;
  if (row >= r.rows) return;
  float values[2] = {Read(r, row, start + lane), Read(r, row, start + kWarp + lane)};
  if (r.rotated && start + kRotatedBlock <= r.depth) {
    // Sylvester's Hadamard matrix is a butterfly on each bit of the channel's number.
    const float sum = values[0] + values[1], difference = values[0] - values[1];
    values[0] = sum / 8, values[1] = difference / 8;
    BITFOLD_UNROLL
    for (int bit = 1; bit < kWarp; bit *= 2) {
      BITFOLD_UNROLL
      for (float& value : values) value = FromPartner(value, bit) + (lane & bit ? -value : value);
    }
  }
  BITFOLD_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int64_t channel = start + i * kWarp + lane;
    if (channel < r.padded) r.y[row * r.padded + channel] = ToHalf(Half::kBfloat16, values[i]);
  }
}

}  // namespace

void Run(const Rotation& r, Stream stream) {
  const int64_t pieces = CeilDiv(r.padded, kRotatedBlock);
  if (r.rows == 0 || pieces == 0) return;
  Launch(Rotate, {CeilDiv(r.rows * pieces, kWarps), kWarps * kWarp, 0}, stream, r, pieces);
}

}  // namespace bitfold::cuda

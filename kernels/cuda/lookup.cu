// Decodes single columns of a weight, a number at a time. A warp takes 64 channels of one.
#include "lookup.h"
#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 4;

// bitfold/formats/layout.py says where each plane of a code lies.
BITFOLD_DEVICE uint32_t CodeAt(const Weight& w, int64_t tile, int column, int64_t channel) {
  const uint32_t* words = w.codes + (tile * w.blocks + channel / kBlock) * w.bits * kTile + column;
  const int quad = channel % kBlock / 4, byte = channel % 4;
  uint32_t code = 0;
  int low = 0;
  BITFOLD_UNROLL
  for (int width = 8; width > 0; width /= 2) {
    if (!(w.bits & width)) continue;
    const uint32_t word = words[(low + quad % width) * kTile];
    code |= (word >> (8 * byte + quad / width * width) & ((1 << width) - 1)) << low;
    low += width;
  }
  return code;
}

// In these two, `at` is the place of the group's scale.
BITFOLD_DEVICE float LevelAt(const Weight& w, int64_t tile, int column, int64_t channel,
                             int64_t at) {
  const uint32_t code = CodeAt(w, tile, column, channel), half = 1 << (w.bits - 1);
  if (w.level_type == Levels::kTable) return w.levels[code];
  if (w.level_type == Levels::kE4M3) return FromE4M3(code);
  if (w.level_type == Levels::kTrellis) {
    const auto path_bit = [&](int back) {
      return CodeAt(w, tile, (column + kTile - back) % kTile, channel) & half;
    };
    return w.trellis_levels[(path_bit(1) ? w.odd_levels : 0) + (code ^ path_bit(2))];
  }
  if (!w.zeros) return float(code) - half;
  return float(code) - (w.float_zeros ? LoadFloat(w.zeros, Float::kFloat16, at) : w.zeros[at]);
}

BITFOLD_DEVICE float ScaleAt(const Weight& w, int64_t matrix, int64_t at) {
  if (w.scale_type == Scales::kFloat16) return LoadFloat(w.scales, Float::kFloat16, at);
  const uint32_t byte = static_cast<const uint8_t*>(w.scales)[at];
  return w.scale_type == Scales::kE8M0 ? FromBits(byte << 23)
                                       : FromE4M3(byte) * w.matrix_scales[matrix];
}

BITFOLD_KERNEL(kWarps* kWarp, 1) Decode(BITFOLD_ARGUMENT Lookup l, int64_t pieces) {
  const Weight& w = l.weight;
  const int64_t warp = int64_t(BlockIndex()) * kWarps + Warp();
  const int64_t row = warp / pieces, start = warp % pieces * kRotatedBlock;
  if (row >= l.count) return;
  const int id = l.ids[row], column = id % kTile, lane = Lane();
  const bool exists = 0 <= id && id < w.tiles * kTile;
  const int64_t tile = id / kTile, matrix = exists ? tile / w.matrix_tiles : 0;
  float values[2] = {};
  BITFOLD_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int64_t channel = start + i * kWarp + lane;
    if (!exists || channel >= l.depth) continue;
    const int64_t group =
        w.half_groups ? channel / (kBlock / 2) : channel / kBlock / w.group_blocks;
    const int64_t at = (tile * w.groups + group) * kTile + column;
    values[i] = LevelAt(w, tile, column, channel, at) * ScaleAt(w, matrix, at);
  }
  if (w.rotated && start + kRotatedBlock <= l.depth) {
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
    if (channel >= l.depth) continue;
    const float gain = exists && w.gains ? FromFloat16(w.gains[matrix * l.depth + channel]) : 1;
    l.rows[row * l.depth + channel] = values[i] * gain;
  }
}

}  // namespace

void Run(const Lookup& l, Stream stream) {
  const int64_t pieces = CeilDiv(l.depth, kRotatedBlock);
  if (l.count == 0) return;
  Launch(Decode, {CeilDiv(l.count * pieces, kWarps), kWarps * kWarp, 0}, stream, l, pieces);
}

}  // namespace bitfold::cuda

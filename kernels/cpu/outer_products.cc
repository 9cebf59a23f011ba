// Sums outer products for calibration, as a matmul of the rounded rows with themselves.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "ops.h"

namespace bitfold {
namespace {

constexpr int64_t kRowsAtOnce = 1024;    // So that a chunk of their channels stays in L2.
constexpr int64_t kChunkChannels = 192;  // A multiple of a tile, and of every kernel's rows.

// Rounds a float from 0 to 1 to float16. What would be subnormal becomes 0.
uint16_t ToHalf(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return x >= 0x1p-14f ? ((bits + 0x1000) >> 13) - (112 << 10) : 0;
}

// Rounded channels as the columns of an int8 weight. A column's scales are shares of its largest.
struct PackedChannels {
  std::vector<uint32_t> codes;
  std::vector<uint16_t> scales;
  std::vector<float> largest;
  Weight weight{};

  PackedChannels(const RoundedBlock* rounded, int64_t channels, int64_t blocks)
      : largest(channels) {
    Weight& w = weight;
    w.tiles = w.matrix_tiles = CeilDiv(channels, kTile), w.blocks = w.groups = blocks;
    w.group_blocks = 1, w.bits = 8, w.scale_bytes = 2, w.unit = 1;
    codes.resize(w.tiles * blocks * w.bits * kTile), scales.resize(w.tiles * blocks * kTile);
    w.codes = codes.data(), w.scales = scales.data();
    for (int64_t channel = 0; channel < channels; ++channel, rounded += blocks) {
      float& top = largest[channel];
      for (int64_t i = 0; i < blocks && !std::isnan(top); ++i)
        top = std::max(rounded[i].scale, top);
      for (int64_t i = 0; i < blocks; ++i) {
        const int64_t block = channel / kTile * blocks + i, lane = channel % kTile;
        uint32_t words[8];
        std::memcpy(words, rounded[i].codes, kBlock);
        for (int j = 0; j < 8; ++j) codes[(block * 8 + j) * kTile + lane] = words[j] ^ 0x80808080;
        scales[block * kTile + lane] = ToHalf(rounded[i].scale / top);
      }
    }
  }
};

void CopyUpperTriangleDown(const Kernels& kernels, float* matrix, int64_t size) {
  std::vector<float> columns(size * kTile);
  for (int64_t top = 0; top < size; top += kTile) {
    const int64_t count = std::min<int64_t>(kTile, size - top);
    kernels.transpose(matrix + top * size, count, size, columns.data());
    for (int64_t row = top; row < size; ++row) {
      std::copy_n(&columns[row * count], std::min(count, row - top), matrix + row * size + top);
    }
  }
}

}  // namespace

void AddOuterProducts(const Kernels& kernels, const float* x, int64_t rows, int64_t channels,
                      float* sums) {
  for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
    const int64_t depth = std::min(kRowsAtOnce, rows - row), blocks = CeilDiv(depth, kBlock);
    const std::unique_ptr<float[]> by_channel(new float[channels * depth]);
    const std::unique_ptr<RoundedBlock[]> rounded(new RoundedBlock[channels * blocks]);
    kernels.transpose(x + row * channels, depth, channels, by_channel.get());
    kernels.round_rows(by_channel.get(), channels, depth, Rounding::kByBlock, kBlock,
                       rounded.get());
    const PackedChannels packed(rounded.get(), channels, blocks);
    for (int64_t first = 0; first < channels; first += kChunkChannels) {
      float* own = sums + first * channels;
      const Epilogue add{packed.largest.data(), nullptr, own, {}};
      const int64_t count = std::min(kChunkChannels, channels - first);
      kernels.multiply(
          {&packed.weight, &rounded[first * blocks], own, add, count, 0, channels, kBlock},
          first / kTile, packed.weight.tiles);
    }
  }
  CopyUpperTriangleDown(kernels, sums, channels);
}

}  // namespace bitfold

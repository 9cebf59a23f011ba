// Sums outer products for calibration, as a matmul of the rounded rows with themselves.
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "ops.h"

namespace bitfold {
namespace {

constexpr int64_t kRowsAtOnce = 1024;    // So that a chunk of their channels stays in L2.
constexpr int64_t kChunkChannels = 192;  // A multiple of a tile, and of every kernel's rows.

// Rounded channels as the columns of an int8 weight, whose scales are left for an epilogue.
struct PackedChannels {
  static constexpr uint16_t kOne = 0x3c00;  // In float16.

  std::vector<uint32_t> codes;
  std::vector<uint16_t> ones;
  std::vector<float> steps;
  Weight weight{};

  PackedChannels(const RoundedBlock* rounded, int64_t channels, int64_t blocks) : steps(channels) {
    Weight& w = weight;
    w.tiles = w.matrix_tiles = CeilDiv(channels, kTile), w.blocks = w.group_blocks = blocks;
    w.groups = 1, w.bits = 8, w.scale_bytes = 2, w.unit = 1;
    codes.resize(w.tiles * blocks * w.bits * kTile), ones.resize(w.tiles * kTile, kOne);
    w.codes = codes.data(), w.scales = ones.data();
    for (int64_t channel = 0; channel < channels; ++channel, rounded += blocks) {
      steps[channel] = rounded->scale;
      for (int64_t i = 0; i < blocks; ++i) {
        const int64_t block = channel / kTile * blocks + i, lane = channel % kTile;
        uint32_t words[8];
        std::memcpy(words, rounded[i].codes, kBlock);
        for (int j = 0; j < 8; ++j) codes[(block * 8 + j) * kTile + lane] = words[j] ^ 0x80808080;
      }
    }
  }
};

}  // namespace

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

void AddOuterProducts(const Kernels& kernels, const float* x, int64_t rows, int64_t channels,
                      float* sums) {
  for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
    const int64_t depth = std::min(kRowsAtOnce, rows - row), blocks = CeilDiv(depth, kBlock);
    const std::unique_ptr<float[]> by_channel(new float[channels * depth]);
    const std::unique_ptr<RoundedBlock[]> rounded(new RoundedBlock[channels * blocks]);
    const int longest = kernels.longest_stretch;
    const int stretch = depth <= longest ? longest : std::min(longest, kUnpackedStretch);
    kernels.transpose(x + row * channels, depth, channels, by_channel.get());
    kernels.round_rows(by_channel.get(), channels, depth, Rounding::kByRow, stretch,
                       rounded.get());
    const PackedChannels packed(rounded.get(), channels, blocks);
    for (int64_t first = 0; first < channels; first += kChunkChannels) {
      float* own = sums + first * channels;
      const Epilogue add{packed.steps.data(), nullptr, own, {}};
      const int64_t count = std::min(kChunkChannels, channels - first);
      kernels.multiply(
          {&packed.weight, &rounded[first * blocks], own, add, count, 0, channels, stretch},
          first / kTile, packed.weight.tiles);
    }
  }
}

}  // namespace bitfold

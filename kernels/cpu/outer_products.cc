// Sums outer products for calibration, as a matmul of the rounded rows with themselves.
#include <algorithm>
#include <cstring>
#include <vector>

#include "ops.h"

namespace bitfold {
namespace {

constexpr int64_t kChunkChannels = 96;  // A multiple of a tile, and of every kernel's rows.

// Some rows, rounded by channel: as activations, and as the columns of an int8 weight whose scales
// are left for an epilogue. A thread keeps this between calls, so that they allocate nothing.
struct RoundedChannels {
  static constexpr uint16_t kOne = 0x3c00;  // In float16.

  std::vector<RoundedBlock> activations;
  std::vector<uint32_t> codes;
  std::vector<uint16_t> ones;
  std::vector<float> steps, strip;
  Weight weight{};

  void Round(const Kernels& kernels, const float* x, int64_t rows, int64_t channels, int stretch) {
    Weight& w = weight;
    w.tiles = w.matrix_tiles = CeilDiv(channels, kTile);
    w.blocks = w.group_blocks = CeilDiv(rows, kBlock);
    w.groups = 1, w.bits = 8, w.scale_bytes = 2, w.unit = 1;
    activations.resize(channels * w.blocks), codes.resize(w.tiles * w.blocks * w.bits * kTile);
    ones.resize(w.tiles * kTile, kOne), steps.resize(channels), strip.resize(2 * rows * kTile);
    w.codes = codes.data(), w.scales = ones.data();
    for (int64_t first = 0; first < channels; first += kTile) {
      const int64_t count = std::min<int64_t>(kTile, channels - first);
      float *by_row = strip.data(), *by_channel = by_row + rows * kTile;
      RoundedBlock* rounded = &activations[first * w.blocks];
      kernels.copy_runs(x + first, channels, by_row, count, rows, count);
      kernels.transpose(by_row, rows, count, by_channel);
      kernels.round_rows(by_channel, count, rows, Rounding::kByRow, stretch, rounded);
      for (int64_t lane = 0; lane < count; ++lane) {
        steps[first + lane] = rounded->scale;
        uint32_t* to = &codes[first * w.blocks * w.bits + lane];
        for (int64_t i = 0; i < w.blocks; ++i, ++rounded) {
          uint32_t words[8];
          std::memcpy(words, rounded->codes, kBlock);
          for (int j = 0; j < 8; ++j, to += kTile) *to = words[j] ^ 0x80808080;
        }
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
  thread_local RoundedChannels rounded;
  const int longest = kernels.longest_stretch;
  const int stretch = rows <= longest ? longest : std::min(longest, kUnpackedStretch);
  if (rows == 0) return;
  rounded.Round(kernels, x, rows, channels, stretch);
  const Weight& w = rounded.weight;
  for (int64_t first = 0; first < channels; first += kChunkChannels) {
    float* own = sums + first * channels;
    const Epilogue add{rounded.steps.data(), nullptr, own, {}};
    const int64_t count = std::min(kChunkChannels, channels - first);
    const RoundedBlock* chunk = &rounded.activations[first * w.blocks];
    kernels.multiply({&w, chunk, own, add, count, 0, channels, stretch}, first / kTile, w.tiles);
  }
}

}  // namespace bitfold

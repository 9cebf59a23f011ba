// The operands of a matrix unit: signed bytes, with the scales of each stretch after them.
#pragma once

#include "panel.h"

namespace bitfold {
namespace {

// How `kWidth` rows of activations, or columns of a weight, lie in memory.
template <int kWidth>
struct OperandLayout {
  int64_t depth;  // With zeros up to a multiple of 64.
  int64_t stretches;

  OperandLayout(int64_t blocks, int stretch)
      : depth((blocks + 1) / 2 * 2 * kBlock),
        stretches((blocks * kBlock + stretch - 1) / stretch) {}

  int64_t bytes() const { return (depth + 2 * stretches * sizeof(float)) * kWidth; }
  // The offset of a stretch's `kWidth` scales. After them come as many corrections: the sum of a
  // stretch lacks the product of the two sides' corrections, if the weight has zero points.
  int64_t scales(int64_t stretch) const { return (depth + 2 * stretch * sizeof(float)) * kWidth; }
};

// Lays out `kRows` rows as [depth / kStep, kRows, kStep]. Those from `rows` on are zeros.
template <int kRows, int kStep>
void ArrangeRows(const RoundedBlock* x, int rows, int64_t blocks, int stretch, char* group) {
  constexpr int kRun = kStep < kBlock ? kStep : kBlock;
  const OperandLayout<kRows> layout(blocks, stretch);
  const int64_t whole_depth = rows == kRows ? blocks / 2 * 2 * kBlock : 0;
  if (whole_depth < layout.depth) {
    __builtin_memset(group + whole_depth * kRows, 0, layout.bytes() - whole_depth * kRows);
  }
  for (int row = 0; row < rows; ++row, x += blocks) {
    for (uint64_t at = 0; at < uint64_t(blocks) * kBlock; at += kRun) {
      __builtin_memcpy(group + (at / kStep * kRows + row) * kStep + at % kStep,
                       x[at / kBlock].codes + at % kBlock, kRun);
    }
    for (int64_t i = 0; i < layout.stretches; ++i) {
      const RoundedBlock& first = x[i * stretch / kBlock];
      char* scale = group + layout.scales(i) + row * sizeof(float);
      Store(scale, first.scale);
      Store(scale + kRows * sizeof(float), float(first.negated_sum));
    }
  }
}

// Unpacks one tile into [depth / 4, kTile, 4], and lets `interleave` edit each two vectors that
// hold the same columns of consecutive quads.
template <typename C, typename Interleave>
void UnpackTileOf(const Weight& w, int64_t tile, int stretch, Interleave interleave, char* out) {
  constexpr int kMiddle = 1 << (C::kDotBits - 1);
  const OperandLayout<kTile> layout(w.blocks, stretch);
  const U32 table = LoadTable(w.level_bytes);
  const int64_t stretch_blocks = Max(1, stretch / kBlock);
  Panel<C, kTileVectors> panel(w, tile * kTile);
  for (int64_t block = 0, done = 0; block < w.blocks; ++block, panel.NextBlock()) {
    const bool starts_stretch = block == done / C::kScales * stretch_blocks;
    BITFOLD_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      U32 levels[8];
      BITFOLD_UNROLL
      for (int quad = 0; quad < 8; ++quad) {
        const U32 codes = panel.Quad(v, quad);
        levels[quad] = C::kTable ? LookUpBytes(table, codes) : U32(U8(codes) - uint8_t(kMiddle));
        if (quad % 2) interleave(levels[quad - 1], levels[quad]);
      }
      BITFOLD_UNROLL
      for (int quad = 0; quad < 8; ++quad) {
        Store(out + (block * kBlock + 4 * quad) * kTile + v * sizeof(U32), levels[quad]);
      }
      for (int part = 0; starts_stretch && part < C::kScales; ++part) {
        char* scales = out + layout.scales(done + part) + v * sizeof(F32);
        Store(scales, panel.Scale(v, part));
        if (C::kZeros) Store(scales + kTile * sizeof(float), panel.Origins(v) - float(kMiddle));
      }
    }
    done += starts_stretch * C::kScales;
  }
  __builtin_memset(out + w.blocks * kBlock * kTile, 0, w.blocks % 2 * kBlock * kTile);
}

template <typename Interleave>
void UnpackTile(const Weight& w, int64_t tile, int stretch, Interleave interleave, char* out) {
  WithCodes(w,
            [&](auto codes) { UnpackTileOf<decltype(codes)>(w, tile, stretch, interleave, out); });
}

}  // namespace
}  // namespace bitfold

// Rounds activations to int8, as bitfold/ops/activations.py defines it. Maxima and sums across
// lanes are taken for a vector's worth of blocks or rows at once.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

constexpr int kBlockVectors = kBlock / kLanes;

struct Block {
  F32 vectors[kBlockVectors];

  // Only `count` activations exist. The rest are 0.
  static BITFOLD_INLINE Block At(const float* x, int64_t count = kBlock) {
    Block block;
    if (__builtin_expect(count >= kBlock, 1)) {
      BITFOLD_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) block.vectors[v] = Load<F32>(x + v * kLanes);
      return block;
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      block.vectors[i / kLanes] = count > i ? LoadFirst(x + i, count - i) : F32{};
    }
    return block;
  }

  // Stores the codes, and adds those of each half to its own lanes of sums.
  BITFOLD_INLINE void Round(float inverse, RoundedBlock& out, U32 (&sums)[2]) const {
    I32 codes[kBlockVectors];
    BITFOLD_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      codes[v] = RoundToInt(vectors[v] * inverse);
      sums[2 * v / kBlockVectors] += U32(codes[v]);
    }
    StoreNarrowed(out.codes, codes);
  }
};

// Reads the blocks of adjacent activations in turn.
struct Adjacent {
  const float* x;
  int64_t left;

  BITFOLD_INLINE Block Next() {
    x += kBlock, left -= kBlock;
    return Block::At(x - kBlock, left + kBlock);
  }
};

// The extremes of each lane, found as integers, among which NaN is the most extreme.
struct Extremes {
  I32 positive{};
  U32 negative{};

  BITFOLD_INLINE void Add(const Block& block) {
    I32 most = I32(block.vectors[0]);
    U32 least = U32(block.vectors[0]);
    BITFOLD_UNROLL
    for (int v = 1; v < kBlockVectors; ++v) {
      most = Max(most, I32(block.vectors[v])), least = Max(least, U32(block.vectors[v]));
    }
    positive = Max(positive, most), negative = Max(negative, least);
  }
  // The bits of the least scale that fits each lane into -128...127.
  BITFOLD_INLINE I32 ScaleBits() const {
    return Max(I32(F32(positive) * (1.0f / 127)), I32(F32(negative ^ 1u << 31) * (1.0f / 128)));
  }
};

// A step for each lane's block or row.
struct Steps {
  F32 sizes, inverses;

  BITFOLD_INLINE Steps(I32 (&scale_bits)[kLanes], Rounding rounding) {
    const I32 most = ReduceEach(scale_bits, [](I32 a, I32 b) { return Max(a, b); });
    sizes = most < 0x7f800000 ? F32(most) : Splat(__builtin_nanf(""));
    if (rounding == Rounding::kWhole) sizes = sizes < 2 ? Splat(1.0f) : sizes;  // NaN stays.
    inverses = sizes >= 0x1p-126f ? 1 / sizes : F32{};
  }

  // Codes under a scale that is not finite mean nothing, and their sum could overflow.
  BITFOLD_INLINE I32 Negated(I32 (&sums)[kLanes]) const {
    const I32 totals = ReduceEach(sums, [](I32 a, I32 b) { return I32(U32(a) + U32(b)); });
    return sizes == sizes ? I32(-U32(totals)) : I32{};
  }
};

// Rounds `count` runs of `blocks` blocks, each with one scale. `reader_of(run)` gives its blocks.
template <typename ReaderOf>
BITFOLD_INLINE void RoundRuns(int count, int64_t blocks, Rounding rounding, int stretch,
                              ReaderOf reader_of, RoundedBlock* out) {
  I32 lanes[kLanes], second_halves[kLanes];
  decltype(reader_of(0)) readers[kLanes];
  for (int run = count; run < kLanes; ++run) lanes[run] = second_halves[run] = I32{};
  for (int run = 0; run < count; ++run) {
    Extremes extremes;
    auto reader = reader_of(run);
    for (int64_t i = 0; i < blocks; ++i) extremes.Add(reader.Next());
    lanes[run] = extremes.ScaleBits();
  }
  const Steps steps(lanes, rounding);
  for (int64_t first = 0, end; first < blocks; first = end) {
    end = Min(first + (stretch + kBlock - 1) / kBlock, blocks);
    for (int run = 0; run < count; ++run) {
      RoundedBlock* own = out + run * blocks;
      const float inverse = steps.inverses[run];
      auto reader = first ? readers[run] : reader_of(run);
      U32 sums[2] = {};
      for (int64_t i = first; i < end; ++i) reader.Next().Round(inverse, own[i], sums);
      if (end < blocks) readers[run] = reader;
      if (stretch < kBlock) second_halves[run] = I32(sums[1]);
      lanes[run] = I32(stretch < kBlock ? sums[0] : sums[0] + sums[1]);
    }
    I32 negated = steps.Negated(lanes);
    if (stretch < kBlock)
      negated = I32((U32(negated) & 0xffff) | U32(steps.Negated(second_halves)) << 16);
    for (int run = 0; run < count; ++run) {
      out[run * blocks + first].scale = steps.sizes[run];
      out[run * blocks + first].negated_sum = negated[run];
    }
  }
}

// Rounds rows that have one scale each, as many at a time as stay in L1.
template <typename ReaderOf>
BITFOLD_INLINE void RoundEachRow(int64_t rows, int64_t blocks, Rounding rounding, int stretch,
                                 ReaderOf reader_of, RoundedBlock* out) {
  const int64_t step = Max<int64_t>(1, Min<int64_t>(kLanes, 256 / blocks));
  for (int64_t row = 0; row < rows; row += step) {
    RoundRuns(
        Min(step, rows - row), blocks, rounding, stretch,
        [=](int run) { return reader_of(row + run); }, out + row * blocks);
  }
}

void RoundRows(const float* x, int64_t rows, int64_t depth, Rounding rounding, int stretch,
               RoundedBlock* out) {
  const int64_t blocks = (depth + kBlock - 1) / kBlock;
  if (rounding != Rounding::kByBlock) {
    const auto reader_of = [=](int64_t row) { return Adjacent{x + row * depth, depth}; };
    return RoundEachRow(rows, blocks, rounding, stretch, reader_of, out);
  }
  for (int64_t left = rows * blocks, at = 0; left > 0; left -= kLanes, out += kLanes) {
    const int count = Min<int64_t>(kLanes, left);
    if (depth % kBlock == 0 && count == kLanes && stretch == kBlock) {
      const auto reader_of = [=](int run) { return Adjacent{x + run * kBlock, kBlock}; };
      RoundRuns(kLanes, 1, Rounding::kByBlock, kBlock, reader_of, out);
      x += kLanes * kBlock;
      continue;
    }
    Adjacent readers[kLanes];
    for (int run = 0; run < count; ++run) {
      const int64_t length = Min<int64_t>(kBlock, depth - at);
      readers[run] = {x, length}, x += length, at = at + length == depth ? 0 : at + length;
    }
    RoundRuns(count, 1, Rounding::kByBlock, stretch, [&](int run) { return readers[run]; }, out);
  }
}

}  // namespace
}  // namespace bitfold

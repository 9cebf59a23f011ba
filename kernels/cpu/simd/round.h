// Rounds activations to int8, as bitfold/ops/activations.py defines it. Maxima and sums across
// lanes are taken for a vector's worth of blocks or rows at once.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// Lane i of the result combines all lanes of `x[i]`. It overwrites `x`.
template <int kDistance = kLanes / 2, typename Combine>
BITFOLD_INLINE I32 ReduceEach(I32 (&x)[kLanes], Combine combine) {
  BITFOLD_UNROLL
  for (int i = 0; i < kDistance; ++i) {
    F32 a = F32(x[i]), b = F32(x[i + kDistance]);
    Exchange<kDistance>(a, b, LaneIndices{});
    x[i] = combine(I32(a), I32(b));
  }
  if constexpr (kDistance > 1) ReduceEach<kDistance / 2>(x, combine);
  return x[0];
}

// A block of which only `count` activations exist. The rest are 0.
struct Block {
  F32 vectors[kBlock / kLanes];

  BITFOLD_INLINE Block(const float* x, int64_t count) {
    BITFOLD_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      vectors[i / kLanes] = count >= kBlock ? Load<F32>(x + i)
                            : count > i     ? LoadFirst(x + i, count - i)
                                            : F32{};
    }
  }

  // Stores the codes of one half, and returns lanes that add up to their sum.
  BITFOLD_INLINE I32 RoundHalf(int half, float inverse, RoundedBlock& out) const {
    U32 sum{};
    BITFOLD_UNROLL
    for (int i = half * kBlock / 2; i < (half + 1) * kBlock / 2; i += kLanes) {
      const I32 codes = RoundToInt(vectors[i / kLanes] * inverse);
      StoreNarrowed(out.codes + i, codes);
      sum += U32(codes);
    }
    return I32(sum);
  }
  BITFOLD_INLINE I32 Round(float inverse, RoundedBlock& out) const {
    return I32(U32(RoundHalf(0, inverse, out)) + U32(RoundHalf(1, inverse, out)));
  }
};

// The extremes of each lane, found as integers, among which NaN is the most extreme.
struct Extremes {
  I32 positive{};
  U32 negative{};

  BITFOLD_INLINE void Add(const Block& block) {
    BITFOLD_UNROLL
    for (const F32 x : block.vectors)
      positive = Max(positive, I32(x)), negative = Max(negative, U32(x));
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

// Rounds `count` runs of `blocks` blocks, each with one scale. `read(run, i)` gives a `Block`.
template <typename Read>
BITFOLD_INLINE void RoundRuns(int count, int64_t blocks, Rounding rounding, int stretch, Read read,
                              RoundedBlock* out) {
  I32 lanes[kLanes], second_halves[kLanes];
  for (int run = count; run < kLanes; ++run) lanes[run] = second_halves[run] = I32{};
  for (int run = 0; run < count; ++run) {
    Extremes extremes;
    for (int64_t i = 0; i < blocks; ++i) extremes.Add(read(run, i));
    lanes[run] = extremes.ScaleBits();
  }
  const Steps steps(lanes, rounding);
  for (int64_t first = 0, end; first < blocks; first = end) {
    end = Min(first + (stretch + kBlock - 1) / kBlock, blocks);
    for (int run = 0; run < count; ++run) {
      RoundedBlock* own = out + run * blocks;
      const float inverse = steps.inverses[run];
      if (stretch < kBlock) {
        const Block block = read(run, first);
        lanes[run] = block.RoundHalf(0, inverse, own[first]);
        second_halves[run] = block.RoundHalf(1, inverse, own[first]);
        continue;
      }
      U32 sum{};
      for (int64_t i = first; i < end; ++i) sum += U32(read(run, i).Round(inverse, own[i]));
      lanes[run] = I32(sum);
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

void RoundRows(const float* x, int64_t rows, int64_t depth, Rounding rounding, int stretch,
               RoundedBlock* out) {
  const int64_t blocks = (depth + kBlock - 1) / kBlock;
  if (rounding != Rounding::kByBlock) {
    const int64_t step = Max<int64_t>(1, Min<int64_t>(kLanes, 8192 / depth));  // To stay in L1.
    for (int64_t row = 0; row < rows; row += step, x += step * depth, out += step * blocks) {
      const auto read = [=](int run, int64_t i) {
        return Block(x + run * depth + i * kBlock, depth - i * kBlock);
      };
      RoundRuns(Min(step, rows - row), blocks, rounding, stretch, read, out);
    }
    return;
  }
  for (int64_t left = rows * blocks, at = 0; left > 0; left -= kLanes, out += kLanes) {
    const int count = Min<int64_t>(kLanes, left);
    if (depth % kBlock == 0 && count == kLanes && stretch == kBlock) {
      const auto read = [=](int run, int64_t) { return Block(x + run * kBlock, kBlock); };
      RoundRuns(kLanes, 1, Rounding::kByBlock, kBlock, read, out);
      x += kLanes * kBlock;
      continue;
    }
    const float* starts[kLanes + 1];
    for (int run = 0; run < count; ++run) {
      const int64_t length = Min<int64_t>(kBlock, depth - at);
      starts[run] = x, x += length, at = at + length == depth ? 0 : at + length;
    }
    starts[count] = x;
    const auto read = [&](int run, int64_t) {
      return Block(starts[run], starts[run + 1] - starts[run]);
    };
    RoundRuns(count, 1, Rounding::kByBlock, stretch, read, out);
  }
}

}  // namespace
}  // namespace bitfold

// Rotates heads and rounds them to 8 or 4 bits, as bitfold/ops/backends/cache_codes.py defines it.
#pragma once

#include "cache.h"
#include "channels.h"

namespace bitfold {
namespace {

// A head, padded with zeros to whole vectors.
struct Head {
  alignas(64) float at[kMaxHead];
};

constexpr struct RotationSigns {
  float of[kMaxHead] = {};
  constexpr RotationSigns() {
    for (int i = 0; i < kMaxHead; ++i) of[i] = __builtin_popcount(i & i >> 1) % 2 ? -1 : 1;
  }
} kRotationSigns;

// `out` may be `x`.
template <bool kUndoes = false>
BITFOLD_INLINE void RotateHead(const float* x, int64_t size, float* out) {
  const int64_t block = size & -size;
  const float unit = (block & 0x555 ? 1 : 0.70710678f) / (1 << __builtin_ctz(block) / 2);
  const float* signs = kRotationSigns.of;
  if (block < kLanes) {
    for (int64_t i = 0; i < size; ++i) out[i] = x[i] * unit * (kUndoes ? 1 : signs[i]);
    for (int64_t step = 1; step < block; step *= 2) {
      for (int64_t i = 0; i < size; i = (i + step + 1) & ~step) {
        const float a = out[i], b = out[i + step];
        out[i] = a + b, out[i + step] = a - b;
      }
    }
    for (int64_t i = 0; kUndoes && i < size; ++i) out[i] *= signs[i];
    return;
  }
  const auto read = [=](int64_t i) {
    return Load<F32>(x + i) * (kUndoes ? Splat(1.0f) : Load<F32>(signs + i));
  };
  const int64_t mixed = block < kRotatedBlock ? kLanes : kRotatedBlock;
  if (mixed == kRotatedBlock) {  // It scales by an eighth itself.
    RotateBlocks(size, [=](int64_t i) { return read(i) * (8 * unit); }, out);
  } else {
    for (int64_t i = 0; i < size; i += kLanes)
      Store(out + i, MixLanes(read(i) * unit, LaneIndices{}));
  }
  for (int64_t step = mixed; step < block; step *= 2) {
    for (int64_t i = 0; i < size; i = (i + step + kLanes) & ~step) {
      const F32 a = Load<F32>(out + i), b = Load<F32>(out + i + step);
      Store(out + i, a + b), Store(out + i + step, a - b);
    }
  }
  for (int64_t i = 0; kUndoes && i < size; i += kLanes) {
    Store(out + i, Load<F32>(out + i) * Load<F32>(signs + i));
  }
}

BITFOLD_INLINE float DotOfHeads(const Head& a, const Head& b, int64_t size) {
  F32 sum{};
  for (int64_t i = 0; i < size; i += kLanes) sum += Load<F32>(a.at + i) * Load<F32>(b.at + i);
  return SumOfLanes(sum);
}

// Sets `out` to `a - factor * b`.
BITFOLD_INLINE void SubtractHeads(const Head& a, float factor, const Head& b, int64_t size,
                                  Head& out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Store(out.at + i, Load<F32>(a.at + i) - factor * Load<F32>(b.at + i));
  }
}

// Each of these writes the codes of `x`, puts their levels in its place, and returns their scale,
// which is NaN if `x` is not finite.
BITFOLD_INLINE float RoundHead(Head& x, int64_t size, int8_t* codes) {
  F32 largest{}, zeros{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const F32 values = Load<F32>(x.at + i);
    largest = Max(Abs(values), largest), zeros += values * 0;
  }
  const float scale = MaxOfLanes(largest)[0] / 127 + SumOfLanes(zeros);
  for (int64_t i = 0; i < size; i += kLanes) {
    const F32 levels = ToFloat(RoundToInt(Load<F32>(x.at + i) / (scale > 0 ? scale : 1)));
    Store(x.at + i, levels), StoreFirstCached(codes + i, size - i, levels);
  }
  return scale;
}

BITFOLD_INLINE float RoundHead(Head& x, int64_t size, Nibbles* codes) {
  // The code of the nearest positive level, if a level of 1 stands for `step`.
  const auto code_of = [](F32 sizes, float step) {
    I32 code = Splat(kNibbleSizeCount);
    BITFOLD_UNROLL
    for (int i = kNibbleSizeCount; i < 15; ++i) {
      code -= sizes > (kNibbleLevels.of[i] + kNibbleLevels.of[i + 1]) / 2 * step;
    }
    return code;
  };
  const I32 lanes = LaneNumbers(LaneIndices{});
  const float power = DotOfHeads(x, x, size), rms = __builtin_sqrtf(power / size);
  float best = -1, fit = power, step = 0;
  BITFOLD_UNROLL
  for (int trial = 0; trial < kNibbleTrials; ++trial) {
    const float own = rms / uint8_t(kNibbleDeviations >> 8 * trial);
    F32 products{}, squares{};
    for (int i = 0; i < size; i += kLanes) {
      const F32 sizes = Abs(Load<F32>(x.at + i));
      const F32 levels = lanes < int(size - i) ? LevelsOf(code_of(sizes, own)) : F32{};
      products += sizes * levels, squares += levels * levels;
    }
    const float shared = SumOfLanes(products),
                score = shared / __builtin_sqrtf(SumOfLanes(squares));
    if (score > best) best = score, fit = shared, step = own;
  }
  for (int64_t i = 0; i < size; i += kLanes) {
    const F32 values = Load<F32>(x.at + i);
    const I32 positive = code_of(Abs(values), step), own = values < 0 ? 15 - positive : positive;
    int8_t bytes[kLanes];
    Store(x.at + i, LevelsOf(own));
    StoreNarrowed(bytes, I32(U32(own | SwapLanes<1>(own, LaneIndices{}) << 4) << 24) >> 24);
    for (int lane = 0; lane < Min<int64_t>(kLanes, size - i); lane += 2) {
      codes[(i + lane) / 2].bits = bytes[lane];
    }
  }
  return fit == 0 ? 0 : power / fit + 0 * power;
}

// Stores a head at a slot of the pool. The first of a page is its centre.
template <typename T>
BITFOLD_INLINE void WriteCodes(const PagedAttention& step, const float* head, int64_t size,
                               int64_t slot) {
  Bfloat* const stored = reinterpret_cast<Bfloat*>(step.centres) + slot / kPage * size;
  Head x, centre, rest;
  RotateHead(head, size, x.at);
  if (size % kLanes) __builtin_memset(x.at + size, 0, (kLanes - size % kLanes) * sizeof(float));
  for (int64_t i = 0; i < size; i += kLanes) {
    if (slot % kPage == 0) {
      const F32 own = Load<F32>(x.at + i);
      StoreFirstCached(stored + i, size - i, Abs(own) < 0x1.ffp127f ? own : F32{});
    }
    Store(centre.at + i, LoadFirstCached(stored + i, size - i));
  }
  const float power = DotOfHeads(centre, centre, size);
  const auto share_in = [&](const Head& y) {
    return 0 < power && power < __builtin_inff() ? DotOfHeads(y, centre, size) / power : 0;
  };
  float share = share_in(x);
  SubtractHeads(x, share, centre, size, rest);
  const float scale = RoundHead(rest, size, After(static_cast<T*>(step.pool), slot * size));
  if (kBitsOf<T> == 4) SubtractHeads(x, scale, rest, size, rest), share = share_in(rest);
  step.scales[slot] = scale, step.shares[slot] = share;
}

}  // namespace
}  // namespace bitfold

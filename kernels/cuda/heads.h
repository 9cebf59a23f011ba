// A head that a warp holds. It is rotated and rounded to 8 or 4 bits as
// bitfold/ops/backends/cache_codes.py defines it.
#pragma once

#include <cmath>

#include "../cache_codes.h"
#include "paged_step.h"
#include "vectors.h"

namespace bitfold::cuda {

// A lane holds every 32nd feature of a head. Those past the head's size are 0.
template <int kCount>
struct Head {
  float at[kCount];
};

BITFOLD_DEVICE int Feature(int index) { return index * kWarp + Lane(); }

template <int kCount>
BITFOLD_DEVICE void FlipSigns(Head<kCount>& head) {
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (CountBits(Feature(i) & Feature(i) >> 1) % 2) head.at[i] = -head.at[i];
  }
}

// A rotation is `FlipSigns` and then this. Each undoes itself.
template <int kCount>
BITFOLD_DEVICE void MixBlocks(Head<kCount>& head, int size) {
  const int block = size & -size;
  const float unit = 1 / sqrtf(block);
  BITFOLD_UNROLL
  for (float& value : head.at) value *= unit;
  for (int mask = 1; mask < Least(block, kWarp); mask *= 2) {
    BITFOLD_UNROLL
    for (float& value : head.at)
      value = FromPartner(value, mask) + (Lane() & mask ? -value : value);
  }
  BITFOLD_UNROLL
  for (int step = 1; step < kCount; step *= 2) {
    BITFOLD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i & step || step * kWarp >= block) continue;
      const float a = head.at[i], b = head.at[i | step];
      head.at[i] = a + b, head.at[i | step] = a - b;
    }
  }
}

template <int kCount>
BITFOLD_DEVICE float Dot(const Head<kCount>& a, const Head<kCount>& b) {
  float sum = 0;
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) sum += a.at[i] * b.at[i];
  return WarpSum(sum);
}

// Returns `a - factor * b`.
template <int kCount>
BITFOLD_DEVICE Head<kCount> Subtract(Head<kCount> a, float factor, const Head<kCount>& b) {
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) a.at[i] -= factor * b.at[i];
  return a;
}

// Each of these writes the codes of `x`, puts their levels in its place, and returns their scale,
// which is NaN if `x` is not finite.
template <int kCount>
BITFOLD_DEVICE float RoundToBytes(Head<kCount>& x, int size, int8_t* codes) {
  float largest = 0, zeros = 0;
  BITFOLD_UNROLL
  for (float value : x.at) largest = fmaxf(largest, fabsf(value)), zeros += value * 0;
  BITFOLD_UNROLL
  for (int mask = 1; mask < kWarp; mask *= 2) largest = fmaxf(largest, FromPartner(largest, mask));
  const float scale = largest / 127 + WarpSum(zeros);
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    x.at[i] = fminf(fmaxf(scale > 0 ? rintf(x.at[i] / scale) : 0, -127), 127);
    if (Feature(i) < size) codes[Feature(i)] = int(x.at[i]);
  }
  return scale;
}

BITFOLD_DEVICE float NibbleSize(int place) { return uint8_t(kNibbleSizes >> 8 * place); }

// The place of the nearest size of level, if a level of 1 stands for `step`.
BITFOLD_DEVICE int PlaceOf(float value, float step) {
  int place = 0;
  BITFOLD_UNROLL
  for (int i = 1; i < kNibbleSizeCount; ++i) {
    place += fabsf(value) > (NibbleSize(i - 1) + NibbleSize(i)) / 2 * step;
  }
  return place;
}

template <int kCount>
BITFOLD_DEVICE float RoundToNibbles(Head<kCount>& x, int size, uint8_t* codes) {
  const float power = Dot(x, x), rms = sqrtf(power / size);
  float best = -1, fit = power, step = 0;
  BITFOLD_NO_UNROLL
  for (int trial = 0; trial < kNibbleTrials; ++trial) {
    const float own = rms / uint8_t(kNibbleDeviations >> 8 * trial);
    float products = 0, squares = 0;
    BITFOLD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float level = Feature(i) < size ? NibbleSize(PlaceOf(x.at[i], own)) : 0;
      products += fabsf(x.at[i]) * level, squares += level * level;
    }
    const float shared = WarpSum(products), score = shared / sqrtf(WarpSum(squares));
    if (score > best) best = score, fit = shared, step = own;
  }
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int place = PlaceOf(x.at[i], step), code = x.at[i] < 0 ? 7 - place : 8 + place;
    const int next = FromLane(code, Lane() | 1);
    x.at[i] = Feature(i) >= size ? 0 : x.at[i] < 0 ? -NibbleSize(place) : NibbleSize(place);
    if (Feature(i) < size && Lane() % 2 == 0) codes[Feature(i) / 2] = code | next << 4;
  }
  return fit == 0 ? 0 : power / fit + 0 * power;
}

// Stores a rotated head at a slot of the pool, given its page's centre.
template <int kCount>
BITFOLD_DEVICE void WriteCodes(const PagedStep& s, const Head<kCount>& x,
                               const Head<kCount>& centre, int64_t slot) {
  const float power = Dot(centre, centre);
  const auto share_in = [&](const Head<kCount>& y) {
    const float shared = Dot(y, centre);
    return 0 < power && power < INFINITY ? shared / power : 0;
  };
  float share = share_in(x);
  Head<kCount> rest = Subtract(x, share, centre);
  const float scale =
      s.type == CacheType::kInt8
          ? RoundToBytes(rest, s.size, static_cast<int8_t*>(s.pool) + slot * s.size)
          : RoundToNibbles(rest, s.size, static_cast<uint8_t*>(s.pool) + slot * s.size / 2);
  if (s.type == CacheType::kInt4) share = share_in(Subtract(x, scale, rest));
  if (Lane() == 0) s.scales[slot] = scale, s.shares[slot] = share;
}

}  // namespace bitfold::cuda

// The inner loop of depthwise convolutions and of max pooling: a vector holds adjacent channels.
#pragma once

#include "epilogue.h"

namespace bitfold {
namespace {

// Combines the taps of `kPlaces` places, for `count` channels that fit `kVectors` vectors.
template <bool kMaximum, int kPlaces, int kVectors>
BITFOLD_INLINE void CombineAt(const Taps& t, int64_t place, int64_t channel, int64_t count) {
  const int64_t taps = t.taps, channels = t.channels;
  const float* const* pixels = t.pixels + place * taps;
  F32 y[kPlaces * kVectors];
  BITFOLD_UNROLL
  for (F32& each : y) each = kMaximum ? Splat(-__builtin_inff()) : F32{};
  for (int64_t tap = 0; tap < taps; ++tap) {
    BITFOLD_UNROLL
    for (int i = 0; i < kPlaces * kVectors; ++i) {
      const int64_t lane = i % kVectors * kLanes, at = channel + lane;
      const F32 x = LoadFirst(pixels[i / kVectors * taps + tap] + at, count - lane);
      if constexpr (kMaximum) {
        y[i] = x == x ? Max(x, y[i]) : x;
      } else {
        y[i] += x * LoadFirst(t.weights + tap * channels + at, count - lane);
      }
    }
  }
  F32 stored[kPlaces * kVectors];  // A copy, so that `y` can stay in registers.
  BITFOLD_UNROLL
  for (int i = 0; i < kPlaces * kVectors; ++i) stored[i] = y[i];
  StoreFinished(*t.epilogue, stored, kPlaces, kVectors, {t.y, t.first + place, channel, channels});
}

template <bool kMaximum, int kPlaces>
BITFOLD_INLINE void CombineChannels(const Taps& t, int64_t place) {
  int64_t channel = 0;
  for (; channel + 2 * kLanes <= t.channels; channel += 2 * kLanes) {
    CombineAt<kMaximum, kPlaces, 2>(t, place, channel, 2 * kLanes);
  }
  for (; channel < t.channels; channel += kLanes) {
    CombineAt<kMaximum, kPlaces, 1>(t, place, channel, t.channels - channel);
  }
}

template <bool kMaximum>
void CombinePlaces(const Taps& t) {
  int64_t place = 0;
  for (; place + 4 <= t.places; place += 4) CombineChannels<kMaximum, 4>(t, place);
  for (; place < t.places; ++place) CombineChannels<kMaximum, 1>(t, place);
}

void CombineTaps(const Taps& t) { t.weights ? CombinePlaces<false>(t) : CombinePlaces<true>(t); }

}  // namespace
}  // namespace bitfold

// The passes over a vocabulary that sampling makes. ../sampling.h describes them.
#pragma once

#include "functions.h"
#include "sampling.h"

namespace bitfold {
namespace {

constexpr int kSampled = 4 * kRun;    // Masses from which a floor is estimated.
constexpr int kBisected = 16 * kRun;  // So few masses do not repay an estimate.

// Returns a whole run: `scores` itself, or a padded copy of it.
BITFOLD_INLINE const float* WholeRun(const float* scores, int64_t count, float padding,
                                     float (&copy)[kRun]) {
  if (count >= kRun) return scores;
  for (int i = 0; i < kRun; ++i) copy[i] = i < count ? scores[i] : padding;
  return copy;
}

bool RunMaxima(const float* scores, int64_t count, float* maxima) {
  F32 zeros[4] = {};  // Only a score that is not finite changes them.
  float copy[kRun];
  for (int64_t start = 0; start < count; start += kRun) {
    const float* run = WholeRun(scores + start, count - start, scores[start], copy);
    F32 best[4];
    for (F32& each : best) each = Splat(-__builtin_inff());
    for (int at = 0; at < kRun; at += 4 * kLanes) {
      BITFOLD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const F32 x = Load<F32>(run + at + i * kLanes);
        best[i] = Max(best[i], x), zeros[i] += x * 0.0f;
      }
    }
    *maxima++ = MaxOfLanes(Max(Max(best[0], best[1]), Max(best[2], best[3])))[0];
  }
  return SumOfLanes((zeros[0] + zeros[1]) + (zeros[2] + zeros[3])) == 0;
}

void MaskLogits(const float* logits, const uint32_t* allowed, int64_t count, float* scores) {
  U32 bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1u << lane;
  for (int64_t at = 0; at < count; at += kLanes) {
    const I32 is_allowed = (bits & (allowed[at >> 5] >> (at & 31))) != 0;
    Store(scores + at, is_allowed ? LoadFirst(logits + at, count - at) : Splat(-__builtin_inff()));
  }
}

float Exponentiate(const float* scores, int count, float best, float temperature, float* mass) {
  float copy[kRun];
  const float* run = WholeRun(scores, count, -__builtin_inff(), copy);
  const float scale = Max(kLog2E / temperature, __FLT_MIN__);  // -infinity * 0 would be NaN.
  F32 sum{};
  for (int at = 0; at < kRun; at += kLanes) {
    const F32 each = Exp2((Load<F32>(run + at) - best) * scale);
    Store(mass + at, each), sum += each;
  }
  return SumOfLanes(sum);
}

// What a mass adds to a total.
enum Worth { kOne, kItself };

template <Worth kWorth>
BITFOLD_INLINE F32 WorthIf(I32 is_counted, F32 mass) {
  return is_counted ? (kWorth == kOne ? Splat(1.0f) : mass) : F32{};
}

template <Worth kWorth>
float TotalFrom(const float* mass, int64_t count, float floor) {
  F32 sums[4] = {};
  for (int64_t at = 0; at < count; at += 4 * kLanes) {
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const F32 x = Load<F32>(mass + at + i * kLanes);
      sums[i] += WorthIf<kWorth>(x >= floor, x);
    }
  }
  return SumOfLanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The floor is known to lie in [low, high].
struct Bracket {
  float low = 0, high = 1;
};

// Bisects the floor's bits, which order as floats do when those are not negative.
template <Worth kWorth>
float Bisect(const float* mass, int64_t count, float enough, Bracket bracket = {}) {
  int32_t low = Load<int32_t>(&bracket.low), high = Load<int32_t>(&bracket.high);
  while (low < high) {
    const int32_t middle = high - (high - low) / 2;
    const bool is_enough = TotalFrom<kWorth>(mass, count, Load<float>(&middle)) >= enough;
    low = is_enough ? middle : low, high = is_enough ? high : middle - 1;
  }
  return Load<float>(&low);
}

// Brackets the floor with high probability, as Floyd and Rivest's selection (1975) does. A sample
// would miss the few heaviest masses, so it estimates what is `dropped`, and not what is kept.
template <Worth kWorth>
Bracket Estimate(const float* mass, int64_t count, float dropped, float* sample) {
  for (int i = 0; i < kSampled; ++i) sample[i] = mass[i * count / kSampled];
  const float kept = TotalFrom<kWorth>(sample, kSampled, 0) - dropped / count * kSampled;
  const float rank = TotalFrom<kOne>(sample, kSampled, Bisect<kWorth>(sample, kSampled, kept));
  const float margin = 8 + 3 * __builtin_sqrtf(rank * (1 - rank / kSampled));
  return {Bisect<kOne>(sample, kSampled, rank + margin),
          Bisect<kOne>(sample, kSampled, rank - margin)};
}

// One pass copies the masses near the floor, and the search goes on among those alone.
template <Worth kWorth>
float FindFloor(const float* mass, int64_t count, float total, float enough, float* spare) {
  if (count <= kBisected) return Bisect<kWorth>(mass, count, enough);
  const Bracket guess = Estimate<kWorth>(mass, count, total - enough, spare);
  const float low = Max(guess.low, __FLT_MIN__);  // Most masses may be 0.
  F32 heavier{};
  int64_t near = 0;
  for (int64_t at = 0; at < count; at += kLanes) {
    const F32 x = Load<F32>(mass + at);
    heavier += WorthIf<kWorth>(x > guess.high, x);
    near += StoreSelected(spare + near, (x >= low) & (x <= guess.high), x);
  }
  const float rest = enough - SumOfLanes(heavier);
  if (rest <= 0) return Bisect<kWorth>(mass, count, enough, {guess.high, 1});
  while (near % kRun) spare[near++] = 0;
  const float near_total = TotalFrom<kWorth>(spare, near, low);
  if (near_total < rest) return Bisect<kWorth>(mass, count, enough, {0, guess.low});
  if (near > count / 2) return Bisect<kWorth>(spare, near, rest, guess);
  return FindFloor<kWorth>(spare, near, kWorth == kOne ? near : near_total, rest, spare + near);
}

constexpr SamplingKernels kSamplingKernels = {
    RunMaxima, MaskLogits, Exponentiate, TotalFrom<kItself>, FindFloor<kOne>, FindFloor<kItself>,
};

}  // namespace
}  // namespace bitfold

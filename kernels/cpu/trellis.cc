// Rounds to trellis codes with GPTQ's feedback. bitfold/formats/trellis.py defines the codes.
#include <algorithm>
#include <cmath>

#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

// Four lanes are what every CPU has, and as many as there are subsets, or states to start from.
using Floats = float __attribute__((vector_size(16)));
using Bits = int32_t __attribute__((vector_size(16)));

// The nearest level of each subset. Levels are integers, so that changes only at halves.
class NearestLevels {
 public:
  struct Entry {
    Floats levels;
    Bits indices;
  };

  NearestLevels(const float* levels, int count) {
    Bits indices{0, 1, 2, 3};
    for (int half = 0; half < 4 * kReach; ++half) {
      for (int subset = 0; subset < 4; ++subset) {
        int i = indices[subset];
        while (i + 4 < count && half - 2 * kReach >= levels[i] + levels[i + 4]) i += 4;
        indices[subset] = i, entries_[half].levels[subset] = levels[i];
      }
      entries_[half].indices = indices;
    }
  }

  const Entry& To(float x) const {
    const float halves = 2 * std::min(kReach - 0.5f, std::max(-float(kReach), x));  // NaN is lost.
    return entries_[int(halves) - (halves < int(halves)) + 2 * kReach];
  }

 private:
  static constexpr int kReach = 64;
  Entry entries_[4 * kReach];
};

// Returns the bits of the best path around a ring, given each column's error in each subset.
int Viterbi(const Floats* errors, int unpadded) {
  constexpr float kNever = INFINITY;
  Floats totals[4];
  Bits paths[4] = {};
  for (int state = 0; state < 4; ++state)
    totals[state] = Floats{} + kNever, totals[state][state] = 0;
  for (int place = 0; place < kTile; ++place) {
    Floats next_totals[4];
    Bits next_paths[4];
    for (int state = 0; state < 4; ++state) {
      const int previous = state / 2, bit = state % 2;
      const Floats first = totals[previous] + errors[place][previous + 2 * bit];
      const Floats second = totals[2 + previous] + errors[place][previous + 2 * (1 - bit)];
      next_totals[state] = second < first ? second : first;
      next_paths[state] = (second < first ? paths[2 + previous] : paths[previous]) | bit << place;
    }
    std::copy_n(next_totals, 4, totals), std::copy_n(next_paths, 4, paths);
    if (place >= unpadded) totals[1] = totals[3] = Floats{} + kNever;
  }
  int best = 0;
  for (int state = 1; state < 4; ++state) {
    if (totals[state][state] < totals[best][best]) best = state;
  }
  return paths[best][best];
}

void RoundRing(const TrellisRounding& job, const NearestLevels& nearest, int64_t column) {
  for (int64_t channel = 0; channel < job.channels; ++channel) {
    const int64_t at = channel * job.columns + column;
    float targets[kTile];
    std::copy_n(job.targets + at, kTile, targets);
    for (int64_t earlier = 0; earlier < channel; ++earlier) {
      const float feed = job.feeds[channel * job.channels + earlier];
      const float* errors = job.errors + earlier * job.columns + column;
      for (int i = 0; i < kTile; ++i) targets[i] += feed * errors[i];
    }
    const NearestLevels::Entry* entries[kTile];
    Floats errors[kTile];
    int unpadded = 0;
    for (int i = 0; i < kTile; ++i) {
      const float scale = job.scales[at + i], x = scale != 0 ? targets[i] / scale : 0;
      const float cost = job.importance[column + i] * scale * scale;
      if (cost > 0) unpadded = i + 1;
      entries[i] = &nearest.To(x);
      const Floats error = x - entries[i]->levels;
      errors[i] = cost * (error * error);
    }
    const uint32_t path = Viterbi(errors, unpadded), twice = path << kTile | path;
    for (int i = 0; i < kTile; ++i) {
      const int before_that = twice >> (kTile + i - 2) & 1, previous = twice >> (kTile + i - 1) & 1;
      const int bit = path >> i & 1, subset = previous + 2 * (bit ^ before_that);
      const int half = job.level_count / 4, rest = entries[i]->indices[subset] / 4;
      job.codes[at + i] = i < unpadded ? bit * half + (rest ^ previous * (half - 1)) : 0;
      job.errors[at + i] = job.weights[at + i] - entries[i]->levels[subset] * job.scales[at + i];
    }
  }
}

}  // namespace

void RoundToTrellis(const TrellisRounding& job) {
  const NearestLevels nearest(job.levels, job.level_count);
  ParallelIf(job.channels * job.columns > 16384, job.columns / kTile,
             [&](int64_t begin, int64_t end) {
               for (int64_t ring = begin; ring < end; ++ring) RoundRing(job, nearest, ring * kTile);
             });
}

}  // namespace bitfold

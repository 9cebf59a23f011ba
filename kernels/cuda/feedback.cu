// Rounds channels in turn, each after it has taken up the errors of those before it. A thread block
// is one warp, and a lane is a column, so a half of it is a trellis's ring.
#include <cfloat>
#include <cmath>

#include "feedback.h"
#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kSubsets = 4, kStates = 4;

struct alignas(16) SubsetErrors {
  float of[kSubsets];
};

struct Scratch {
  SubsetErrors subset_errors[kWarp];
  LevelTable table;
  float feeds[kMaxFedChannels * kMaxFedChannels];
  float errors[kMaxFedChannels][kWarp];
};

struct Entry {
  float weight, target, scale, zero;
};

struct Choice {
  float code, level;
};

// Returns the index of the nearest of the levels `first`, `first + kStride`, ... below `kCount`.
template <int kCount, int kStride, bool kTiesGoUp>
BITFOLD_DEVICE int Nearest(const LevelTable& table, float x, int first) {
  int index = first;
  BITFOLD_UNROLL
  for (int step = kCount / 2; step >= kStride; step /= 2) {
    const float bound = table.bounds[index + step];
    if (kTiesGoUp ? x >= bound : x > bound) index += step;
  }
  return index;
}

// Returns the bits of the best path around this lane's ring. Each lane tries one start.
BITFOLD_DEVICE int Viterbi(const SubsetErrors* ring, uint32_t costly) {
  const int start = ThreadIndex() % kStates;
  float totals[kStates];
  int paths[kStates] = {};
  BITFOLD_UNROLL
  for (int state = 0; state < kStates; ++state) totals[state] = state == start ? 0 : INFINITY;
  BITFOLD_UNROLL
  for (int place = 0; place < kTile; ++place) {
    const SubsetErrors errors = ring[place];
    float next_totals[kStates];
    int next_paths[kStates];
    BITFOLD_UNROLL
    for (int state = 0; state < kStates; ++state) {
      const int previous = state / 2, bit = state % 2;
      const float first = totals[previous] + errors.of[previous + 2 * bit];
      const float second = totals[2 + previous] + errors.of[previous + 2 * (1 - bit)];
      next_totals[state] = bit && !(costly >> place) ? INFINITY : second < first ? second : first;
      next_paths[state] = (second < first ? paths[2 + previous] : paths[previous]) | bit << place;
    }
    BITFOLD_UNROLL
    for (int state = 0; state < kStates; ++state) {
      totals[state] = next_totals[state], paths[state] = next_paths[state];
    }
  }
  float total = totals[0];
  int path = paths[0];
  BITFOLD_UNROLL
  for (int state = 1; state < kStates; ++state) {  // A ring ends in the state that it started from.
    if (state == start) total = totals[state], path = paths[state];
  }
  BITFOLD_UNROLL
  for (int mask = 1; mask < kStates; mask *= 2) {  // The earlier start wins a tie.
    const float other = FromPartner(total, mask);
    const int other_path = FromLane(path, ThreadIndex() ^ mask);
    if (start & mask ? !(total < other) : other < total) total = other, path = other_path;
  }
  return path;
}

BITFOLD_DEVICE Choice OnBestPath(Scratch& scratch, float x, float cost) {
  const int lane = ThreadIndex(), place = lane % kTile, ring = lane - place;
  x = fabsf(x) <= FLT_MAX ? x : 0, cost = fabsf(cost) <= FLT_MAX ? cost : 0;
  int indices[kSubsets];
  BITFOLD_UNROLL
  for (int subset = 0; subset < kSubsets; ++subset) {
    indices[subset] = Nearest<kMaxLevels, kSubsets, true>(scratch.table, x, subset);
    const float error = x - scratch.table.levels[indices[subset]];
    scratch.subset_errors[lane].of[subset] = cost * (error * error);
  }
  // Columns that cost nothing at the end of a ring may be padding, whose code is 0.
  const uint32_t costly = Ballot(cost > 0) >> ring & 0xFFFF;
  Barrier();
  const uint32_t path = Viterbi(scratch.subset_errors + ring, costly), twice = path << kTile | path;
  Barrier();
  const int before_that = twice >> (kTile + place - 2) & 1, bit = path >> place & 1;
  const int chosen = (twice >> (kTile + place - 1) & 1) + 2 * (bit ^ before_that);
  int index = indices[0];
  BITFOLD_UNROLL
  for (int subset = 1; subset < kSubsets; ++subset) {
    if (subset == chosen) index = indices[subset];
  }
  const float code = scratch.table.codes[bit * kLevelTableSize / 2 + index];
  return {costly >> place ? code : 0, scratch.table.levels[index]};
}

BITFOLD_DEVICE Choice OnNearestLevel(const LevelTable& table, float x, float zero) {
  const int index = Nearest<kLevelTableSize, 1, false>(table, x + zero, 0);
  return {table.codes[index], table.levels[index] - zero};
}

BITFOLD_KERNEL(kWarp, 1) RoundInTurn(BITFOLD_ARGUMENT Feedback f) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(Shared());
  const int lane = ThreadIndex();
  for (int i = lane; i < kLevelTableSize; i += kWarp) {
    scratch.table.levels[i] = f.table->levels[i], scratch.table.bounds[i] = f.table->bounds[i];
    scratch.table.codes[i] = f.table->codes[i];
  }
  for (int i = lane; i < f.channels * f.channels; i += kWarp) scratch.feeds[i] = f.feeds[i];
  Barrier();

  // Lanes past the last column round zeros, since the warp's exchanges need all of them.
  const int64_t column = int64_t(BlockIndex()) * kWarp + lane;
  const bool is_real = column < f.columns;
  const auto read = [&](int channel) {
    if (!is_real || channel == f.channels) return Entry{};
    const int64_t at = channel * f.columns + column;
    return Entry{f.weights[at], f.targets[at], f.scales[at], f.zeros[at]};
  };
  const float importance = is_real ? f.importance[column] : 0;
  Entry next = read(0);
  for (int channel = 0; channel < f.channels; ++channel) {
    const Entry own = next;
    next = read(channel + 1);  // It arrives while this one is rounded.
    float shift = 0;
    for (int earlier = 0; earlier < channel; ++earlier) {
      shift += scratch.feeds[channel * f.channels + earlier] * scratch.errors[earlier][lane];
    }
    const float x = (own.target + shift) * (fabsf(own.scale) >= FLT_MIN ? 1 / own.scale : 0);
    const Choice choice = f.is_trellis
                              ? OnBestPath(scratch, x, importance * (own.scale * own.scale))
                              : OnNearestLevel(scratch.table, x, own.zero);
    const float error = own.weight - choice.level * own.scale;
    scratch.errors[channel][lane] = error;
    if (is_real) {
      f.codes[channel * f.columns + column] = int32_t(choice.code);
      f.errors[channel * f.columns + column] = error;
    }
  }
}

}  // namespace

void Run(const Feedback& f, Stream stream) {
  if (f.channels == 0 || f.columns == 0) return;
  Launch(RoundInTurn, {CeilDiv(f.columns, kWarp), kWarp, sizeof(Scratch)}, stream, f);
}

}  // namespace bitfold::cuda

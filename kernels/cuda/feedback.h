// GPTQ's inner loop. bitfold/ptq/feedback.py defines it, and formats/trellis.py a trellis's codes.
#pragma once

#include "ops.h"

namespace bitfold::cuda {

constexpr int kMaxFedChannels = 64;  // Their errors and feeds must fit in shared memory.
constexpr int kLevelTableSize = 256;

// A format's levels are data, so that formats share a program. No value in it is an index.
struct LevelTable {
  float levels[kLevelTableSize];  // Ascending.
  float bounds[kLevelTableSize];  // Halfway from the level below in its subset. NaN past the last.
  float codes[kLevelTableSize];   // For a trellis, those with the path's bit set start halfway.
};

struct Feedback {
  const float *weights, *targets, *scales;  // [channels, columns], like the results.
  const float* zeros;       // The same. They are subtracted from the levels, but not a trellis's.
  const float* importance;  // [columns]
  const float* feeds;       // [channels, channels]
  const LevelTable* table;
  int32_t* codes;
  float* errors;
  int64_t columns;
  int channels;
  bool is_trellis;
};

void Run(const Feedback& feedback, Stream stream);

}  // namespace bitfold::cuda

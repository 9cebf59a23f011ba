// Sampling, as bitfold/ops/sampling.py defines it. Like kernels.h, this file holds plain data only.
#pragma once

#include "../sampling_call.h"
#include "kernels.h"

namespace bitfold {

// A mass is a token's probability over that of the likeliest, and so lies in [0, 1]. Arrays of
// masses are padded with zeros to whole runs.
struct SamplingKernels {
  // Finds the largest of each run, and returns whether all the scores are finite.
  bool (*run_maxima)(const float* scores, int64_t count, float* maxima);
  // Copies logits, with -infinity where their bit is clear.
  void (*mask)(const float* logits, const uint32_t* allowed, int64_t count, float* scores);
  // Writes a run of masses, exp((score - best) / temperature), and returns their sum.
  float (*exponentiate)(const float* scores, int count, float best, float temperature, float* mass);
  // Sums the masses that are at least `floor`.
  float (*sum_from)(const float* mass, int64_t count, float floor);
  // Each returns the highest floor that keeps enough masses, by their count or by their sum.
  // `total` is that of all, and `spare` has room for `count` floats and four more runs.
  float (*floor_by_count)(const float* mass, int64_t count, float total, float enough,
                          float* spare);
  float (*floor_by_sum)(const float* mass, int64_t count, float total, float enough, float* spare);
};

// Throws std::bad_alloc if scratch memory runs out.
void Sample(const Kernels& kernels, const Sampling& sampling);

}  // namespace bitfold

// A call of sampling, as bitfold/ops/sampling.py defines it, on any device. Plain data only.
#pragma once

#include <cstdint>

namespace bitfold {

constexpr int32_t kNotFinite = -2, kNoneAllowed = -3;  // In place of a token.

// The vocabulary is cut into runs. A run's largest score often shows that it can be skipped.
constexpr int kRun = 256;

struct SamplingSettings {
  float temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
};

struct Sampling {
  int64_t rows, vocabulary, history_rows, capacity, bans, prefix_length, top;
  const float* logits;  // [rows, vocabulary]

  // The fields of `Rows`.
  const SamplingSettings* settings;
  const float* draws;
  const int32_t *sequences, *lengths, *prompt_lengths;
  const uint8_t* wants_logprobs;
  const uint32_t* allowed;

  const int32_t* history;  // [history_rows, capacity]

  // The fields of `Bans`.
  const int32_t *banned, *prefixes;
  const uint8_t* first_only;

  // The fields of `Picked`.
  int32_t *tokens, *ids;
  float* logprobs;
};

}  // namespace bitfold

// Sampling on a GPU. One launch scores all runs of the vocabulary, and a second picks each token.
#pragma once

#include "../sampling_call.h"
#include "ops.h"
#include "ranked.h"

namespace bitfold::cuda {

constexpr int kRunShare = kRun / kWarp;  // A warp takes a run, and each lane so many of its tokens.

// A score is a logit after the mask, the bans and the penalties. Greedy decoding reads only these.
struct RunSummary {
  Ranked top_logit, top_score;
  float total;  // Of exp(logit - top_logit), or NaN unless all the logits are finite.
  float kept;   // The sum of the masses that pass the filters.
};

struct Sampler : Sampling {
  int runs;
  float* scores;          // [rows, runs, kRun], for the rows that draw at random.
  RunSummary* summaries;  // [rows, runs]
};

void ScoreRuns(const Sampler& sampler, Stream stream);
void PickTokens(const Sampler& sampler, Stream stream);

}  // namespace bitfold::cuda

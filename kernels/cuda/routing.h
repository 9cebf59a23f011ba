// Routing tokens to experts, as bitfold/ops/routing.py defines it.
#pragma once

#include "ops.h"

namespace bitfold::cuda {

struct ExpertChoice {
  const float* logits;  // [tokens, experts]
  const float* bias;    // [experts], or null.
  int32_t* ids;         // [tokens, chosen], like the next.
  float* weights;
  int tokens, experts, chosen;
  bool normalized;
};

// A pick is one of a token's `chosen` experts. Picks are numbered token by token.
struct PickGrouping {
  const int32_t* ids;             // [picks]. One that is out of range is clamped.
  int32_t* places;                // Of each pick, once they are grouped by expert.
  int32_t *token_at, *expert_at;  // [places]
  int32_t* sizes;                 // [experts]
  int picks, experts, chosen;
};

void Run(const ExpertChoice& choice, Stream stream);
void Run(const PickGrouping& grouping, Stream stream);

}  // namespace bitfold::cuda

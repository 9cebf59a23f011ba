// Routing tokens to experts, as bitfold/ops/routing.py defines it.
#pragma once

#include "kernels.h"

namespace bitfold {

// A pick is one of a token's `chosen` experts. Picks are numbered token by token.
struct Router {
  const float* x;     // [tokens, depth]
  const float* w;     // [depth, experts]
  const float* bias;  // [experts], or null.
  int32_t* ids;       // [tokens, chosen], like the next two.
  float* weights;
  int32_t* places;                // Of each pick, once they are grouped by expert.
  int32_t *token_at, *expert_at;  // [places]
  int32_t* sizes;                 // [experts]
  int64_t tokens, depth, experts, chosen;
  bool normalized;
};

void Route(const Kernels& kernels, const Router& router);

struct RowSums {
  const float* x;          // [rows, width]
  const int32_t* indices;  // [sums, terms]. One that is out of range is clamped.
  const float* weights;    // [sums, terms], or null for ones.
  float* y;                // [sums, width]
  int64_t rows, width, sums, terms;
};

void SumRows(const RowSums& job);

}  // namespace bitfold

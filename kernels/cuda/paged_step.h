// Paged attention on a GPU is two launches. The first writes the cache, rounds the queries and
// deals the tokens into tiles. The second attends, on the tensor cores. For a pool of codes, a
// third undoes the rotation of the results.
#pragma once

#include "../paged_attention.h"
#include "ops.h"

namespace bitfold::cuda {

// bitfold/ops/backends/native_paged.py sizes the scratch memory by these.
constexpr int kTileRows = 128;                  // A row is one query head of one token.
constexpr int kMinSlice = 64, kMaxSlice = 128;  // Features that a thread block takes at once.
constexpr int kRecordExtra = 4;   // The floats of a partial result beside its weighted sums.
constexpr int kFloat32Terms = 3;  // A float32 is the sum of this many bfloat16 terms.

constexpr float kLog2E = 1.44269504088896341f;

// Consecutive tokens of one sequence. With the query heads of a key head, they fit `kTileRows`.
struct alignas(16) TokenTile {
  int32_t begin, end;          // Among the step's tokens. An unused tile is empty.
  int32_t sequence, position;  // Of the first token.
};

struct PagedStep : PagedAttention {
  uint16_t* queries;  // [tokens, heads, terms, padded]: scaled so that scores are powers of 2.
  TokenTile* tiles;   // [tokens]
  int32_t* arrivals;  // [tokens, heads, padded / kMinSlice]: counts the finished splits.
  float* partials;    // [max_splits, tokens, heads, padded / kMinSlice, kMinSlice + kRecordExtra]
  int padded;         // The size of a head in whole slices.
  int max_splits;
  int group;          // Query heads for each key head.
  int tile_tokens;    // No tile crosses a multiple of this.
  float norm_offset;  // Is added to each weight of the norms.
};

void Prepare(const PagedStep& step, Stream stream);
void Attend(const PagedStep& step, Stream stream);
void Unrotate(const PagedStep& step, Stream stream);

}  // namespace bitfold::cuda

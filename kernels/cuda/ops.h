// The operations that run on a GPU. Pointers are to its memory, and nothing here knows of XLA.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "../weight.h"

struct CUstream_st;

namespace bitfold::cuda {

using Stream = CUstream_st*;

enum class Float { kBfloat16, kFloat16, kFloat32 };

constexpr int kWarp = 32;
constexpr int kMaxSearchDepth = 1024;  // A warp's vectors must fit in shared memory.

struct Limits {
  int processors, shared_bytes;
};

struct Grid {
  int64_t blocks;
  int threads, shared_bytes;

  unsigned CheckedBlocks() const {
    if (blocks > INT32_MAX) throw std::invalid_argument("the operands are too large for one call");
    return blocks;
  }
};

// bitfold/ops/backends/cuda_nearest.py makes the directions and terms, and says why they bound
// costs.
struct Search {
  const float *x, *codes;                          // [rows or size, groups, depth]
  const uint16_t *x_directions, *code_directions;  // float16 [rows or size, groups, padded]
  const float* x_terms;                            // [rows, groups, 2]: length, slack.
  const float* code_terms;                         // [size, groups, 4]: high, low, reach, unused.
  int32_t* ids;                                    // [rows, groups]
  float* costs;
  int64_t rows, size, groups;
  int depth, padded;
  float error;  // Of a product of two directions.
  bool dot;
};

void Run(const Search& search, Stream stream);

}  // namespace bitfold::cuda

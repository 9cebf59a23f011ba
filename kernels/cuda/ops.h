// The operations that run on a GPU. Pointers are to its memory, and nothing here knows of XLA.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "../weight.h"

struct CUstream_st;

namespace bitfold::cuda {

using Stream = CUstream_st*;

enum class Half { kBfloat16, kFloat16 };

constexpr int kWarp = 32;
constexpr int kMaxBlocks = 1 << 16;    // In a matrix's depth. See `Plan::group_ratio`.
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

// Each entry multiplies its rows by `count` columns of the weight, from `first[entry]` on.
struct Matmul {
  Weight weight;
  const uint16_t* x;      // [all rows, weight.blocks * kBlock], with zeros past the depth.
  const int32_t* first;   // [entries]
  const int32_t* bounds;  // [entries + 1], among the `rows`. If null, each entry has that many.
  float* y;               // [all rows, count]
  int64_t entries, rows, count;
  Half type;
  bool whole_levels;  // A table's levels count as whole units, as they do for int8 activations.
};

// Multiplies activations by gains, rotates them if asked, and rounds them to bfloat16.
struct Rotation {
  const void* x;          // [rows, depth]
  const uint16_t* gains;  // float16 [rows / rows_per_gain, depth]
  uint16_t* y;            // [rows, padded], with zeros past the depth.
  int64_t rows, rows_per_gain, depth, padded;
  bool is_float32, rotated;
  Half type;  // Of x, unless it is float32.
};

// bitfold/ops/backends/cuda.py makes the directions and terms, and says why they bound costs.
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

void Run(const Matmul& matmul, Stream stream);
void Run(const Rotation& rotation, Stream stream);
void Run(const Search& search, Stream stream);

}  // namespace bitfold::cuda

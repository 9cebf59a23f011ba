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
constexpr int kMaxBlocks = 1 << 16;    // In a matrix's depth. Offsets in a thread block fit in int.
constexpr int kMostSiblings = 4;       // Weights in a launch, whose arguments may take 4 KiB.
constexpr int kMostRawRows = 8;        // Every thread block rotates them again.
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
struct Product {
  Weight weight;
  const void* x;         // [all rows, width], with zeros past the depth.
  const int32_t* first;  // [entries]
  void* y;               // [all rows, count]
  int64_t count;
  int width;
  Float x_type, y_type;
};

struct Matmul {
  Product products[kMostSiblings];
  const int32_t* bounds;  // [entries + 1], among the `rows`. If null, each entry has that many.
  int64_t entries, rows;
  int siblings, depth;
  Float type;  // That the tensor cores multiply.
  // Raw activations are scaled, rotated and rounded to bfloat16 on their way. Others must be of
  // that type already, in whole blocks.
  bool is_raw;
  bool whole_levels;  // A table's levels count as whole units, as they do for int8 activations.
};

// One weight's channel scales, and the activations that it is to multiply.
struct Basis {
  const uint16_t* gains;  // float16 [rows / rows_per_gain, depth]
  uint16_t* y;            // bfloat16 [rows, padded], with zeros past the depth.
  int64_t rows_per_gain;
  bool rotated;
};

struct Rotation {
  Basis bases[kMostSiblings];
  const void* x;  // [rows, depth]
  int64_t rows, depth, padded;
  int siblings;
  Float type;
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

void Run(const Matmul& matmul, Stream stream);
void Run(const Rotation& rotation, Stream stream);
void Run(const Search& search, Stream stream);

}  // namespace bitfold::cuda

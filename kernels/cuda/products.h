// Products with packed weights, as the handlers ask for them.
#pragma once

#include "../steps.h"
#include "ops.h"

namespace bitfold::cuda {

constexpr int kStrip = 2 * kTile;  // Columns that a warp multiplies together.
constexpr int kChunkBlocks = 8;    // That a warp rounds, or multiplies, together.
constexpr int kChunk = kChunkBlocks * kBlock;
constexpr int kMostSiblings = 4;          // Weights in a launch, whose arguments may take 4 KiB.
constexpr int kMostDepth = 1 << 20;       // For `Matrix::group_reciprocal`.
constexpr int kMostRaggedRows = 1 << 25;  // A warp adds up 32 sizes in an int.

struct Floats {
  const void* data;
  Float type;

  constexpr bool operator!() const { return !data; }
};
using Norm = NormOf<Floats>;
using Epilogue = EpilogueOf<Floats>;

// The formats that take different instructions to unpack. See levels.h.
enum class Codec {
  kInt2,
  kInt3,
  kInt4,
  kInt5,
  kInt6,
  kInt7,
  kInt8,
  kInt2Zeros,
  kInt3Zeros,
  kInt4Zeros,
  kInt5Zeros,
  kInt6Zeros,
  kInt7Zeros,
  kInt8Zeros,
  kInt6Halves,
  kTable,
  kMxfp4,
  kNvfp4,
  kTrellis2,
  kTrellis3,
  kTrellis4,
  kTrellis5,
};

struct Table {
  uint32_t words[8];
  uint32_t low_bits = 0x7F7F7F7F;  // As a constant, it would be moved to a register for each use.
};

// A `Weight` in the terms that its kernels need.
struct Matrix {
  const uint8_t *codes, *scales, *zeros;
  const uint16_t* gains;  // float16 [matrices, `Rows::width`]
  const float* matrix_scales;
  int tiles, matrix_tiles, blocks, chunks, groups;
  uint32_t group_reciprocal;  // 2**31 over the blocks in a group, rounded up.
  Table table;
  float unit;  // What a 1 stands for in an unpacked byte.
  Codec codec;
  bool rotated, float_zeros;
  bool is_interleaved;   // As `Interleaved` in levels.h orders a block.
  bool has_long_groups;  // No group ends inside half a chunk.
};

Matrix MatrixOf(const Weight& weight);

// For each entry, `count` columns of a weight.
struct Span {
  Matrix weight;
  const int32_t* first;  // [entries]. Null stands for zeros.
  int count;
};

// The activations, in consecutive runs of rows. Each run has its entry in a span.
struct Rows {
  Floats x;  // [count, width]
  int count, depth;
  int width;  // The depth, padded with zeros to a multiple of 4. So are a norm's arrays.
  int entries;
  const int32_t* sizes;  // [entries], or null if the runs are equally long.
  Rounding rounding;
  bool has_norm;
  Norm norm;
};

// A chunk of a row of activations. Lane 4g + t takes `codes[4g + t]`, of the block g.
struct alignas(16) Rounded {
  uint32_t codes[kWarp][2];
  struct {
    float scales[2];
    float sums[2];            // Of the rounded values, for zero points.
  } pairs[kChunkBlocks / 2];  // Of blocks.
};

struct Product {
  Span span;
  Epilogue epilogue;
  void* y;  // [rows, count]
  Float type;
};

struct Matmul {
  Rows rows;
  Product products[kMostSiblings];
  int siblings;
  bool is_gated;  // There are two siblings, and the first one's `y` is the product of both.
};

// Takes one launch, which reads the weights again for each row.
void MultiplyByRow(const Matmul& matmul, Stream stream);

// The memory between the three launches of `MultiplyByTile`.
struct Scratch {
  Rounded* rounded;  // [siblings, rows, chunks]
  float* sums;       // [most_splits, rows, the siblings' `WindowOf`]
  int most_splits;
};

void MultiplyByTile(const Matmul& matmul, const Scratch& scratch, Stream stream);

// The columns of the whole strips that cover a span, wherever it starts.
inline int WindowOf(const Span& span) {
  return (int64_t(span.count) + (span.first ? kTile - 1 : 0) + kStrip - 1) / kStrip * kStrip;
}

// The operands of XLA's product are int8 with `scales`, and otherwise of a 16-bit `type`.
struct Operand {
  void* data;
  float* scales;
  Float type;
};

// Normalizes, scales and rotates the rows of one entry, into [rows, whole blocks]. As int8, they
// have a scale each, and are in the order of `Rounded`.
void Prepare(const Rows& rows, const Span& span, const Operand& prepared, Stream stream);

// Unpacks the span's window. As int8, it is [window, whole blocks] in the order of `Rounded`, with
// a scale for each column. Otherwise it is [whole blocks, window].
void Unpack(const Span& span, const Operand& unpacked, Stream stream);

}  // namespace bitfold::cuda

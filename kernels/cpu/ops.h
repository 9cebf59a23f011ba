// The operations, spread over the thread pool. Callers have checked the shapes; indices that
// arrive as data are checked here. They throw std::bad_alloc if scratch memory runs out.
#pragma once

#include <vector>

#include "kernels.h"
#include "windows.h"

namespace bitfold {

// For each batch entry, `count` columns of a weight from `first[entry]`, and their results. Of two
// spans, the second may be a gate, which multiplies the first one's results where they are.
struct Span {
  Weight weight;
  const int32_t* first;  // Null stands for zeros.
  int64_t count;
  float* y;  // [rows, count]
  Epilogue epilogue;
  bool is_gate = false;
};

struct Activations {
  const float* x;  // [rows, depth], or with `windows` the images whose patches are the rows.
  int64_t rows, depth;
  int64_t batch;         // The rows are cut into this many runs...
  const int32_t* sizes;  // ...of these lengths, or of equal ones if null.
  Rounding rounding;
  const Windows* windows = nullptr;
  bool channels_first = false;  // A patch is [channels, taps], and not [taps, channels].
  const Norm* norm = nullptr;   // Of each row, if there are no windows. Its x and y are ignored.
};

void Matmul(const Kernels& kernels, const Activations& in, const std::vector<Span>& spans);

struct Link {
  Activations in;
  std::vector<Span> spans;
};

// Each link multiplies the one result of the link before it, which is not stored as floats if it
// has many rows. So only the first has an `x`, and only the last a `y`. None has runs.
void MatmulChain(const Kernels& kernels, std::vector<Link>& links);

struct Depthwise {
  const float* x;  // [images, pixels, channels]
  float* y;        // [images, places, channels]
  int64_t images;
  Windows windows;
  Epilogue epilogue;
};

// `weights` is [taps, channels]. If it is null, each window gives its maximum.
void Convolve(const Kernels& kernels, const Depthwise& depthwise, const float* weights);
void Convolve(const Kernels& kernels, const Depthwise& depthwise, const Weight& weight);

// Unpacks `count` columns into `out`, [count, depth]. An id out of range gives zeros.
void Lookup(const Kernels& kernels, const Weight& weight, const int32_t* ids, int64_t count,
            int64_t depth, float* out);

void Attend(const Kernels& kernels, const Attention& attention);
void AttendPaged(const Kernels& kernels, const PagedAttention& step);

void RunDeltaRule(const Kernels& kernels, const DeltaRule& rule);

struct CodeSearch {
  const float* x;      // [rows, groups, depth]
  const float* codes;  // [count, groups, depth]
  int32_t* ids;        // [rows, groups], like the next.
  float* costs;
  int64_t rows, count, groups, depth;
  bool by_dot;
};

void Nearest(const Kernels& kernels, const CodeSearch& search);

// Adds to the upper triangle of `sums` [channels, channels] each row of `x` times itself. It runs
// on the caller's thread, and rounds each channel to int8.
void AddOuterProducts(const Kernels& kernels, const float* x, int64_t rows, int64_t channels,
                      float* sums);
void CopyUpperTriangleDown(const Kernels& kernels, float* matrix, int64_t size);

// As `_round_to_trellis` in bitfold/ptq/gptq.py. The columns are whole tiles.
struct TrellisRounding {
  const float *weights, *targets, *scales;  // [channels, columns], like the results.
  const float* importance;                  // [columns]
  const float* feeds;                       // [channels, channels]
  int32_t* codes;
  float* errors;
  int64_t channels, columns;
  const float* levels;
  int level_count;
};

void RoundToTrellis(const TrellisRounding& job);

// The gains of the matrix that holds a column.
inline const uint16_t* GainsOf(const Weight& weight, int64_t column, int64_t depth) {
  return weight.gains + column / kTile / weight.matrix_tiles * depth;
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace bitfold

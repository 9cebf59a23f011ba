// What the threaded operations ask of one instruction set.
//
// Every target's code includes this file, so it holds plain data only: the linker could resolve
// an inline function to a copy that was compiled for instructions this CPU lacks.
#pragma once

#include <cstdint>

#include "../paged_attention.h"
#include "../steps.h"
#include "../weight.h"

namespace bitfold {

constexpr int kMaxParts = 16;             // Into which one query's keys are cut.
constexpr int kMaxEdits = 12;             // Of attention's scores.
constexpr int kUnpackedStretch = 256;     // The longest short of a row. Unpacking never cuts one.
constexpr int kWholeStretch = 1 << 15;    // Stands for all of a row. A longer sum could overflow.
constexpr int kMaxSearchDepth = 1 << 16;  // Beyond it, the screen's error could overflow.
constexpr int kWidestStrip = 64;          // Columns of the delta rule's state that run together.

// A stretch is the activations whose products are summed as integers before scales are applied.
// Times a weight's zero point, its negated sum corrects a sum over unsigned codes.
struct RoundedBlock {
  int8_t codes[kBlock];
  float scale;
  union {
    int32_t negated_sum;        // Of the stretch that starts here.
    int16_t negated_halves[2];  // If a stretch is half a block.
  };
};

using Affine = AffineOf<const float*>;
using Epilogue = EpilogueOf<const float*>;

// A depthwise convolution, or a maximum, at some consecutive places.
struct Taps {
  const float* const* pixels;  // [places, taps], each of `channels` floats.
  const float* weights;        // [taps, channels], or null for the maximum.
  const Epilogue* epilogue;
  float* y;  // [all places, channels], in which these start at `first`.
  int64_t first, places, taps, channels;
};

// Some rows of activations times columns [first, first + count) of a weight.
struct Product {
  const Weight* weight;
  // `RoundedBlock`s [rows, blocks], or what a matrix unit has arranged them into. With no stretch
  // they are floats [rows, blocks * kBlock].
  const void* x;
  float* y;           // [rows, count]
  Epilogue epilogue;  // Its arrays start at the same row.
  int64_t rows, first, count;
  int stretch;
  // If so, `x` is [taps, rows] and points to each pixel's blocks, which are one stretch.
  bool is_listed = false;
};

// Instructions that multiply small matrices of bytes. They give the same results as vectors do.
struct MatrixUnit {
  int group_rows;       // That are arranged together.
  int fewest_rows;      // That repay unpacking a weight.
  int64_t cache_bytes;  // Of activations, that stay in L2 as weights stream by.

  int64_t (*group_bytes)(int64_t blocks, int stretch);
  int64_t (*scratch_bytes)(int64_t blocks, int stretch);  // That `multiply` needs.
  // Arranges up to `group_rows` rows.
  void (*arrange)(const RoundedBlock* x, int rows, int64_t blocks, int stretch, char* group);
  // As `Kernels::multiply`.
  void (*multiply)(const Product& product, int64_t begin, int64_t end, char* scratch);
};

struct Norm : NormOf<const float*> {
  const float* x;  // [rows, depth], like `y`.
  float* y;
  int64_t rows, depth;
};

// An array that broadcasts to [batch, heads, queries, keys]. Its keys are adjacent.
struct OverScores {
  const void* data;  // Null if there is none.
  int64_t batch_stride, head_stride, query_stride;
};

// A step between the scores and their softmax, as bitfold/ops/scores.py defines it.
struct ScoreEdit {
  enum Kind { kScale, kTanh, kRound, kAdd, kMultiply, kMask, kDrop, kKinds } kind;
  float constant;      // The factor, the bits of mantissa to keep, or the score of a masked key.
  OverScores operand;  // Floats, or bytes that are 0 where masked.
};

struct Attention {
  const float* q;                        // [batch, queries, heads, size]
  const void *k, *v;                     // [batch, keys, key_heads, size]
  const float *key_scale, *value_scale;  // [batch, keys, key_heads], for an int8 cache.
  const int32_t* key_range;              // [batch, queries, 2]
  float* out;                            // Shaped as q.
  ScoreEdit edits[kMaxEdits];
  int edit_count;
  OverScores mask;     // Is applied after the edits...
  float masked_score;  // ...and puts this in place of a score.
  OverScores kept;     // Where it is 0, a weight is dropped after the softmax.
  float empty;         // The result of a query whose scores are all -infinity.
  int64_t batch, queries, keys, heads, key_heads, size;
  CacheType type;
  float scale;
  bool rounds;         // Whether the products of many queries may be rounded to 16 bits.
  const float* sinks;  // Null, or [batch, heads]: one more score, of a key whose value is 0.
  // Null, or the page of each `kPage` keys of a single sequence. `k` and `v`, like their scales,
  // then point into one pool: [pages, key_heads, 2, kPage, size].
  const int32_t* table;
  int64_t pages;
  // Null, or those of a pool of codes. The keys' come first, as they do in the pool.
  const float* shares;
  const uint16_t* centres;
};

// As bitfold/ops/delta_rule.py defines it.
struct DeltaRule {
  const float* state;         // [batch, heads, keys, values]
  const float *q, *k;         // [batch, tokens, heads, keys]
  const float* v;             // [batch, tokens, heads, values], like `y`.
  const float *decay, *beta;  // [batch, tokens, heads]
  float *y, *new_state;       // The latter may be `state`.
  int64_t batch, tokens, heads, keys, values;
};

struct Interval {
  int64_t begin, end;
};

// The largest score of one query head over some keys, and the sum of exp(score - max).
struct PartialSoftmax {
  float max, sum;
};

// One group's codes, as `prepare_codes` arranges them.
struct Codebook {
  float* exact;         // [tiles, depth, kTile]
  int32_t* rounded;     // [tiles, pairs, kTile], each two int16.
  float* factors;       // [tiles * kTile], like the next. A cost is at least...
  float* floors;        // ...floor - factor * rounded product * the row's length, plus its square.
  const float* centre;  // [depth], the origin of all that is rounded.
  int64_t tiles, depth, pairs;
  bool by_dot;
};

// At most `search_rows` vectors, which lie `stride` vectors apart, as their results do.
struct Queries {
  const float* x;
  int32_t* ids;
  float* costs;
  int64_t count, stride;
  int32_t* rounded;  // Scratch: [pairs, search_rows]
  float* bounds;     // Scratch: [tiles, search_rows]
};

struct SamplingKernels;
struct Router;

struct Kernels {
  const char* name;
  int lanes;            // Floats in a vector.
  int query_tile;       // The (query, head) pairs in a tile of `attend_tiles`.
  int longest_stretch;  // That `multiply` takes.
  int search_rows;      // That `search` takes at once.
  bool lists_pixels;    // Whether `multiply` takes a product that `is_listed`.

  // Multiplies one row by float16 gains. `out` may be `x`.
  void (*scale_row)(const float* x, const uint16_t* gains, int64_t depth, float* out);
  void (*rotate_row)(float* x, int64_t depth);
  // Both of those.
  void (*scale_and_rotate_row)(const float* x, const uint16_t* gains, int64_t depth, float* out);
  // Rounds each row of `depth` activations into ceil(depth / kBlock) blocks.
  void (*round_rows)(const float* x, int64_t rows, int64_t depth, Rounding rounding, int stretch,
                     RoundedBlock* out);
  // Computes the part of a product that lies in tiles [begin, end) of its weight.
  void (*multiply)(const Product& product, int64_t begin, int64_t end);
  void (*combine_taps)(const Taps& taps);
  void (*normalize_rows)(const Norm& norm, int64_t begin, int64_t end);
  // Writes `x` [rows, columns] to `out` [columns, rows].
  void (*transpose)(const float* x, int64_t rows, int64_t columns, float* out);
  // Unpacks the first `depth` weights of one column, as they are stored.
  void (*unpack_column)(const Weight& weight, int64_t column, int64_t depth, float* out);
  // The scratch that `attend_tiles` needs for so many tiles.
  int64_t (*attention_bytes)(int64_t size, int64_t tiles);
  // Finishes some tiles of the (query, head) pairs that share a key head.
  void (*attend_tiles)(const Attention& a, int64_t batch, int64_t key_head, Interval tiles,
                       char* scratch);
  // Attends the heads of one query that share some key heads, over a part of its keys. Fills
  // `softmaxes` [those heads] and `sums` [those heads, size]. `size` must be a multiple of `lanes`.
  void (*attend_keys)(const Attention& a, int64_t batch, int64_t query, Interval keys,
                      Interval key_heads, PartialSoftmax* softmaxes, float* sums);
  // Finishes those heads, from the results of consecutive parts.
  void (*merge_parts)(const Attention& a, int64_t batch, int64_t query, int64_t parts,
                      Interval key_heads, const PartialSoftmax* softmaxes, const float* sums);
  // Puts a token's queries, normed and rotated, where its result will go. Writes its keys and
  // values at `slot` of the pool, unless that is negative.
  void (*prepare_token)(const PagedAttention& step, int64_t token, int64_t slot);
  // Fills one tile of `book` from `count` codes that lie `stride` floats apart.
  void (*prepare_codes)(const Codebook& book, const float* codes, int64_t stride, int64_t count,
                        int64_t tile);
  void (*search)(const Codebook& book, const Queries& queries);
  // Runs one head over one token or more. For more, `strip` is scratch: [keys, kWidestStrip].
  void (*run_delta_head)(const DeltaRule& rule, int64_t batch, int64_t head, float* strip);
  const SamplingKernels* sampling;
  // Writes to `logits` [tokens, experts] some tokens' sums over a part of the depth.
  void (*score_experts)(const Router& router, Interval tokens, Interval depth, float* logits);

  // Copies `count` runs of `length` floats, which start some steps apart.
  void (*copy_runs)(const float* from, int64_t from_step, float* to, int64_t to_step, int64_t count,
                    int64_t length);

  const MatrixUnit* matrix_unit = nullptr;  // For products with many rows.
};

}  // namespace bitfold

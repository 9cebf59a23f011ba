// One layer's attention in one step of the engine, on any device. Plain data only: see
// cpu/kernels.h.
#pragma once

#include <cstdint>

namespace bitfold {

constexpr int kMaxHead = 512;  // Attention keeps whole heads on the stack, or in registers.
constexpr int kPage = 32;      // Keys that attention takes at once, and in a page.

enum class CacheType { kF32, kF16, kBf16, kInt8, kInt4 };

// As bitfold/ops/paged_attention.py defines it.
struct PagedAttention {
  const float* q;      // [tokens, heads, size], like `out`.
  const float *k, *v;  // [tokens, key_heads, size], or null if the pool is only read.
  float* out;
  void* pool;  // [pages, key_heads, 2, kPage, size]
  // Only a pool of codes has these: see cache_codes.h.
  float *scales, *shares;  // [pages, key_heads, 2, kPage]
  uint16_t* centres;       // bfloat16 [pages, key_heads, 2, size]
  CacheType type;
  const int32_t* table;                  // [sequence_count, table_width]
  const int32_t* prompt_lengths;         // [sequence_count]
  const int32_t *sequences, *positions;  // [tokens]
  const float *cos, *sin;                // [tokens, pairs]
  const float *query_norm, *key_norm;    // Null, or [size].
  const float* sinks;                    // Null, or [heads].
  const float* bias;  // Null, or [tokens, heads, table_width * kPage]. Only a CPU takes one.
  int64_t tokens, heads, key_heads, size, pairs, pages, sequence_count, table_width, window;
  float scale, epsilon;
  bool rounds;  // Whether a CPU may round the products of a prompt's tokens to 16 bits.
};

}  // namespace bitfold

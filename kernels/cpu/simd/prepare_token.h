// What paged attention does to a token before it attends: norms of heads, RoPE and the cache write.
#pragma once

#include "cache_codes.h"

namespace bitfold {
namespace {

BITFOLD_INLINE void NormalizeHead(const float* x, const float* weights, int64_t size, float epsilon,
                                  float* out) {
  F32 squares{};
  for (int64_t at = 0; at < size; at += kLanes) {
    const F32 values = LoadFirst(x + at, size - at);
    squares += values * values;
  }
  const float power = SumOfLanes(squares) / size;
  // Squares that overflow would give zeros, which later steps could not tell from a result.
  const float factor =
      power < __builtin_inff() ? 1 / __builtin_sqrtf(power + epsilon) : __builtin_nanf("");
  for (int64_t at = 0; at < size; at += kLanes) {
    const int64_t left = size - at;
    StoreFirst(out + at, left, LoadFirst(x + at, left) * factor * LoadFirst(weights + at, left));
  }
}

// Applies the norm, if there are `weights`, and then RoPE.
void PrepareHead(const PagedAttention& step, int64_t token, const float* x, const float* weights,
                 float* out) {
  const int64_t size = step.size, pairs = step.pairs;
  if (weights) NormalizeHead(x, weights, size, step.epsilon, out), x = out;
  const float *cosines = step.cos + token * pairs, *sines = step.sin + token * pairs;
  for (int64_t at = 0; at < pairs; at += kLanes) {
    const int64_t left = pairs - at;
    const F32 a = LoadFirst(x + at, left), b = LoadFirst(x + pairs + at, left);
    const F32 cos = LoadFirst(cosines + at, left), sin = LoadFirst(sines + at, left);
    StoreFirst(out + at, left, a * cos - b * sin);
    StoreFirst(out + pairs + at, left, b * cos + a * sin);
  }
  for (int64_t at = 2 * pairs; at < size; at += kLanes) {
    StoreFirst(out + at, size - at, LoadFirst(x + at, size - at));
  }
}

template <typename T>
void WriteVector(const PagedAttention& step, const float* x, int64_t slot) {
  const int64_t size = step.size;
  if constexpr (sizeof(T) == 1) {
    if (step.type == CacheType::kInt4) return WriteCodes<Nibbles>(step, x, size, slot);
    // With a size that the compiler knows, a head stays in registers.
    if (size == 64) return WriteCodes<int8_t>(step, x, 64, slot);
    if (size == 128) return WriteCodes<int8_t>(step, x, 128, slot);
    WriteCodes<int8_t>(step, x, size, slot);
  } else {
    T* to = static_cast<T*>(step.pool) + slot * size;
    for (int64_t at = 0; at < size; at += kLanes) {
      StoreFirstCached(to + at, size - at, LoadFirst(x + at, size - at));
    }
  }
}

void PrepareToken(const PagedAttention& step, int64_t token, int64_t slot) {
  // The writes come first, so that the queries' arithmetic hides their cache misses.
  for (int64_t head = 0; slot >= 0 && head < step.key_heads; ++head, slot += 2 * kPage) {
    const int64_t at = (token * step.key_heads + head) * step.size;
    alignas(64) float key[kMaxHead];
    PrepareHead(step, token, step.k + at, step.key_norm, key);
    WithCacheType(step.type, [&](auto element) {
      WriteVector<decltype(element)>(step, key, slot);
      WriteVector<decltype(element)>(step, step.v + at, slot + kPage);
    });
  }
  for (int64_t head = 0; head < step.heads; ++head) {
    const int64_t at = (token * step.heads + head) * step.size;
    PrepareHead(step, token, step.q + at, step.query_norm, step.out + at);
    if (step.centres) RotateHead(step.out + at, step.size, step.out + at);
  }
}

}  // namespace
}  // namespace bitfold

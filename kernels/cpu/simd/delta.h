// The gated delta rule, a token at a time. A vector holds adjacent values of the state, whose
// columns do not depend on each other. So a strip of them stays in the cache for all tokens.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// Runs `count` columns from `column` on, which fit `kVectors` vectors. `strip` has room for them.
template <int kVectors>
BITFOLD_INLINE void RunStrip(const DeltaRule& d, int64_t batch, int64_t head, int64_t column,
                             int64_t count, float* strip) {
  const int64_t keys = d.keys, values = d.values, tokens = d.tokens, heads = d.heads;
  const int64_t corner = (batch * heads + head) * keys * values + column;
  int64_t at = batch * tokens * heads + head;  // Of this head and token.
  const float* from = d.state + corner;
  int64_t from_stride = values;

  F32 recalled[kVectors] = {};  // What the state gives for the token's key, before it decays.
  for (int64_t row = 0; row < keys; ++row) {
    BITFOLD_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const F32 s = LoadFirst(from + row * values + i * kLanes, count - i * kLanes);
      recalled[i] += s * d.k[at * keys + row];
    }
  }
  for (int64_t token = 0; token < tokens; ++token, at += heads) {
    const bool is_last = token + 1 == tokens;
    const float *q = d.q + at * keys, *k = d.k + at * keys, decay = d.decay[at];
    const float* next_k = is_last ? k : k + heads * keys;
    float* to = is_last ? d.new_state + corner : strip;
    const int64_t to_stride = is_last ? values : kVectors * kLanes;
    F32 update[kVectors], y[kVectors] = {};
    BITFOLD_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const F32 v = LoadFirst(d.v + at * values + column + i * kLanes, count - i * kLanes);
      update[i] = (v - recalled[i] * decay) * d.beta[at];
      recalled[i] = F32{};
    }
    for (int64_t row = 0; row < keys; ++row) {
      const float key = k[row], query = q[row], next_key = next_k[row];
      BITFOLD_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const int64_t lane = i * kLanes;
        const F32 s =
            LoadFirst(from + row * from_stride + lane, count - lane) * decay + update[i] * key;
        StoreFirst(to + row * to_stride + lane, count - lane, s);
        y[i] += s * query;
        recalled[i] += s * next_key;
      }
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      StoreFirst(d.y + at * values + column + i * kLanes, count - i * kLanes, y[i]);
    }
    from = to, from_stride = to_stride;
  }
}

void RunDeltaHead(const DeltaRule& d, int64_t batch, int64_t head, float* strip) {
  constexpr int kVectors = kRegisters / 8, kWidth = kVectors * kLanes;
  static_assert(kWidth <= kWidestStrip);
  int64_t column = 0;
  for (; column + kWidth <= d.values; column += kWidth) {
    RunStrip<kVectors>(d, batch, head, column, kWidth, strip);
  }
  for (; column < d.values; column += kLanes) {
    RunStrip<1>(d, batch, head, column, d.values - column, strip);
  }
}

}  // namespace
}  // namespace bitfold

// Reads keys and values, in whichever type they are kept.
#pragma once

#include "functions.h"

namespace bitfold {
namespace {

// Softmax starts from this finite maximum, so that scores of -infinity give weights of 0, not NaN.
constexpr float kLowestScore = -__FLT_MAX__;
constexpr float kMasked = -__builtin_inff();

struct Half {
  uint16_t bits;
};
struct Bfloat {
  uint16_t bits;
};

BITFOLD_INLINE F32 LoadCached(const float* from) { return Load<F32>(from); }
BITFOLD_INLINE F32 LoadCached(const Half* from) { return LoadHalves(&from->bits); }
BITFOLD_INLINE F32 LoadCached(const Bfloat* from) {
  return F32(U32(LoadWidened(&from->bits)) << 16);
}
BITFOLD_INLINE F32 LoadCached(const int8_t* from) { return ToFloat(LoadWidened(from)); }

// Calls `f` with a value of the cache's element type.
template <typename F>
void WithCacheType(CacheType type, F f) {
  switch (type) {
    case CacheType::kF32:
      return f(float{});
    case CacheType::kF16:
      return f(Half{});
    case CacheType::kBf16:
      return f(Bfloat{});
    case CacheType::kInt8:
      return f(int8_t{});
  }
}

template <typename T>
BITFOLD_INLINE const T* RowOf(const OverScores& array, int64_t batch, int64_t query, int64_t head) {
  return static_cast<const T*>(array.data) + batch * array.batch_stride + head * array.head_stride +
         query * array.query_stride;
}

// Applies any edit but a mask. `operand` has its array's values, if it has one.
BITFOLD_INLINE F32 Edited(ScoreEdit::Kind kind, float constant, F32 scores, F32 operand) {
  if (kind == ScoreEdit::kAdd) return scores + operand;
  if (kind == ScoreEdit::kMultiply) return scores * operand;
  if (kind == ScoreEdit::kScale) return scores * constant;
  if (kind == ScoreEdit::kTanh) return Tanh(scores);
  const int lost = 23 - int(constant);
  const U32 bits = U32(scores) + (U32(scores) >> lost & 1) + ((1u << (lost - 1)) - 1);
  return scores == scores ? F32(bits >> lost << lost) : scores;
}

// Returns a bit for each of up to 32 booleans.
BITFOLD_INLINE uint32_t MaskBits(const uint8_t* mask, int count) {
  uint32_t bits = 0;
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    bits |= (Load<uint64_t>(mask + i) & 0x0101010101010101) * 0x0102040810204080 >> 56 << i;
  }
  for (; i < count; ++i) bits |= uint32_t(mask[i] & 1) << i;
  return bits;
}

}  // namespace
}  // namespace bitfold

// Reads keys and values, in whichever type they are kept.
#pragma once

#include "vectors.h"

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

BITFOLD_INLINE const uint8_t* MaskRow(const Attention& a, int64_t batch, int64_t query,
                                      int64_t head) {
  return a.mask + batch * a.mask_batch + head * a.mask_head + query * a.mask_query;
}

}  // namespace
}  // namespace bitfold

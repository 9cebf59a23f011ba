// Finds, reads and writes keys and values, in whichever type they are kept.
#pragma once

#include "../../cache_codes.h"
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
struct Nibbles {  // Two 4-bit codes, the first lowest.
  uint8_t bits;
};

template <typename T>
constexpr int kBitsOf = 8 * sizeof(T);
template <>
constexpr int kBitsOf<Nibbles> = 4;
template <>
constexpr int kBitsOf<const Nibbles> = 4;

// The address so many elements further on.
template <typename T>
BITFOLD_INLINE T* After(T* from, int64_t elements) {
  return from + (kBitsOf<T> == 4 ? elements >> 1 : elements);
}

constexpr struct NibbleLevels {
  float of[16] = {};
  int8_t bytes[16] = {};
  constexpr NibbleLevels() {
    for (int i = 0; i < kNibbleSizeCount; ++i) {
      of[8 + i] = bytes[8 + i] = kNibbleSizes >> 8 * i & 0xff;
      of[7 - i] = bytes[7 - i] = -bytes[8 + i];
    }
  }
} kNibbleLevels;

// Reads only the lowest four bits of each lane.
BITFOLD_INLINE F32 LevelsOf(I32 codes) {
  if constexpr (kLanes == 16) return LookUpFloats(kNibbleLevels.of, codes);
  return ToFloat(I32(LookUpBytes(LoadTable(kNibbleLevels.bytes), U32(codes) & 15) << 24) >> 24);
}

template <int... kLane>
BITFOLD_INLINE F32 LoadNibbles(const Nibbles* from, std::integer_sequence<int, kLane...>) {
  I32 words;
  if constexpr (kLanes == 4) {
    words = Splat(int32_t(Load<uint16_t>(from)));
  } else {
    words = I32{kLane...} < 8 ? Splat(Load<int32_t>(from))
                              : Splat(Load<int32_t>(from + kLanes / 2 - 4));
  }
  return LevelsOf(words >> I32{(kLane % 8 * 4)...});
}

BITFOLD_INLINE F32 LoadCached(const Nibbles* from) { return LoadNibbles(from, LaneIndices{}); }
BITFOLD_INLINE F32 LoadCached(const float* from) { return Load<F32>(from); }
BITFOLD_INLINE F32 LoadCached(const Half* from) { return LoadHalves(&from->bits); }
BITFOLD_INLINE F32 LoadCached(const Bfloat* from) {
  return F32(U32(LoadWidened(&from->bits)) << 16);
}
BITFOLD_INLINE F32 LoadCached(const int8_t* from) { return ToFloat(LoadWidened(from)); }

BITFOLD_INLINE void StoreLowHalves(uint16_t* to, U32 x) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  Store(to, __builtin_convertvector(x, Narrow));
}

// Drops the lowest bits of each lane, and rounds to nearest, ties to even.
BITFOLD_INLINE U32 RoundOff(U32 x, int bits) {
  return (x + (x >> bits & 1) + ((1u << (bits - 1)) - 1)) >> bits;
}

// Each rounds to nearest, ties to even.
BITFOLD_INLINE void StoreCached(float* to, F32 x) { Store(to, x); }
BITFOLD_INLINE void StoreCached(int8_t* to, F32 x) { StoreNarrowed(to, RoundToInt(x)); }
BITFOLD_INLINE void StoreCached(Bfloat* to, F32 x) {
  StoreLowHalves(&to->bits, x == x ? RoundOff(U32(x), 16) : U32{} + 0x7fc0);
}
BITFOLD_INLINE void StoreCached(Half* to, F32 x) {
#if defined(__AVX512F__)
  Store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  Store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__ARM_FEATURE_DOTPROD)
  Store(to, vcvt_f16_f32(x));
#else
  const F32 size = Min(Splat(0x1p16f), Abs(x));  // That limit comes out as infinity.
  const U32 normal = RoundOff(U32(size) - (112 << 23), 13);
  const U32 bits = size < 0x1p-14f ? U32(RoundToInt(size * 0x1p24f)) : normal;
  StoreLowHalves(&to->bits, x == x ? bits | (U32(x) >> 16 & 0x8000) : U32{} + 0x7e00);
#endif
}

// As `LoadFirst` and `StoreFirst`. A nibble past the count reads as some level, not as 0.
template <typename T>
BITFOLD_INLINE F32 LoadFirstCached(const T* from, int64_t count) {
  if (count >= kLanes) return LoadCached(from);
  T first[kLanes] = {};
  __builtin_memcpy(first, from, count * kBitsOf<T> / 8);
  return LoadCached(first);
}

template <typename T>
BITFOLD_INLINE void StoreFirstCached(T* to, int64_t count, F32 x) {
  if (count >= kLanes) return StoreCached(to, x);
  T all[kLanes];
  StoreCached(all, x);
  __builtin_memcpy(to, all, count * sizeof(T));
}

// The centre of the keys of a slot's page. That of its values follows.
BITFOLD_INLINE const Bfloat* CentreOf(const Attention& a, int64_t slot) {
  return reinterpret_cast<const Bfloat*>(a.centres) + slot / kPage * a.size;
}

// The index of a key among the cache's vectors and scales, or -1 if its page does not exist.
BITFOLD_INLINE int64_t SlotOf(const Attention& a, int64_t batch, int64_t key, int64_t key_head) {
  if (!a.table) return (batch * a.keys + key) * a.key_heads + key_head;
  const int64_t page = key < a.keys ? a.table[key / kPage] : -1;
  if (page < 0 || page >= a.pages) return -1;
  return (page * a.key_heads + key_head) * 2 * kPage + key % kPage;
}

// Where the vectors start that a run fetches ahead. Memory is fastest when it is read in order.
BITFOLD_INLINE int64_t NextSlot(const Attention& a, int64_t batch, int64_t key, int64_t key_head,
                                Interval key_heads) {
  const int64_t next = (key / kPage + 1) * kPage;
  // Without pages the heads of a key lie together, so each fetches its share of the next run.
  if (!a.table) return SlotOf(a, batch, next, 0) + key_head * kPage;
  if (key_head + 1 < key_heads.end) return SlotOf(a, batch, key, key_head + 1);
  const int64_t slot = SlotOf(a, batch, next, key_heads.begin);
  return slot >= 0 ? slot : SlotOf(a, batch, key, key_head);
}

// From the slot of one key to that of the next, within a page.
BITFOLD_INLINE int64_t SlotStep(const Attention& a) { return a.table ? 1 : a.key_heads; }

// Calls `f` with a value of the cache's element type, or for 4-bit codes with a byte.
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
    case CacheType::kInt4:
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
  return scores == scores ? F32(RoundOff(U32(scores), lost) << lost) : scores;
}

// Returns a bit for each of up to 64 booleans.
BITFOLD_INLINE uint64_t MaskBits(const uint8_t* mask, int count) {
  uint64_t bits = 0;
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    bits |= (Load<uint64_t>(mask + i) & 0x0101010101010101) * 0x0102040810204080 >> 56 << i;
  }
  for (; i < count; ++i) bits |= uint64_t(mask[i] & 1) << i;
  return bits;
}

}  // namespace
}  // namespace bitfold

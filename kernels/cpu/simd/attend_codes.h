// Attention for one query over a pool of 8- or 4-bit codes. Their levels are multiplied in int16,
// a whole page at a time: a slot that is not seen holds some level too, and gets a weight of 0.
#pragma once

#include "cache.h"
#include "pairs.h"
#include "prefetch.h"

namespace bitfold {
namespace {

constexpr int kPageVectors = kPage / kLanes;
constexpr int kMostHeads = 4;  // That meet a page together.
constexpr float kLargestHalf = 32767;
static_assert(int64_t(kLargestHalf) * 128 * kMaxHead <= INT32_MAX, "a score must fit an int32");

BITFOLD_INLINE F32 SumEach(F32 (&x)[kMostHeads]) {
  return ReduceEach<kMostHeads>(x, [](F32 a, F32 b) { return a + b; });
}

// The codes in each half of a lane.
template <typename T>
constexpr int kCodesInHalf = 16 / kBitsOf<T>;

// Returns the level of the code at `place` of each half, as int16.
template <typename T>
BITFOLD_INLINE I32 LevelPairs(U32 codes, int place) {
  if constexpr (kBitsOf<T> == 4) {
#if defined(__AVX512F__)
    const __m512i table =
        _mm512_cvtepi8_epi16(_mm256_broadcastsi128_si256(Load<__m128i>(kNibbleLevels.bytes)));
    return I32(_mm512_permutexvar_epi16(__m512i(codes >> 4 * place), table));
#endif
    codes = LookUpBytes(LoadTable(kNibbleLevels.bytes), codes >> place % 2 * 4 & 0x0f0f0f0f);
    place /= 2;
  }
  return I32(I16(place ? U16(codes) : U16(codes) << 8) >> 8);
}

using HalfVector = uint32_t __attribute__((vector_size(2 * kLanes)));

template <int... kLane>
BITFOLD_INLINE F32 LoadHalfVectors(const void* low, const void* high,
                                   std::integer_sequence<int, kLane...>) {
  const HalfVector a = Load<HalfVector>(low), b = Load<HalfVector>(high);
#if defined(__AVX512F__)
  return F32(_mm512_inserti64x4(_mm512_castsi256_si512(__m256i(a)), __m256i(b), 1));
#elif defined(__AVX2__)
  return F32(_mm256_set_m128i(__m128i(b), __m128i(a)));
#else
  return F32(U32{(kLane < kLanes / 2 ? a : b)[kLane % (kLanes / 2)]...});
#endif
}

// Transposes the low halves of some vectors, and their high halves.
template <int kDistance = kLanes / 4>
BITFOLD_INLINE void TransposeHalves(F32 (&rows)[kLanes / 2]) {
  BITFOLD_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) {
    if (!(i & kDistance)) Exchange<kDistance>(rows[i], rows[i | kDistance], LaneIndices{});
  }
  if constexpr (kDistance > 1) TransposeHalves<kDistance / 2>(rows);
}

// Afterwards, consecutive lanes come from each of `kCount` vectors in turn.
template <int kCount, int... kLane>
BITFOLD_INLINE void Interleave(I32 (&x)[kCount], std::integer_sequence<int, kLane...>) {
  BITFOLD_UNROLL
  for (int done = 1; done < kCount; done *= 2) {
    I32 mixed[kCount];
    BITFOLD_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const I32 a = x[i], b = x[i + kCount / 2];
      mixed[2 * i] = Shuffle<(kLane % 2 * kLanes + kLane / 2)...>(a, b);
      mixed[2 * i + 1] = Shuffle<(kLane % 2 * kLanes + (kLanes + kLane) / 2)...>(a, b);
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = mixed[i];
  }
}

// Some query heads of one token, and their running results.
struct Queries16 {
  const float* floats;
  const int32_t* pairs;  // At each feature: its code, and that of the one `kCodesInHalf` further.
  const float* steps;
  const float* bias;  // Null, or the first head's.
  PartialSoftmax* softmaxes;
  float* sums;
};

// One key head's part of a page, met by `kHeads` query heads.
template <typename T, int kHeads>
class CodedPage {
 public:
  // `slot` is the page's first, and `seen` are those after it that count.
  CodedPage(const Attention& a, int64_t slot, Interval seen, int64_t next_slot)
      : a_(a),
        slot_(slot),
        size_(a.size),
        row_bytes_(a.size * kBitsOf<T> / 8),
        seen_(seen),
        keys_(static_cast<const char*>(a.k) + slot * row_bytes_),
        next_(a.k, next_slot * row_bytes_, 0) {
    constexpr int kBytes = 2 * kPage * sizeof(float);
    Prefetcher(a.key_scale, next_slot * sizeof(float), 0).StepExactly<kBytes, kIntoL1>();
    Prefetcher(a.shares, next_slot * sizeof(float), 0).StepExactly<kBytes, kIntoL1>();
    Prefetcher(a.centres, next_slot / kPage * size_ * sizeof(Bfloat), 2 * size_ * sizeof(Bfloat))
        .Step();
  }

  void Attend(const Queries16& q) {
    F32 scores[kHeads][kPageVectors];
    Score(q, scores);
    Soften(scores, q.softmaxes);
    const char* values = keys_ + kPage * row_bytes_;
    // A last part of a row is read whole, which must not pass the pool's end.
    alignas(64) char copy[kPage * kMaxHead + 2 * kLanes];
    if (size_ % kPart && slot_ + 2 * kPage == a_.pages * a_.key_heads * 2 * kPage) {
      __builtin_memset(copy + kPage * row_bytes_, 0, 2 * kLanes);
      values = static_cast<char*>(__builtin_memcpy(copy, values, kPage * row_bytes_));
    }
    for (int64_t at = 0; at < size_; at += kPart) AddValues(values, at, q.sums);
  }

 private:
  static constexpr int kInHalf = kCodesInHalf<T>;
  static constexpr int kPart = kLanes * kInHalf;  // The features in half a vector of codes.

  // Takes `x` where the page's keys are seen.
  BITFOLD_INLINE F32 IfSeen(int vector, F32 x, float otherwise) const {
    if (seen_.begin <= 0 && kPage <= seen_.end) return x;
    const I32 keys = LaneNumbers(LaneIndices{}) + vector * kLanes;
    return (keys >= int(seen_.begin)) & (keys < int(seen_.end)) ? x : Splat(otherwise);
  }

  // With a key in each lane, a product needs no sum across lanes.
  BITFOLD_INLINE void Score(const Queries16& q, F32 (&scores)[kHeads][kPageVectors]) {
    F32 products[kMostHeads] = {};
    for (int64_t at = 0; at < size_; at += kLanes) {
      const F32 centre = LoadCached(CentreOf(a_, slot_) + at);
      BITFOLD_UNROLL
      for (int h = 0; h < kHeads; ++h) products[h] += centre * Load<F32>(q.floats + h * size_ + at);
    }
    const F32 of_centre = SumEach(products) * a_.scale;
    for (int v = 0; v < kPageVectors; ++v) {
      I32 sums[kHeads][kInHalf] = {};
      for (int64_t at = 0; at < size_; at += kPart) {
        next_.StepExactly<kLanes * 2 * kLanes, kIntoL2>();
        const char* from = keys_ + v * kLanes * row_bytes_ + at * kBitsOf<T> / 8;
        F32 words[kLanes / 2];
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes / 2; ++i) {
          words[i] = LoadHalfVectors(from + i * row_bytes_, from + (i + kLanes / 2) * row_bytes_,
                                     LaneIndices{});
        }
        TransposeHalves(words);
        BITFOLD_UNROLL
        for (int i = 0; i < kLanes / 2; ++i) {
          if (at + 2 * kInHalf * i >= size_) break;
          BITFOLD_UNROLL
          for (int place = 0; place < kInHalf; ++place) {
            const I32 levels = LevelPairs<T>(U32(words[i]), place);
            const int32_t* pairs = q.pairs + at + 2 * kInHalf * i + place;
            BITFOLD_UNROLL
            for (int h = 0; h < kHeads; ++h) {
              sums[h][place] = AddProducts(sums[h][place], levels, Splat(pairs[h * size_]));
            }
          }
        }
      }
      const int64_t slot = slot_ + v * kLanes;
      BITFOLD_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        BITFOLD_UNROLL
        for (int place = 1; place < kInHalf; ++place) sums[h][0] += sums[h][place];
        F32 score = ToFloat(sums[h][0]) * q.steps[h] * Load<F32>(a_.key_scale + slot) +
                    of_centre[h] * Load<F32>(a_.shares + slot);
        if (q.bias) score += Load<F32>(q.bias + h * a_.edits[0].operand.head_stride + v * kLanes);
        scores[h][v] = IfSeen(v, score, kMasked);
      }
    }
  }

  // Turns scores into the weights of the values' levels, and of their centre. The weights are
  // relative to a head's largest in this page, so that int16 holds them well.
  BITFOLD_INLINE void Soften(F32 (&scores)[kHeads][kPageVectors], PartialSoftmax* softmaxes) {
    F32 scales[kPageVectors], shares[kPageVectors], largest{}, maxima[kMostHeads] = {};
    BITFOLD_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      const int64_t slot = slot_ + kPage + v * kLanes;
      shares[v] = IfSeen(v, Load<F32>(a_.shares + slot), 0);
      scales[v] = IfSeen(v, Load<F32>(a_.key_scale + slot), 0);
      largest = Larger(Abs(scales[v]), largest);
      BITFOLD_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        maxima[h] = Max(scores[h][v], v ? maxima[h] : Splat(kLowestScore));
      }
    }
    largest = F32(MaxOfLanes(I32(largest)));
    const F32 inverse = kLargestHalf / Max(Splat(0x1p-112f), largest);
    // From here on, a lane of some vectors is a head.
    const F32 own = ReduceEach<kMostHeads>(maxima, [](F32 a, F32 b) { return Max(a, b); });
    F32 sums[kMostHeads] = {}, of_centre[kMostHeads] = {}, before{};
    BITFOLD_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      I32 codes[kPageVectors];
      BITFOLD_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        const F32 weights = Exp(scores[h][v] - own[h]);
        sums[h] += weights, of_centre[h] += weights * shares[v];
        codes[v] = RoundToInt(weights * (scales[v] * inverse));
      }
      BITFOLD_UNROLL
      for (int v = 0; v < kPageVectors / 2; ++v) {
        Store(weights_[h] + v * kLanes, Paired(codes[v], codes[v + kPageVectors / 2]));
      }
      before[h] = softmaxes[h].max;
    }
    const F32 max = Max(own, before), gain = Exp(own - max), decays = Exp(before - max);
    const F32 totals = SumEach(sums) * gain;
    Store(decays_, decays), Store(of_centre_, SumEach(of_centre) * gain);
    Store(steps_, gain * (largest * (1 / kLargestHalf) + largest * 0));
    BITFOLD_UNROLL
    for (int h = 0; h < kHeads; ++h)
      softmaxes[h] = {max[h], softmaxes[h].sum * decays[h] + totals[h]};
  }

  // A lane holds the same features of two values, which lie half a page apart.
  BITFOLD_INLINE void AddValues(const char* values, int64_t at, float* sums) {
    I32 totals[kHeads][kInHalf] = {};
    const auto* from = reinterpret_cast<const uint16_t*>(values + at * kBitsOf<T> / 8);
    const int64_t row = row_bytes_ / 2;
    for (int key = 0; key < kPage / 2; ++key, from += row) {
      next_.StepExactly<4 * kLanes, kIntoL2>();
      const U32 codes = U32(LoadWidened(from)) | U32(LoadWidened(from + kPage / 2 * row)) << 16;
      BITFOLD_UNROLL
      for (int place = 0; place < kInHalf; ++place) {
        const I32 levels = LevelPairs<T>(codes, place);
        BITFOLD_UNROLL
        for (int h = 0; h < kHeads; ++h) {
          totals[h][place] = AddProducts(totals[h][place], levels, Splat(weights_[h][key]));
        }
      }
    }
    BITFOLD_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      Interleave(totals[h], LaneIndices{});
      BITFOLD_UNROLL
      for (int v = 0; v < kInHalf; ++v) {
        const int64_t feature = at + v * kLanes;
        if (feature >= size_) break;
        const F32 centre = LoadCached(CentreOf(a_, slot_) + size_ + feature) * of_centre_[h];
        float* sum = sums + h * size_ + feature;
        Store(sum, Load<F32>(sum) * decays_[h] + (ToFloat(totals[h][v]) * steps_[h] + centre));
      }
    }
  }

  const Attention& a_;
  const int64_t slot_, size_, row_bytes_;
  const Interval seen_;
  const char* const keys_;
  Prefetcher next_;
  alignas(64) int32_t weights_[kHeads][kPage / 2];
  alignas(64) float steps_[kLanes], of_centre_[kLanes], decays_[kLanes];  // For each head.
};

// Writes `Queries16::pairs`, and returns what a code stands for.
template <typename T>
BITFOLD_INLINE float RoundQuery(const float* q, int64_t size, int32_t* pairs) {
  F32 largest{};
  for (int64_t at = 0; at < size; at += kLanes) largest = Larger(Abs(Load<F32>(q + at)), largest);
  largest = F32(MaxOfLanes(I32(largest)));
  const F32 inverse = kLargestHalf / Max(Splat(0x1p-112f), largest);
  for (int64_t at = 0; at < size; at += kLanes) {
    const int64_t further = at + kCodesInHalf<T>;
    const F32 low = Load<F32>(q + at), high = LoadFirst(q + further, size - further);
    Store(pairs + at, Paired(RoundToInt(low * inverse), RoundToInt(high * inverse)));
  }
  return largest[0] * (1 / kLargestHalf) + largest[0] * 0;
}

// As `AttendKeys`, once that has cleared the results. Of edits, it takes only a bias.
template <typename T>
void AttendCodes(const Attention& a, int64_t query, Interval keys, Interval key_heads,
                 PartialSoftmax* softmaxes, float* sums) {
  constexpr int kMostFeatures = 8192, kMostRounded = 128;  // That are rounded at a time.
  alignas(64) int32_t pairs[kMostFeatures];
  float steps[kMostRounded];
  const int64_t size = a.size, group = a.heads / a.key_heads, first = key_heads.begin * group;
  const int64_t most = Min<int64_t>(kMostRounded, kMostFeatures / size);
  const float* floats = a.q + query * a.heads * size;
  for (int64_t begin = first, end; begin < key_heads.end * group; begin = end) {
    end = Min(begin + most, key_heads.end * group);
    for (int64_t i = 0; i < end - begin; ++i) {
      steps[i] = RoundQuery<T>(floats + (begin + i) * size, size, pairs + i * size) * a.scale;
    }
    for (int64_t key = keys.begin / kPage * kPage; key < keys.end; key += kPage) {
      const Interval seen{keys.begin - key, keys.end - key};
      for (int64_t head = begin, key_head = begin / group, count; head < end; head += count) {
        key_head += head == (key_head + 1) * group;
        count = Min<int64_t>(kMostHeads, Min(end, (key_head + 1) * group) - head);
        const int64_t slot = SlotOf(a, 0, key, key_head), i = head - begin, own = head - first;
        if (slot < 0) break;
        const float* bias =
            a.edit_count ? RowOf<float>(a.edits[0].operand, 0, query, head) + key : nullptr;
        const Queries16 q{floats + head * size, pairs + i * size, steps + i, bias,
                          softmaxes + own,      sums + own * size};
        const int64_t next = NextSlot(a, 0, key, key_head, key_heads);
        if (count == 4) CodedPage<T, 4>(a, slot, seen, next).Attend(q);
        if (count == 3) CodedPage<T, 3>(a, slot, seen, next).Attend(q);
        if (count == 2) CodedPage<T, 2>(a, slot, seen, next).Attend(q);
        if (count == 1) CodedPage<T, 1>(a, slot, seen, next).Attend(q);
      }
    }
  }
}

}  // namespace
}  // namespace bitfold

// The two products of attention for many queries, in float32 or in int16. Each lane holds one
// (query, head) pair, so both are small matmuls that broadcast the numbers of keys or values.
//
// A `Products` class holds a run of up to `kRun` keys and their values, which it reads once for
// many tiles of pairs.
#pragma once

#include "attend_ahead.h"
#include "pairs.h"

namespace bitfold {
namespace {

constexpr int kQueryVectors = kLanes == 16 ? 2 : kRegisters == 32 ? 4 : 3;  // To stay in L1.
constexpr int kQueryTile = kQueryVectors * kLanes;
constexpr int kOutputsAtOnce = kLanes == 16 ? 8 : 4;

// One value for each pair of a tile.
struct Across {
  F32 vectors[kQueryVectors];
};

// Some keys of a run. They begin at a multiple of `kOutputsAtOnce`.
struct Keys {
  int begin, end;
};

// Some consecutive keys or values, each of whole vectors.
template <typename T>
struct Rows {
  BITFOLD_INLINE F32 At(int row, int64_t at) const { return LoadCached(of[row] + at); }
  BITFOLD_INLINE float Scale(int row) const { return sizeof(T) == 1 ? scales[row] : 1; }

  const T* of[kOutputsAtOnce];
  float scales[kOutputsAtOnce];  // For int8.
};

constexpr int64_t WholeVectors(int64_t size) { return (size + kLanes - 1) / kLanes * kLanes; }

BITFOLD_INLINE F32 AddProduct(F32 sum, float factor, F32 terms) { return sum + factor * terms; }
BITFOLD_INLINE I32 AddProduct(I32 sum, int32_t pair, F32 pairs) {
  return AddProducts(sum, Splat(pair), I32(pairs));
}

// For i below `outputs`, rounded up, adds factors[i * i_step + j * j_step] * terms[j] over j to
// `start(i, vector)`, and calls `finish(i, vector, sum)`.
template <int kVectors, typename Factor, typename Start, typename Finish>
BITFOLD_INLINE void Combine(Ahead& ahead, const Factor* factors, int64_t i_step, int64_t j_step,
                            const Across* terms, int64_t count, int64_t outputs, Start start,
                            Finish finish) {
  constexpr int kSums = kOutputsAtOnce * kVectors;
  for (int64_t first = 0; first < outputs; first += kOutputsAtOnce) {
    ahead.Step();
    decltype(start(0, 0)) sums[kSums];
    BITFOLD_UNROLL
    for (int n = 0; n < kSums; ++n) sums[n] = start(first + n / kVectors, n % kVectors);
    int64_t j = 0;
    do {
      BITFOLD_UNROLL
      for (int n = 0; n < kSums; ++n) {
        const int i = n / kVectors, v = n % kVectors;
        sums[n] = AddProduct(sums[n], factors[i * i_step + j * j_step], terms[j].vectors[v]);
      }
    } while (++j < count);
    BITFOLD_UNROLL
    for (int n = 0; n < kSums; ++n) finish(first + n / kVectors, n % kVectors, sums[n]);
    factors += kOutputsAtOnce * i_step;
  }
}

class FloatProducts {
 public:
  static constexpr int kRun = kPage;

  static constexpr int64_t Bytes(int64_t size) { return 2 * kRun * WholeVectors(size) * 4; }

  FloatProducts(int64_t size, char* memory)
      : size_(size),
        width_(WholeVectors(size)),
        keys_(reinterpret_cast<float*>(memory)),
        values_(keys_ + kRun * width_) {}

  // Each takes the rows from key `first` of the run on.
  template <typename T>
  BITFOLD_INLINE void SetKeys(int first, const Rows<T>& rows) {
    Copy(rows, keys_ + first * width_);
  }

  template <typename T>
  BITFOLD_INLINE void SetValues(int first, const Rows<T>& rows) {
    Copy(rows, values_ + first * width_);
  }

  // Turns the queries into what `Score` takes, in place.
  template <int kVectors>
  void PrepareQueries(Across*, Across&) const {}

  template <int kVectors>
  __attribute__((noinline)) void Score(const Across* q, const Across&, Keys keys, Across* scores,
                                       Ahead& ahead) const {
    Combine<kVectors>(
        ahead, keys_ + keys.begin * width_, width_, 1, q, size_, keys.end - keys.begin,
        [](int64_t, int) { return F32{}; },
        [=](int64_t i, int v, F32 sum) { scores[i].vectors[v] = sum; });
  }

  static BITFOLD_INLINE F32 Weight(F32 below_max) { return Exp(below_max); }

  // Sets `out` to `out * decay` plus the weighted values. It may overwrite the weights.
  template <int kVectors>
  __attribute__((noinline)) void AddValues(Across* weights, Keys keys, const Across& decay,
                                           Across* out, Ahead& ahead) const {
    Combine<kVectors>(
        ahead, values_ + keys.begin * width_, 1, width_, weights, keys.end - keys.begin, size_,
        [&](int64_t i, int v) { return out[i].vectors[v] * decay.vectors[v]; },
        [=](int64_t i, int v, F32 sum) { out[i].vectors[v] = sum; });
  }

 private:
  template <typename T>
  BITFOLD_INLINE void Copy(const Rows<T>& rows, float* to) const {
    for (int64_t at = 0, width = width_; at < width; at += kLanes) {
      BITFOLD_UNROLL
      for (int i = 0; i < kOutputsAtOnce; ++i)
        Store(to + i * width + at, rows.At(i, at) * rows.Scale(i));
    }
  }

  const int64_t size_, width_;
  float *const keys_, *const values_;
};

// Each key and each value has a step of its own. So has a pair's query, and so have its weights for
// a run: the sum of their sizes sets a step at which no sum of products overflows. So no result
// depends on another pair, or on a key that the pair does not see. The errors are about those of
// float16. What is not finite gets a step that gives NaN.
class Int16Products {
 public:
  static constexpr int kRun = 2 * kPage;

  static constexpr int64_t Bytes(int64_t size) { return 2 * kRun * WholeVectors(size) * 2; }

  Int16Products(int64_t size, char* memory)
      : size_(size),
        width_(WholeVectors(size)),
        largest_key_(Min<int64_t>(kLargestCode, (1 << 21) / size)),
        keys_(reinterpret_cast<int32_t*>(memory)),
        values_(keys_ + kRun * width_ / 2) {}

  template <typename T>
  BITFOLD_INLINE void SetKeys(int first, const Rows<T>& rows) {
    const F32 inverses = FindSteps(rows, largest_key_, key_steps_ + first);
    int32_t* to = keys_ + first * width_ / 2;
    for (int64_t at = 0, width = width_; at < width; at += kLanes, to += kLanes / 2) {
      BITFOLD_UNROLL
      for (int i = 0; i < kOutputsAtOnce; ++i) {
        StoreHalved(to + i * (width / 2), RoundToInt(rows.At(i, at) * inverses[i]));
      }
    }
  }

  template <typename T>
  BITFOLD_INLINE void SetValues(int first, const Rows<T>& rows) {
    const F32 inverses = FindSteps(rows, kLargestCode, value_steps_ + first);
    int32_t* to = values_ + first / 2 * width_;
    for (int64_t at = 0, width = width_; at < width; at += kLanes) {
      const auto rounded = [&](int i) { return RoundToInt(rows.At(i, at) * inverses[i]); };
      BITFOLD_UNROLL
      for (int i = 0; i < kOutputsAtOnce; i += 2) {
        Store(to + i / 2 * width + at, Paired(rounded(i), rounded(i + 1)));
      }
    }
  }

  template <int kVectors>
  void PrepareQueries(Across* q, Across& steps) const {
    F32 largest[kVectors] = {}, total[kVectors] = {};
    for (int64_t h = 0; h < size_; ++h) {
      BITFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 size = Abs(q[h].vectors[v]);
        largest[v] = Larger(size, largest[v]), total[v] += size;
      }
    }
    // With 0.5 a score would just fill an int32. The rest is room for each number's rounding.
    const float share = 0.505f * largest_key_ / kLargestCode;
    for (int v = 0; v < kVectors; ++v) largest[v] = Larger(largest[v], total[v] * share);
    steps = RoundInPlace<kVectors>(q, size_, largest);
  }

  template <int kVectors>
  __attribute__((noinline)) void Score(const Across* q, const Across& query_steps, Keys keys,
                                       Across* scores, Ahead& ahead) const {
    const float* key_steps = key_steps_ + keys.begin;
    Combine<kVectors>(
        ahead, keys_ + keys.begin * width_ / 2, width_ / 2, 1, q, (size_ + 1) / 2,
        keys.end - keys.begin, [](int64_t, int) { return I32{}; },
        [&](int64_t i, int v, I32 sum) {
          scores[i].vectors[v] = ToFloat(sum) * key_steps[i] * query_steps.vectors[v];
        });
  }

  static BITFOLD_INLINE F32 Weight(F32 below_max) { return RoughExp(below_max); }

  template <int kVectors>
  __attribute__((noinline)) void AddValues(Across* weights, Keys keys, const Across& decay,
                                           Across* out, Ahead& ahead) const {
    const int count = keys.end - keys.begin;
    F32 total[kVectors] = {};
    for (int i = 0; i < count; ++i) {
      const float step = value_steps_[keys.begin + i];
      BITFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) total[v] += weights[i].vectors[v] *= step;
    }
    const Across steps = RoundInPlace<kVectors>(weights, count, total);
    Combine<kVectors>(
        ahead, values_ + keys.begin / 2 * width_, 1, width_, weights, (count + 1) / 2, size_,
        [](int64_t, int) { return I32{}; },
        [&](int64_t i, int v, I32 sum) {
          F32& own = out[i].vectors[v];
          own = own * decay.vectors[v] + ToFloat(sum) * steps.vectors[v];
        });
  }

 private:
  static constexpr float kLargestCode = 32767;

  static BITFOLD_INLINE F32 InverseStep(F32 largest, float code = kLargestCode) {
    return code / Max(Splat(0x1p-112f), largest);  // That limit keeps it finite.
  }

  // Writes the rows' steps, and returns in its first lanes what turns their numbers into codes.
  template <typename T>
  BITFOLD_INLINE F32 FindSteps(const Rows<T>& rows, float code, float* steps) const {
    F32 sizes[kOutputsAtOnce] = {};
    for (int64_t at = 0; at < width_; at += kLanes) {
      BITFOLD_UNROLL
      for (int i = 0; i < kOutputsAtOnce; ++i) sizes[i] = Larger(Abs(rows.At(i, at)), sizes[i]);
    }
    const F32 largest =
        ReduceEach<kOutputsAtOnce>(sizes, [](F32 a, F32 b) { return Larger(a, b); });
    F32 own = largest * (1 / code) + largest * 0, inverses = InverseStep(largest, code);
    if (sizeof(T) == 1) {  // The codes take a scale's sign, since `AddValues` sums steps as sizes.
      const F32 scales = LoadFirst(rows.scales, kOutputsAtOnce);
      own *= Abs(scales), inverses = scales < 0 ? -inverses : inverses;
    }
    __builtin_memcpy(steps, &own, kOutputsAtOnce * sizeof(float));
    return inverses;
  }

  // Rounds `count` terms into half as many pairs, and returns their steps.
  template <int kVectors>
  static BITFOLD_INLINE Across RoundInPlace(Across* terms, int64_t count,
                                            const F32 (&largest)[kVectors]) {
    Across steps;
    F32 inverse[kVectors];
    BITFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      steps.vectors[v] = largest[v] * (1 / kLargestCode), inverse[v] = InverseStep(largest[v]);
    }
    if (count % 2) terms[count] = {};
    for (int64_t j = 0; j < count; j += 2) {
      BITFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        terms[j / 2].vectors[v] = F32(Paired(RoundToInt(terms[j].vectors[v] * inverse[v]),
                                             RoundToInt(terms[j + 1].vectors[v] * inverse[v])));
      }
    }
    return steps;
  }

  const int64_t size_, width_;
  const float largest_key_;  // As a code. In a wide head, keys leave more of the bits to queries.
  int32_t* const keys_;      // [kRun, width / 2], each two neighbouring numbers of a key.
  int32_t* const values_;    // [kRun / 2, width], each the same number of two neighbouring values.
  float key_steps_[kRun], value_steps_[kRun];
};

}  // namespace
}  // namespace bitfold

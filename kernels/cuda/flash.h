// One warp's part of FlashAttention: 16 rows of queries, and their online softmax over some keys.
//
// A product does not depend on the order of the features. So a lane takes eight adjacent ones with
// one load, from shared or global memory and in any type, and no matrix is transposed.
#pragma once

#include <cfloat>
#include <cmath>

#include "../cache_codes.h"
#include "paged_step.h"
#include "vectors.h"

namespace bitfold::cuda {

constexpr int kWarpRows = 16, kStepKeys = 16;  // Of one `MultiplyTiles`.
constexpr int kLaneFeatures = 8;

// How the elements of a cache become operands of the tensor cores. No bit of them is lost.
template <CacheType kType>
struct Cached {
  static constexpr bool kHasCodes = kType == CacheType::kInt8 || kType == CacheType::kInt4;
  static constexpr int kBits = kType == CacheType::kF32    ? 32
                               : !kHasCodes                ? 16
                               : kType == CacheType::kInt8 ? 8
                                                           : 4;
  static constexpr int kTerms = kType == CacheType::kF32 ? kFloat32Terms : 1;
  static constexpr Float kHalf = kType == CacheType::kF16 ? Float::kFloat16 : Float::kBfloat16;

  // A lane's features, as they are stored.
  struct Raw {
    Vector<uint32_t, kHasCodes ? kBits / 4 : 4> parts[kBits == 32 ? 2 : 1];
  };

  // Four pairs, each the sum of its terms.
  struct Pairs {
    uint32_t terms[kTerms][4];

    BITFOLD_DEVICE void Set(int pair, float first, float second) {
      BITFOLD_UNROLL
      for (auto& term : terms) {
        term[pair] = ToPair<kHalf>(first, second);
        first -= FromBits(term[pair] << 16), second -= FromBits(term[pair] & 0xFFFF0000);
      }
    }
  };

  static BITFOLD_DEVICE Raw Read(const uint8_t* from) {
    return *reinterpret_cast<const Raw*>(from);
  }

  // The first or the last four codes' levels, as int8.
  static BITFOLD_DEVICE uint32_t FourLevels(const Raw& raw, int half) {
    if constexpr (kBits == 8) {
      return raw.parts[0].at[half];
    } else {
      constexpr uint32_t kLow = uint32_t(kNibbleSizes), kHigh = kNibbleSizes >> 32;
      const uint32_t codes = raw.parts[0].at[0] >> 16 * half, places = codes & 0x7777;
      // No size is 0, so negating the bytes needs no carry between them.
      const uint32_t negative = Permute(~kLow + 0x01010101, ~kHigh + 0x01010101, places ^ 0x7777);
      return Permute(negative, Permute(kLow, kHigh, places), 0x3210 | (codes & 0x8888) >> 1);
    }
  }

  static BITFOLD_DEVICE Pairs Convert(const Raw& raw) {
    Pairs pairs;
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBits == 32) {
        const uint32_t* words = raw.parts[i / 2].at + i % 2 * 2;
        pairs.Set(i, FromBits(words[0]), FromBits(words[1]));
      } else if constexpr (kHasCodes) {
        // 0x4300 is 128, so this is 128 and the low seven bits, less 256 if the code is negative
        // and else 128.
        const uint32_t codes = Permute(FourLevels(raw, i / 2), 0x43, i % 2 ? 0x4342 : 0x4140);
        pairs.terms[0][i] = SubtractPairs<kHalf>(codes & 0xFF7FFF7F, codes & 0xFF80FF80);
      } else {
        pairs.terms[0][i] = raw.parts[0].at[i];
      }
    }
    return pairs;
  }

  // Adds `a` times the two pairs of each term of `b`.
  static BITFOLD_DEVICE void Multiply(float (&sums)[4], const Pairs& a,
                                      const uint32_t (&b)[kTerms][2]) {
    if constexpr (kTerms == 1) {
      MultiplyTiles<kHalf>(sums, a.terms[0], b[0][0], b[0][1]);
    } else {
      float own[4] = {};  // Tensor cores truncate their sums, which would add up along the keys.
      BITFOLD_UNROLL
      for (int order = kTerms - 1; order >= 0; --order) {
        BITFOLD_UNROLL
        for (int i = 0; i <= order; ++i) {
          MultiplyTiles<kHalf>(own, a.terms[order - i], b[i][0], b[i][1]);
        }
      }
      BITFOLD_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += own[i];
    }
  }
};

// A row's result over some of its keys.
template <int kSlice>
struct alignas(16) Record {
  float sums[kSlice];  // Of `2**(score - best) * value`.
  float best, total, unused[kRecordExtra - 2];
};

// The warp multiplies `kSlice` features at a time, and sums only that many of the values'.
// With g = lane / 4 and t = lane % 4, a lane has rows g and g + 8, and keys 2t and 2t + 1 of eight.
template <CacheType kType, int kSlice>
class Flash {
  using Cache = Cached<kType>;
  using Pairs = typename Cache::Pairs;
  static constexpr int kTerms = Cache::kTerms;
  static constexpr int kKeyLoads = kSlice / (4 * kLaneFeatures);
  static constexpr int kValueLoads = kSlice / (8 * kLaneFeatures);

 public:
  struct Row {
    const uint16_t* query;
    int position;
  };

  BITFOLD_DEVICE Flash(const PagedStep& step, Row upper, Row lower)
      : s_(step), rows_{upper, lower} {
    ReadQueries(0);
  }

  // Adds `kSteps * kStepKeys` keys from position `first` on. Given a position, `keys` has the
  // address of a key's feature (`Key`) or of one in the slice of a value (`Value`), and all else
  // `InPool`.
  template <int kSteps, typename Keys>
  BITFOLD_DEVICE void Add(const Keys& keys, int first) {
    const int g = Lane() / 4, t = Lane() % 4;
    const auto own_key = [&](int eight, int i) { return first + 8 * eight + 2 * t + i % 2; };

    // The values are asked for first, so that they arrive with the keys.
    typename Cache::Raw values[kValueLoads][2 * kSteps][2];
    float key_scales[2 * kSteps][2], value_scales[2 * kSteps][2];
    BITFOLD_UNROLL
    for (int eight = 0; eight < 2 * kSteps; ++eight) {
      BITFOLD_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int key = own_key(eight, i);
        BITFOLD_UNROLL
        for (int load = 0; load < kValueLoads; ++load) {
          values[load][eight][i] = Cache::Read(keys.Value(key, (8 * load + g) * kLaneFeatures));
        }
        key_scales[eight][i] = Cache::kHasCodes ? keys.InPool().Scales(key)[0] : 1;
        value_scales[eight][i] = Cache::kHasCodes ? keys.InPool().Scales(key)[kPage] : 1;
      }
    }

    float scores[2 * kSteps][4] = {}, of_centre[4] = {};
    int start = 0;
    do {
      if (s_.size > kSlice) ReadQueries(start);
      AddScores(scores, keys, first + g, start + t * kLaneFeatures);
      if constexpr (Cache::kHasCodes)
        AddCentreScores(of_centre, keys.InPool(), start + t * kLaneFeatures);
    } while ((start += kSlice) < s_.size);

    BITFOLD_UNROLL
    for (int eight = 0; eight < 2 * kSteps; ++eight) {
      BITFOLD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t age = rows_[i / 2].position - own_key(eight, i);
        float score = scores[eight][i] * key_scales[eight][i % 2];
        if (Cache::kHasCodes) score += of_centre[i] * keys.InPool().Shares(own_key(eight, i))[0];
        scores[eight][i] = age < uint32_t(s_.window) ? score : -INFINITY;
      }
    }
    ToWeights(scores);

    if constexpr (Cache::kHasCodes) {
      float shares[2] = {};
      BITFOLD_UNROLL
      for (int i = 0; i < 8 * kSteps; ++i) {
        const float share = keys.InPool().Shares(own_key(i / 4, i))[kPage];
        shares[i % 4 / 2] += scores[i / 4][i % 4] * share;
      }
      AddCentreValues(shares, keys.InPool());
    }

    BITFOLD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Pairs weights;
      BITFOLD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int eight = 2 * step + i / 2;
        const float *own = scores[eight] + i % 2 * 2, *scales = value_scales[eight];
        weights.Set(i, own[0] * scales[0], own[1] * scales[1]);
      }
      BITFOLD_UNROLL
      for (int load = 0; load < kValueLoads; ++load) {
        AddValues(sums_[load], weights, values[load][2 * step], values[load][2 * step + 1]);
      }
    }
  }

  // Fills in a record for each of the warp's rows.
  BITFOLD_DEVICE void Save(Record<kSlice>* records) const {
    const int g = Lane() / 4, t = Lane() % 4;
    BITFOLD_UNROLL
    for (int half = 0; half < 2; ++half) {
      Record<kSlice>& record = records[g + 8 * half];
      float total = total_[half] + FromPartner(total_[half], 1);
      total += FromPartner(total, 2);
      if (t == 0) record.best = best_[half], record.total = total;
      BITFOLD_UNROLL
      for (int load = 0; load < kValueLoads; ++load) {
        BITFOLD_UNROLL
        for (int i = 0; i < 2 * kLaneFeatures; ++i) {
          record.sums[(8 * load + 2 * t) * kLaneFeatures + i] =
              sums_[load][i % kLaneFeatures][2 * half + i / kLaneFeatures];
        }
      }
    }
  }

 private:
  BITFOLD_DEVICE void ReadQueries(int start) {
    BITFOLD_UNROLL
    for (int load = 0; load < kKeyLoads; ++load) {
      const int feature = start + (4 * load + Lane() % 4) * kLaneFeatures;
      BITFOLD_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        BITFOLD_UNROLL
        for (int half = 0; half < 2; ++half) {
          const auto pairs = Load<uint32_t, 4>(rows_[half].query + term * s_.padded + feature);
          BITFOLD_UNROLL
          for (int i = 0; i < 4; ++i) {
            queries_[load][i / 2].terms[term][i % 2 * 2 + half] = pairs.at[i];
          }
        }
      }
    }
  }

  // Multiplies the queries that were read last by this lane's `key` and every eighth after it.
  template <int kEights, typename Keys>
  BITFOLD_DEVICE void AddScores(float (&scores)[kEights][4], const Keys& keys, int key,
                                int feature) const {
    BITFOLD_UNROLL
    for (int load = 0; load < kKeyLoads; ++load) {
      BITFOLD_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        const uint8_t* from = keys.Key(key + 8 * eight, feature + 4 * load * kLaneFeatures);
        const Pairs pairs = Cache::Convert(Cache::Read(from));
        BITFOLD_UNROLL
        for (int i = 0; i < 2; ++i) {
          uint32_t b[kTerms][2];
          BITFOLD_UNROLL
          for (int term = 0; term < kTerms; ++term) {
            b[term][0] = pairs.terms[term][2 * i], b[term][1] = pairs.terms[term][2 * i + 1];
          }
          Cache::Multiply(scores[eight], queries_[load][i], b);
        }
      }
    }
  }

  // As `AddScores`, with the keys' centre in the place of all eight keys.
  template <typename Page>
  BITFOLD_DEVICE void AddCentreScores(float (&scores)[4], const Page& page, int feature) const {
    BITFOLD_UNROLL
    for (int load = 0; load < kKeyLoads; ++load) {
      const auto pairs = page.KeyCentre(feature + 4 * load * kLaneFeatures);
      BITFOLD_UNROLL
      for (int i = 0; i < 2; ++i) {
        Cache::Multiply(scores, queries_[load][i], {{pairs.at[2 * i], pairs.at[2 * i + 1]}});
      }
    }
  }

  // Adds the values' centre to both rows, given its weight over this lane's keys.
  template <typename Page>
  BITFOLD_DEVICE void AddCentreValues(float (&weights)[2], const Page& page) {
    BITFOLD_UNROLL
    for (float& weight : weights)
      weight += FromPartner(weight, 1), weight += FromPartner(weight, 2);
    BITFOLD_UNROLL
    for (int part = 0; part < 2 * kValueLoads; ++part) {
      const int load = part / 2, column = part % 2;
      const auto pairs = page.ValueCentre((8 * load + 2 * (Lane() % 4) + column) * kLaneFeatures);
      BITFOLD_UNROLL
      for (int i = 0; i < kLaneFeatures; ++i) {
        const float value = FromBits(i % 2 ? pairs.at[i / 2] & 0xFFFF0000 : pairs.at[i / 2] << 16);
        sums_[load][i][column] += weights[0] * value;
        sums_[load][i][2 + column] += weights[1] * value;
      }
    }
  }

  // Turns scores into weights relative to the best so far, and scales the earlier sums to match.
  template <int kEights>
  BITFOLD_DEVICE void ToWeights(float (&scores)[kEights][4]) {
    BITFOLD_UNROLL
    for (int half = 0; half < 2; ++half) {
      float best = best_[half];
      BITFOLD_UNROLL
      for (auto& own : scores) best = fmaxf(best, fmaxf(own[2 * half], own[2 * half + 1]));
      best = fmaxf(best, FromPartner(best, 1));
      best = fmaxf(best, FromPartner(best, 2));
      const float decay = Exp2(best_[half] - best);
      best_[half] = best, total_[half] *= decay;
      BITFOLD_UNROLL
      for (int i = 2 * half; i < 2 * half + 2; ++i) {
        BITFOLD_UNROLL
        for (auto& own : scores) total_[half] += own[i] = Exp2(own[i] - best);
        BITFOLD_UNROLL
        for (auto& load : sums_) {
          BITFOLD_UNROLL
          for (auto& sums : load) sums[i] *= decay;
        }
      }
    }
  }

  // Each of a lane's eight features is a column of another product.
  static BITFOLD_DEVICE void AddValues(float (&sums)[kLaneFeatures][4], const Pairs& weights,
                                       const typename Cache::Raw (&early)[2],
                                       const typename Cache::Raw (&late)[2]) {
    const Pairs values[2][2] = {{Cache::Convert(early[0]), Cache::Convert(early[1])},
                                {Cache::Convert(late[0]), Cache::Convert(late[1])}};
    BITFOLD_UNROLL
    for (int feature = 0; feature < kLaneFeatures; ++feature) {
      uint32_t b[kTerms][2];
      BITFOLD_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        BITFOLD_UNROLL
        for (int i = 0; i < 2; ++i) {
          b[term][i] =
              Permute(values[i][0].terms[term][feature / 2], values[i][1].terms[term][feature / 2],
                      feature % 2 ? 0x7632 : 0x5410);
        }
      }
      Cache::Multiply(sums[feature], weights, b);
    }
  }

  const PagedStep& s_;
  const Row rows_[2];
  Pairs queries_[kKeyLoads][2];
  float best_[2] = {-FLT_MAX, -FLT_MAX};
  float total_[2] = {};  // Over this lane's keys.
  float sums_[kValueLoads][kLaneFeatures][4] = {};
};

}  // namespace bitfold::cuda

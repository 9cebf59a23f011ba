// Normalizes, scales, rotates and rounds a row of activations. A team of warps shares its chunks.
//
// In a chunk, lane 4g + t has the channels of the block g that it multiplies in levels.h.
#pragma once

#include "strips.h"

namespace bitfold::cuda {

constexpr int kMostWarps = 16;

// Some adjacent warps of a thread block. Each takes every `warps`th chunk, from its `rank` on.
struct Team {
  int first, rank, warps;
};

// The fewest warps that take all chunks in as few turns as `most` would.
inline int WarpsFor(int chunks, int most) { return CeilDiv(chunks, CeilDiv(chunks, most)); }

// In shared memory: each warp's part of the row's sum, its sum of squares, and its scale.
struct alignas(16) TeamSums {
  float at[3][kMostWarps];
};

using Channels = Vector<float, 8>;

// The larger of two floats that are not negative, or NaN if either is.
BITFOLD_DEVICE float Larger(float a, float b) { return BitsOf(a) > BitsOf(b) ? a : b; }

class RowReader {
 public:
  // Starts to load the warp's first chunk.
  BITFOLD_DEVICE RowReader(const Rows& rows, int row, const Matrix& weight, int first_column,
                           Team team)
      : rows_(rows), w_(weight), team_(team), start_(int64_t(row) * rows.width) {
    const int64_t matrix = first_column / kTile / w_.matrix_tiles;
    gains_ = {w_.gains ? w_.gains + matrix * rows.width : nullptr, Float::kFloat16};
    Hold(team.rank);
  }

  // Takes the sums that the norm and the rounding need. The whole thread block must call it.
  BITFOLD_DEVICE void Measure(TeamSums& shared) {
    const auto add = [](float a, float b) { return a + b; };
    const auto mean_of = [&](float* parts, auto term) {
      float sum = 0;
      BITFOLD_NO_UNROLL
      for (int chunk = team_.rank; chunk < w_.chunks; chunk += team_.warps) {
        const Raw raw = chunk == held_.chunk ? held_.x : Fetch(rows_.x, start_, chunk);
        const Channels x = Widen(raw, rows_.x.type);
        BITFOLD_UNROLL
        for (int i = 0; i < 8; ++i) sum += ChannelOf(chunk, i) < rows_.depth ? term(x.at[i]) : 0;
      }
      return OverTeam(sum, parts, add) / rows_.depth;
    };
    if (rows_.has_norm) {
      if (rows_.norm.centers) mean_ = mean_of(shared.at[0], [](float x) { return x; });
      factor_ = Factor(mean_of(shared.at[1], [&](float x) { return (x - mean_) * (x - mean_); }));
    }
    if (rows_.rounding == Rounding::kByRow) {
      float scale = 0;
      ForEachChunk([&](int, const Channels& x) { scale = Larger(scale, LeastScale(x)); });
      scale_ = OverTeam(scale, shared.at[2], [](float a, float b) { return Larger(a, b); });
    }
  }

  // Calls `f` with each of the warp's chunks, in the weight's basis and with zeros past the depth.
  template <typename F>
  BITFOLD_DEVICE void ForEachChunk(F f) {
    BITFOLD_NO_UNROLL
    for (int chunk = team_.rank; chunk < w_.chunks; chunk += team_.warps) {
      if (chunk != held_.chunk) Hold(chunk);
      f(chunk, InStoredBasis(chunk, held_));
    }
  }

  // As bitfold/ops/activations.py rounds. Returns the codes in the order of the weight's levels.
  BITFOLD_DEVICE Bytes Round(const Channels& x, float& scale) const {
    scale = scale_;
    if (rows_.rounding == Rounding::kByBlock) {
      scale = LeastScale(x);
      scale = Larger(scale, FromPartner(scale, 1)), scale = Larger(scale, FromPartner(scale, 2));
    }
    const float inverse = scale >= 0x1p-126f ? 1 / scale : 0;
    const auto pair = [&](int i) {
      return Permute(RoundToInt(x.at[i] * inverse), RoundToInt(x.at[i + 1] * inverse), 0x40);
    };
    const Bytes quads{Permute(pair(0), pair(2), 0x5410), Permute(pair(4), pair(6), 0x5410)};
    return w_.is_interleaved ? Interleaved(quads) : quads;
  }

  // Fills the warp's chunks of a row.
  BITFOLD_DEVICE void Round(Rounded* chunks) {
    ForEachChunk([&](int chunk, const Channels& x) {
      float scale, sum = 0;
      const Bytes codes = Round(x, scale);
      Rounded& own = chunks[chunk];
      Store<uint32_t, 2>(own.codes[Lane()], {{codes.low, codes.high}});
      if (w_.zeros) {
        BITFOLD_UNROLL
        for (int i = 0; i < 8; ++i) sum += int8_t((i < 4 ? codes.low : codes.high) >> i % 4 * 8);
        sum += FromPartner(sum, 1), sum += FromPartner(sum, 2);
      }
      auto& pair = own.pairs[Lane() / 8];
      if (Lane() % 4 == 0)
        pair.scales[Lane() / 4 % 2] = scale, pair.sums[Lane() / 4 % 2] = scale * sum;
    });
  }

  BITFOLD_DEVICE static int ChannelOf(int chunk, int i) {
    return chunk * kChunk + Lane() / 4 * kBlock + i / 4 * 16 + Lane() % 4 * 4 + i % 4;
  }

 private:
  using Raw = Vector<uint32_t, 8>;  // Channels stay as stored, so that no load is waited for.
  struct Fetched {
    Raw x, scale, bias, gains;
    int chunk;
  };

  BITFOLD_DEVICE Raw Fetch(Floats array, int64_t start, int chunk) const {
    Raw raw = {};
    BITFOLD_UNROLL
    for (int i = 0; i < 8; i += 4) {
      const int channel = ChannelOf(chunk, i);
      if (!array.data || channel >= rows_.width) continue;
      if (array.type == Float::kFloat32) {
        const auto four =
            Load<uint32_t, 4>(static_cast<const float*>(array.data) + start + channel);
        BITFOLD_UNROLL
        for (int j = 0; j < 4; ++j) raw.at[i + j] = four.at[j];
      } else {
        const auto two =
            Load<uint32_t, 2>(static_cast<const uint16_t*>(array.data) + start + channel);
        raw.at[i] = two.at[0], raw.at[i + 1] = two.at[1];
      }
    }
    return raw;
  }

  BITFOLD_DEVICE void Hold(int chunk) {
    held_ = {Fetch(rows_.x, start_, chunk), Fetch(rows_.norm.scale, 0, chunk),
             Fetch(rows_.norm.bias, 0, chunk), Fetch(gains_, 0, chunk), chunk};
  }

  BITFOLD_DEVICE static Channels Widen(const Raw& raw, Float type) {
    Channels x;
    BITFOLD_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32_t half = raw.at[i / 4 * 4 + i % 4 / 2] >> i % 2 * 16;
      x.at[i] = ToFloat(type, type == Float::kFloat32 ? raw.at[i] : half);
    }
    return x;
  }

  template <typename Join>
  BITFOLD_DEVICE float OverTeam(float value, float* parts, Join join) const {
    const auto over_lanes = [&](float own) {
      BITFOLD_UNROLL
      for (int mask = 1; mask < kWarp; mask *= 2) own = join(own, FromPartner(own, mask));
      return own;
    };
    value = over_lanes(value);
    if (Lane() == 0) parts[team_.first + team_.rank] = value;
    Barrier();
    return over_lanes(Lane() < team_.warps ? parts[team_.first + Lane()] : 0);
  }

  // What the centered row is multiplied by.
  BITFOLD_DEVICE float Factor(float power) const {
    const Norm& norm = rows_.norm;
    const float offset = norm.by_moments ? mean_ * mean_ : 0;
    if ((power + offset) * rows_.depth < INFINITY) return 1 / sqrtf(power + norm.epsilon);
    return norm.overflow_is_nan || offset == INFINITY || power != power ? NAN : 0;
  }

  BITFOLD_DEVICE static float LeastScale(const Channels& x) {
    float scale = 0;
    BITFOLD_UNROLL
    for (float value : x.at) {
      scale = Larger(scale, fabsf(value * (value < 0 ? 1.0f / 128 : 1.0f / 127)));
    }
    return scale;
  }

  BITFOLD_DEVICE Channels InStoredBasis(int chunk, const Fetched& fetched) const {
    Channels x = Widen(fetched.x, rows_.x.type);
    if (rows_.has_norm) {
      const Norm& norm = rows_.norm;
      const Channels scale = Widen(fetched.scale, norm.scale.type);
      const Channels bias = Widen(fetched.bias, norm.bias.type);
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float y = (x.at[i] - mean_) * factor_ * (norm.scale_offset + scale.at[i]);
        x.at[i] = ChannelOf(chunk, i) < rows_.depth ? y + bias.at[i] : 0;
      }
    }
    if (!w_.gains) return x;
    const Channels gains = Widen(fetched.gains, Float::kFloat16);
    BITFOLD_UNROLL
    for (int i = 0; i < 8; ++i) x.at[i] *= gains.at[i];
    if (!w_.rotated) return x;
    const Channels mixed = Rotated(x);
    return (ChannelOf(chunk, 0) | (kRotatedBlock - 1)) < rows_.depth ? mixed : x;
  }

  // Sylvester's Hadamard matrix is a butterfly on each bit of a channel's number. Three of those
  // bits choose among a lane's channels, and three among eight lanes.
  BITFOLD_DEVICE static Channels Rotated(Channels x) {
    BITFOLD_UNROLL
    for (int bit = 1; bit < 8; bit *= 2) {
      const Channels own = x;
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float value = own.at[i ^ bit] + (i & bit ? -own.at[i] : own.at[i]);
        x.at[i] = FromPartner(value, bit) + (Lane() & bit ? -value : value);
      }
    }
    BITFOLD_UNROLL
    for (float& value : x.at) value *= 0.125f;
    return x;
  }

  const Rows& rows_;
  const Matrix& w_;
  const Team team_;
  const int64_t start_;
  Floats gains_;
  Fetched held_;
  float mean_ = 0, factor_ = 1, scale_ = 1;
};

}  // namespace bitfold::cuda

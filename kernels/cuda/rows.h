// Normalizes, scales, rotates and rounds a row of activations. A team of warps shares its chunks.
//
// In a chunk, lane 4g + t has the channels of the block g that it multiplies in levels.h.
#pragma once

#include "strips.h"

namespace bitfold::cuda {

constexpr int kMostWarps = 16;

// A lane's numbers of a chunk.
struct alignas(16) Channels {
  float at[8];
};
using KeptChunk = Channels[kWarp];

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

// Rounding by row takes two passes. The first keeps its chunks, if shared memory has the `room`.
inline int KeptBytes(const Rows& rows, int chunks, int room) {
  const int bytes = chunks * sizeof(KeptChunk);
  return rows.rounding == Rounding::kByRow && bytes <= room ? bytes : 0;
}

// The larger of two floats that are not negative, or NaN if either is.
BITFOLD_DEVICE float Larger(float a, float b) { return BitsOf(a) > BitsOf(b) ? a : b; }

class RowReader {
 public:
  // Starts to load the warp's first chunk.
  BITFOLD_DEVICE RowReader(const Rows& rows, int row, const Matrix& weight, int first_column,
                           Team team)
      : rows_(rows), w_(weight), team_(team), start_(int64_t(row) * rows.width) {
    // A division would delay the first load, and most spans start at 0.
    const int64_t matrix = first_column ? first_column / kTile / w_.matrix_tiles : 0;
    gains_ = {w_.gains ? w_.gains + matrix * rows.width : nullptr, Float::kFloat16};
    Hold(team.rank);
  }

  // Takes the sums that the norm and the rounding need. The whole thread block must call it.
  // `kept` has the team's `KeptBytes`, or is null.
  BITFOLD_DEVICE void Measure(TeamSums& shared, KeptChunk* kept) {
    const auto add = [](float a, float b) { return a + b; };
    const auto mean_of = [&](float* parts, auto term) {
      float sum = 0;
      BITFOLD_NO_UNROLL
      for (int chunk = team_.rank; chunk < w_.chunks; chunk += team_.warps) {
        const Raw raw = chunk == held_.chunk ? held_.x : Fetch(rows_.x, start_, chunk);
        Channels x = Widen(raw, rows_.x.type);
        BITFOLD_UNROLL
        for (float& value : x.at) value = term(value);
        ClearPastDepth(chunk, x);
        BITFOLD_UNROLL
        for (float value : x.at) sum += value;
      }
      return OverTeam(sum, parts, add) / rows_.depth;
    };
    if (rows_.has_norm) {
      if (rows_.norm.centers) mean_ = mean_of(shared.at[0], [](float x) { return x; });
      factor_ = Factor(mean_of(shared.at[1], [&](float x) { return (x - mean_) * (x - mean_); }));
    }
    if (rows_.rounding == Rounding::kByRow) {
      float scale = 0;
      ForEachChunk([&](int chunk, const Channels& x) {
        scale = Larger(scale, LeastScale(x));
        if (kept) kept[chunk][Lane()] = x;
      });
      kept_ = kept;
      scale_ = OverTeam(scale, shared.at[2], [](float a, float b) { return Larger(a, b); });
    }
  }

  // Calls `f` with each of the warp's chunks, in the weight's basis and with zeros past the depth.
  template <typename F>
  BITFOLD_DEVICE void ForEachChunk(F f) {
    BITFOLD_NO_UNROLL
    for (int chunk = team_.rank; chunk < w_.chunks; chunk += team_.warps) {
      f(chunk, kept_ ? kept_[chunk][Lane()] : InStoredBasis(chunk));
    }
  }

  // As bitfold/ops/activations.py rounds.
  BITFOLD_DEVICE Vector<int, 8> CodesOf(const Channels& x, float& scale) const {
    scale = scale_;
    if (rows_.rounding == Rounding::kByBlock) {
      scale = LeastScale(x);
      scale = Larger(scale, FromPartner(scale, 1)), scale = Larger(scale, FromPartner(scale, 2));
    }
    const float inverse = scale >= 0x1p-126f ? 1 / scale : 0;
    Vector<int, 8> codes;
    BITFOLD_UNROLL
    for (int i = 0; i < 8; ++i) codes.at[i] = RoundToInt(x.at[i] * inverse);
    return codes;
  }

  // Returns the codes as bytes, in the order of the weight's levels.
  BITFOLD_DEVICE Bytes Round(const Channels& x, float& scale) const {
    const Vector<int, 8> codes = CodesOf(x, scale);
    const auto pair = [&](int i) { return Permute(codes.at[i], codes.at[i + 1], 0x40); };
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
      const int block = Lane() / 4 % 2;
      if (Lane() % 4 == 0) pair.scales[block] = scale, pair.sums[block] = scale * sum;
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

  // Channels past the width repeat the last four, which saves a branch for each load.
  BITFOLD_DEVICE Raw Fetch(Floats array, int64_t start, int chunk) const {
    Raw raw = {};
    if (!array.data) return raw;
    BITFOLD_UNROLL
    for (int i = 0; i < 8; i += 4) {
      const int64_t at = start + Least(ChannelOf(chunk, i), rows_.width - 4);
      if (array.type == Float::kFloat32) {
        const auto four = Load<uint32_t, 4>(static_cast<const float*>(array.data) + at);
        BITFOLD_UNROLL
        for (int j = 0; j < 4; ++j) raw.at[i + j] = four.at[j];
      } else {
        const auto two = Load<uint32_t, 2>(static_cast<const uint16_t*>(array.data) + at);
        raw.at[i] = two.at[0], raw.at[i + 1] = two.at[1];
      }
    }
    return raw;
  }

  BITFOLD_DEVICE void Hold(int chunk) {
    held_ = {Fetch(rows_.x, start_, chunk), Fetch(rows_.norm.scale, 0, chunk),
             Fetch(rows_.norm.bias, 0, chunk), Fetch(gains_, 0, chunk), chunk};
  }

  // The type is tested once, and not for each channel.
  BITFOLD_DEVICE static Channels Widen(const Raw& raw, Float type) {
    const auto from = [&](Float known) {
      Channels x;
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint32_t half = raw.at[i / 4 * 4 + i % 4 / 2] >> i % 2 * 16;
        x.at[i] = ToFloat(known, known == Float::kFloat32 ? raw.at[i] : half);
      }
      return x;
    };
    if (type == Float::kFloat32) return from(Float::kFloat32);
    return type == Float::kFloat16 ? from(Float::kFloat16) : from(Float::kBfloat16);
  }

  BITFOLD_DEVICE void ClearPastDepth(int chunk, Channels& x) const {
    if ((chunk + 1) * kChunk <= rows_.depth) return;
    BITFOLD_UNROLL
    for (int i = 0; i < 8; ++i) x.at[i] = ChannelOf(chunk, i) < rows_.depth ? x.at[i] : 0;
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

  // The bits of the highest float are the largest as signed integers, and those of the lowest, if
  // it is negative, as unsigned ones. A NaN is one of the two.
  BITFOLD_DEVICE static float LeastScale(const Channels& x) {
    int32_t highest = 0;
    uint32_t lowest = 0;
    BITFOLD_UNROLL
    for (float value : x.at) {
      const uint32_t bits = BitsOf(value);
      highest = int32_t(bits) > highest ? bits : highest, lowest = bits > lowest ? bits : lowest;
    }
    return Larger(FromBits(highest) * (1.0f / 127), fabsf(FromBits(lowest)) * (1.0f / 128));
  }

  BITFOLD_DEVICE Channels InStoredBasis(int chunk) {
    if (chunk != held_.chunk) Hold(chunk);
    Channels x = Widen(held_.x, rows_.x.type);
    const Norm& norm = rows_.norm;
    if (rows_.has_norm) {
      const Channels scale = Widen(held_.scale, norm.scale.type);
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) {
        x.at[i] = (x.at[i] - mean_) * factor_ * (norm.scale_offset + scale.at[i]);
      }
    }
    if (norm.bias.data) {
      const Channels bias = Widen(held_.bias, norm.bias.type);
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) x.at[i] += bias.at[i];
    }
    if (w_.gains) {
      const Channels gains = Widen(held_.gains, Float::kFloat16);
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) x.at[i] *= gains.at[i];
    }
    ClearPastDepth(chunk, x);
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
      const float sign = Lane() & bit ? -1 : 1;
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float value = own.at[i ^ bit] + (i & bit ? -own.at[i] : own.at[i]);
        x.at[i] = fmaf(sign, value, FromPartner(value, bit));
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
  const KeptChunk* kept_ = nullptr;
  float mean_ = 0, factor_ = 1, scale_ = 1;
};

// A launch whose thread blocks each take one row, as one team.
struct WholeRows {
  int warps, kept_bytes;

  WholeRows(const Rows& rows, int chunks)
      : warps(WarpsFor(chunks, kMostWarps)),
        kept_bytes(KeptBytes(rows, chunks, DeviceLimits().shared_bytes - sizeof(TeamSums))) {}

  Grid GridOf(int64_t blocks) const {
    return {blocks, warps * kWarp, int(sizeof(TeamSums)) + kept_bytes};
  }

  BITFOLD_DEVICE RowReader Measured(const Rows& rows, int row, const Span& span, int entry) const {
    RowReader reader(rows, row, span.weight, FirstColumn(span, entry), {0, Warp(), warps});
    auto* sums = reinterpret_cast<TeamSums*>(Shared());
    reader.Measure(*sums, kept_bytes ? reinterpret_cast<KeptChunk*>(sums + 1) : nullptr);
    return reader;
  }
};

}  // namespace bitfold::cuda

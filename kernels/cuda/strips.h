// Streams a strip's codes and scales from memory into a warp's registers, a chunk at a time.
//
// Nothing is staged in shared memory. Each lane keeps about eight loads in flight, and asks for the
// next as it uses one.
#pragma once

#include "levels.h"

namespace bitfold::cuda {

using Four = Vector<float, 4>;       // A number for each of the lane's columns...
using Stored = Vector<uint32_t, 2>;  // ...and their scales or zero points, as they are stored.

// Lane 4g + t holds those of a chunk's blocks 2t and 2t + 1.
struct StoredScales {
  Stored scales[2];
  Stored others[2];  // The zero points, or the scales of the blocks' second halves.
};

// The loads that are in flight.
struct Ring {
  Words codes[12];
  StoredScales scales;
};

// A chunk of a strip, in the tile of the lane's columns. Past the last chunk, no codes are read.
struct Place {
  uint32_t tile;
  int chunk;
};

BITFOLD_DEVICE int FirstColumn(const Span& span, int entry) {
  return span.first ? Clamp(span.first[entry], 0, span.weight.tiles * kTile - span.count) : 0;
}

// The lane's tile of the strip that starts at `first`. Those past the last repeat it.
BITFOLD_DEVICE uint32_t OwnTile(const Matrix& w, int first) {
  return Least(first + Lane() / 16, w.tiles - 1);
}

// The factor that is common to all levels of a tile.
BITFOLD_DEVICE float UnitOf(const Matrix& w, int tile) {
  return w.matrix_scales ? w.unit * w.matrix_scales[tile / w.matrix_tiles] : w.unit;
}

// Gives each lane the scales of its own columns in one of the chunk's blocks.
BITFOLD_DEVICE Stored OfBlock(const Stored (&held)[2], int block) {
  const Stored own = block % 2 ? held[1] : held[0];
  const int lane = Lane() / 4 * 4 + block / 2;
  return {{uint32_t(FromLane(own.at[0], lane)), uint32_t(FromLane(own.at[1], lane))}};
}

template <typename ItsCodec, bool kHasZeros>
class StripReader {
 public:
  using Codec = ItsCodec;
  static constexpr bool kZeros = kHasZeros;

  BITFOLD_DEVICE StripReader(const Matrix& weight, Ring& ring) : w_(weight), ring_(ring) {}

  BITFOLD_DEVICE void Start(Place place) {
    BITFOLD_UNROLL
    for (int block = 0; block < kAhead; ++block) RequestCodes(place, block);
    RequestScales(place);
  }

  // Unpacks the blocks of `now`, which must be taken in order. Those past the weight's depth give
  // arbitrary levels.
  BITFOLD_DEVICE void TakeLevels(const Table& table, Place now, Place next, int block,
                                 Levels4& levels) {
    Codec::Decode(table, ring_.codes + block % kAhead * Codec::kLoads, levels);
    RequestCodes(block + kAhead < kChunkBlocks ? now : next, (block + kAhead) % kChunkBlocks);
  }

  BITFOLD_DEVICE void RequestScales(Place place) {
    constexpr bool kIsHalf = Codec::kScales == Scales::kFloat16;
    BITFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      ring_.scales.scales[i] = Read(w_.scales, kIsHalf, place, i, 0);
      if (Codec::kHalves) ring_.scales.others[i] = Read(w_.scales, kIsHalf, place, i, 1);
      if (kZeros) ring_.scales.others[i] = Read(w_.zeros, w_.float_zeros, place, i, 0);
    }
  }

  BITFOLD_DEVICE static Four ScalesOf(Stored stored) {
    Four scales;
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      scales.at[i] = Codec::kScales == Scales::kFloat16 ? HalfAt(stored, i)
                     : Codec::kScales == Scales::kE8M0  ? FromBits(ByteAt(stored, i) << 23)
                                                        : FromE4M3(ByteAt(stored, i));
    }
    return scales;
  }

  // What the zero points add to each unpacked level.
  BITFOLD_DEVICE Four OffsetsOf(Stored stored) const {
    Four offsets;
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float zero = w_.float_zeros ? HalfAt(stored, i) : float(ByteAt(stored, i));
      offsets.at[i] = 128 - zero * (256 >> Codec::kBits);
    }
    return offsets;
  }

 private:
  static constexpr int kAhead = Codec::kLoads == 1 ? 8 : 4;  // In blocks.
  static constexpr int kWordBytes = 4 * kTile, kBlockBytes = Codec::kBits * kWordBytes;

  BITFOLD_DEVICE static uint32_t ByteAt(Stored s, int i) { return s.at[0] >> 8 * i & 0xFF; }
  BITFOLD_DEVICE static float HalfAt(Stored s, int i) {
    return FromFloat16(s.at[i / 2] >> i % 2 * 16);
  }

  // Reads float16s or bytes for the first or second of the lane's blocks, or for a half of it.
  BITFOLD_DEVICE Stored Read(const uint8_t* array, bool is_half, Place place, int i,
                             int half) const {
    const uint32_t halves = 2 * (place.chunk * kChunkBlocks + 2 * (Lane() % 4) + i) + half;
    const uint32_t group = Codec::kHalves ? halves : HighProduct(halves, w_.group_reciprocal);
    const uint32_t index = place.tile * w_.groups + Least<uint32_t>(group, w_.groups - 1);
    const int column = Lane() / 4 % 4 * 4;
    if (is_half) return Load<uint32_t, 2>(array + 2 * column + uint64_t(index) * (2 * kTile));
    return {{Load<uint32_t, 1>(array + column + uint64_t(index) * kTile).at[0], 0}};
  }

  BITFOLD_DEVICE void RequestCodes(Place place, int block) {
    const int first = place.chunk * kChunkBlocks;
    const uint32_t index = place.tile * w_.blocks + first;
    BITFOLD_UNROLL
    for (int load = 0; load < Codec::kLoads; ++load) {
      const int own = Lane() % Codec::WidthOf(load) * kWordBytes + Lane() / 4 % 4 * 16;
      const uint8_t* chunk = w_.codes + own + uint64_t(index) * kBlockBytes;
      LoadOnceIf(block < w_.blocks - first, ring_.codes[block % kAhead * Codec::kLoads + load],
                 chunk + (block * kBlockBytes + Codec::FirstWordOf(load) * kWordBytes));
    }
  }

  const Matrix& w_;
  Ring& ring_;
};

// Calls `f` with a reader for the weight's format.
template <typename F>
BITFOLD_DEVICE void WithReader(const Matrix& w, Ring& ring, F f) {
  WithCodec(w.codec, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (Codec::kMayHaveZeros) {
      if (w.zeros) return f(StripReader<Codec, true>(w, ring));
    }
    f(StripReader<Codec, false>(w, ring));
  });
}

// Sums start at the bits of this float. Within 2**22 of them, its last bit counts ones, so a sum
// becomes a float with no conversion.
constexpr int kOriginBits = 0x4B400000;
constexpr float kOrigin = 12582912;

// A strip's integer sums with 8 vectors. Lane 4g + t has its columns' sums with 2t and 2t + 1.
struct Sums {
  int tiles[2][4] = {{kOriginBits, kOriginBits, kOriginBits, kOriginBits},
                     {kOriginBits, kOriginBits, kOriginBits, kOriginBits}};

  // Lane 4g + t brings the activations of the vector g.
  BITFOLD_DEVICE void Add(const Levels4& levels, Bytes x) {
    BITFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Bytes even = levels[2 * i], odd = levels[2 * i + 1];
      MultiplyBytes(tiles[i], {even.low, odd.low, even.high, odd.high}, x.low, x.high);
    }
  }

  // A weight's scale has so few digits that its product with the origin is exact.
  BITFOLD_DEVICE float Scaled(int column, int vector, float scale) const {
    return fmaf(FromBits(tiles[column / 2][column % 2 * 2 + vector]), scale, -kOrigin * scale);
  }
};

// Returns the activations that one of a block's groups multiplies, with zeros for the others.
template <typename Codec>
BITFOLD_DEVICE Bytes OfGroup(Bytes x, int half) {
  if (!Codec::kHalves) return x;
  const uint32_t mask = 0x00FF00FFu << 8 * half;
  if (Codec::kInterleaved) return {x.low & mask, x.high & mask};
  return {half ? 0 : x.low, half ? x.high : 0};
}

}  // namespace bitfold::cuda

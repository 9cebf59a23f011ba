// Streams a strip's codes and scales from memory to a warp, a chunk at a time. Each lane keeps
// about eight loads in flight, and asks for the next as it uses one.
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

constexpr int kSlots = 8;  // In a ring of loads that are in flight.

// Loads go straight to registers, which takes the fewest instructions.
struct Ring {
  Words slots[kSlots];

  BITFOLD_DEVICE void Request(bool condition, int slot, const uint8_t* from) {
    LoadOnceIf(condition, slots[slot], from);
  }
  BITFOLD_DEVICE void EndBlock() {}
  template <int kLaterBlocks>
  BITFOLD_DEVICE void Await() {}
  BITFOLD_DEVICE void Take(int slot, Words& words) const {
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = slots[slot][i];
  }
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

template <typename Codec, typename AnyRing = Ring>
class StripReader {
 public:
  static constexpr bool kHasOthers = Codec::kHalves || Codec::kZeros;

  BITFOLD_DEVICE StripReader(const Matrix& weight, AnyRing& ring) : w_(weight), ring_(ring) {}

  BITFOLD_DEVICE void Start(Place place) {
    BITFOLD_UNROLL
    for (int block = 0; block < kAhead; ++block) RequestCodes(place, block);
  }

  // Waits for the next block, and so for any copy that was started before that block was asked for.
  BITFOLD_DEVICE void AwaitBlock() { ring_.template Await<kAhead - 1>(); }

  // Unpacks the blocks of `now`, which must be taken in order. Those past the weight's depth give
  // arbitrary levels.
  BITFOLD_DEVICE void TakeLevels(const Table& table, Place now, Place next, int block,
                                 Levels4& levels) {
    AwaitBlock();
    Words loads[Codec::kLoads];
    BITFOLD_UNROLL
    for (int load = 0; load < Codec::kLoads; ++load) ring_.Take(SlotOf(block, load), loads[load]);
    Codec::Decode(table, loads, levels);
    RequestCodes(block + kAhead < kChunkBlocks ? now : next, (block + kAhead) % kChunkBlocks);
  }

  // Returns the tile's scales for one of the chunk's blocks, or else `StoredScales::others`.
  BITFOLD_DEVICE const uint8_t* GroupOf(Place place, int block, bool others) const {
    const uint32_t halves = 2 * (place.chunk * kChunkBlocks + block);
    const uint32_t group =
        Codec::kHalves ? halves + others : HighProduct(halves, w_.group_reciprocal);
    const uint32_t index = place.tile * w_.groups + Least<uint32_t>(group, w_.groups - 1);
    const uint8_t* array = Codec::kZeros && others ? w_.zeros : w_.scales;
    return array + uint64_t(index) * (AreFloat16(others) ? 2 * kTile : kTile);
  }

  BITFOLD_DEVICE bool AreFloat16(bool others) const {
    return Codec::kZeros && others ? w_.float_zeros : Codec::kScales == Scales::kFloat16;
  }

  // Reads the lane's columns from a group, or from a copy of it.
  BITFOLD_DEVICE Stored OwnOf(const uint8_t* group, bool others) const {
    const int column = Lane() / 4 % 4 * 4;
    if (AreFloat16(others)) return Load<uint32_t, 2>(group + 2 * column);
    return {{Load<uint32_t, 1>(group + column).at[0], 0}};
  }

  BITFOLD_DEVICE void RequestScales(Place place, StoredScales& stored) const {
    BITFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int block = 2 * (Lane() % 4) + i;
      stored.scales[i] = OwnOf(GroupOf(place, block, false), false);
      stored.others[i] = kHasOthers ? OwnOf(GroupOf(place, block, true), true) : Stored{};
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
  static constexpr int kAhead = kSlots >> (Codec::kLoads - 1);  // In blocks.
  static constexpr int kWordBytes = 4 * kTile, kBlockBytes = Codec::kBits * kWordBytes;

  BITFOLD_DEVICE static int SlotOf(int block, int load) {
    return block % kAhead * Codec::kLoads + load;
  }
  BITFOLD_DEVICE static uint32_t ByteAt(Stored s, int i) { return s.at[0] >> 8 * i & 0xFF; }
  BITFOLD_DEVICE static float HalfAt(Stored s, int i) {
    return FromFloat16(s.at[i / 2] >> i % 2 * 16);
  }

  BITFOLD_DEVICE void RequestCodes(Place place, int block) {
    const int first = place.chunk * kChunkBlocks;
    const uint32_t index = place.tile * w_.blocks + first;
    BITFOLD_UNROLL
    for (int load = 0; load < Codec::kLoads; ++load) {
      const int own = Lane() % Codec::WidthOf(load) * kWordBytes + Lane() / 4 % 4 * 16;
      const uint8_t* chunk = Opaque(w_.codes + own + uint64_t(index) * kBlockBytes);
      ring_.Request(block < w_.blocks - first, SlotOf(block, load),
                    chunk + (block * kBlockBytes + Codec::FirstWordOf(load) * kWordBytes));
    }
    ring_.EndBlock();
  }

  const Matrix& w_;
  AnyRing& ring_;
};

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

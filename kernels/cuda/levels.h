// Turns a block of a strip's codes into int8 operands of the tensor cores, in a warp's registers.
//
// A product does not care in which order it sums, so the weights stay in the layout of the CPU's
// kernels (bitfold/formats/layout.py). Lane 4g + t takes the columns 4g to 4g + 3, and of each the
// codes 4t to 4t + 3 and 16 + 4t to 16 + 4t + 3. In a bit plane, those are one 16-byte load.
#pragma once

#include "products.h"
#include "vectors.h"

namespace bitfold::cuda {

using Words = uint32_t[4];  // One load: a word of each of the lane's columns.

// A level is unpacked to a byte that is so many bits further left, which saves extending its sign.
constexpr int ShiftOf(Levels type, int bits) {
  return type == Levels::kIntegers ? 8 - bits : type == Levels::kTrellis && bits >= 4;
}

// A column's eight levels, or the activations that they multiply.
struct Bytes {
  uint32_t low, high;
};
using Levels4 = Bytes[4];

constexpr uint32_t kEachByte = 0x01010101, kEachNibble = 0x11111111, kSigns = 0x80 * kEachByte;

// The order in which nibbles look levels up: the two quads' bytes take turns.
BITFOLD_DEVICE Bytes Interleaved(Bytes quads) {
  return {Permute(quads.low, quads.high, 0x5140), Permute(quads.low, quads.high, 0x7362)};
}
BITFOLD_DEVICE Bytes Deinterleaved(Bytes mixed) {
  return {Permute(mixed.low, mixed.high, 0x6420), Permute(mixed.low, mixed.high, 0x7531)};
}

// The bit planes of a code, lowest first. Each takes one load, but one of 8 bits takes two.
template <int kCodeBits>
struct Planes {
  static constexpr int kBits = kCodeBits;
  static constexpr int kLoads = kBits == 8 ? 2 : kBits / 4 + kBits / 2 % 2 + kBits % 2;
  static constexpr bool kHalves = false;  // Whether each half of a block has a scale.
  static constexpr bool kInterleaved = true, kZeros = false;
  static constexpr Scales kScales = Scales::kFloat16;

  BITFOLD_DEVICE static constexpr int WidthOf(int load) {
    if (kBits == 8) return 4;
    return load == 0 ? (kBits >= 4 ? 4 : 2) : load == 1 && kBits >= 6 ? 2 : 1;
  }
  BITFOLD_DEVICE static constexpr int FirstWordOf(int load) {
    return (load > 0 ? WidthOf(0) : 0) + (load > 1 ? WidthOf(1) : 0);
  }
  // Where the lane's fields start in each nibble of a load.
  BITFOLD_DEVICE static int FirstBitOf(int load) {
    return Lane() % 4 / WidthOf(load) * WidthOf(load);
  }
};

// A code goes to the top of its byte. With its highest bit flipped, that is its signed level.
template <int kBits, bool kZeroPoints = false, bool kHalfGroups = false>
struct Integers : Planes<kBits> {
  using P = Planes<kBits>;
  static constexpr int kShift = ShiftOf(Levels::kIntegers, kBits);
  static constexpr bool kHalves = kHalfGroups, kInterleaved = false, kZeros = kZeroPoints;

  BITFOLD_DEVICE static uint32_t Quad(const Words* loads, int column, int half) {
    uint32_t bytes = kSigns;
    BITFOLD_UNROLL
    for (int load = 0; load < P::kLoads; ++load) {
      const int to = kShift + P::FirstWordOf(load), from = 4 * half + P::FirstBitOf(load);
      const uint32_t word = loads[load][column], mask = ((1 << P::WidthOf(load)) - 1) << to;
      // A plain shift can run on the multipliers, which are otherwise idle.
      const uint32_t moved = kBits == 4 ? word << (4 - 4 * half) : RotateLeft(word, to - from);
      bytes = MaskThenXor(moved, mask * kEachByte, bytes);
    }
    return bytes;
  }

  BITFOLD_DEVICE static void Decode(const Table&, const Words* loads, Levels4& levels) {
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      levels[i] = kBits == 8 ? Bytes{loads[0][i] ^ kSigns, loads[1][i] ^ kSigns}
                             : Bytes{Quad(loads, i, 0), Quad(loads, i, 1)};
    }
  }
};

// Each nibble picks one of 16 bytes.
BITFOLD_DEVICE Bytes LookUp(const Table& table, uint32_t nibbles) {
  const uint32_t places = nibbles & 7 * kEachNibble;
  const uint32_t sides = MaskThenXor(nibbles >> 1, 4 * kEachNibble, 0x32103210);
  const auto four = [&](int shift) {
    const uint32_t* w = table.words;
    return Permute(Permute(w[0], w[1], places >> shift), Permute(w[2], w[3], places >> shift),
                   sides >> shift);
  };
  return {four(0), four(16)};
}

template <Scales kScaleType>
struct Nibbles : Planes<4> {
  static constexpr Scales kScales = kScaleType;
  static constexpr bool kHalves = kScales == Scales::kE4M3;

  BITFOLD_DEVICE static void Decode(const Table& table, const Words* loads, Levels4& levels) {
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) levels[i] = LookUp(table, loads[0][i]);
  }
};

// Four nibbles each pick one of 16 bytes that are below 128. A nibble's top bit makes `Permute`
// give such a byte's sign, 0, so that only one half of the table answers.
BITFOLD_DEVICE uint32_t LookUpSmall(const uint32_t* table, uint32_t nibbles, int shift) {
  const uint32_t flipped = MaskThenXor(nibbles, ~0u, 8 * kEachNibble);  // Once for both shifts.
  return Permute(table[0], table[1], nibbles >> shift) |
         Permute(table[2], table[3], flipped >> shift);
}

// For each of four nibbles, 0 if its top bit is set, and else 127.
BITFOLD_DEVICE uint32_t WhereClear(const Table& table, uint32_t nibbles) {
  return Permute(table.low_bits, table.low_bits, nibbles);
}

// bitfold/formats/trellis.py defines the levels, and matrix.cu fills the tables. From 4 bits on, a
// table has half of the levels in 7 bits each, and their complements are the other half.
template <int kBits>
struct Trellis : Planes<kBits> {
  using P = Planes<kBits>;

  // Each nibble has a code's path bit as its highest, and `rest` has its other bits as its lowest.
  BITFOLD_DEVICE static Bytes Column(const Table& table, uint32_t rest, uint32_t path,
                                     uint32_t previous, uint32_t before_that) {
    constexpr uint32_t kTop = 8 * kEachNibble;
    const uint32_t* w = table.words;
    if constexpr (kBits == 2) {
      const uint32_t places = ((path ^ (before_that & kTop)) >> 2 & 3 * kEachNibble) |
                              (previous >> 1 & 4 * kEachNibble);
      return {Permute(w[0], w[1], places), Permute(w[0], w[1], places >> 16)};
    } else if constexpr (kBits == 3) {
      return LookUp(
          table, (rest & 3 * kEachNibble) | ((path ^ before_that) & kTop) >> 1 | (previous & kTop));
    } else {
      const uint32_t subsets = path ^ ((previous ^ before_that) & kTop);
      const auto four = [&](int shift) {
        uint32_t bytes = LookUpSmall(w, kBits == 4 ? subsets : rest, shift);
        if (kBits == 5) {
          const uint32_t is_first = WhereClear(table, subsets >> shift);
          bytes = (bytes & is_first) | (LookUpSmall(w + 4, rest, shift) & ~is_first);
        }
        return 2 * (bytes ^ WhereClear(table, previous >> shift));
      };
      return {four(0), four(16)};
    }
  }

  BITFOLD_DEVICE static void Decode(const Table& table, const Words* loads, Levels4& levels) {
    constexpr int kLast = P::kLoads - 1;
    uint32_t paths[6];  // From two columns before the lane's own, around their tile.
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      paths[2 + i] = loads[kLast][i] << (4 - P::WidthOf(kLast) - P::FirstBitOf(kLast));
    }
    const int neighbour = (Lane() & 16) | ((Lane() - 4) & 15);
    paths[0] = FromLane(paths[4], neighbour), paths[1] = FromLane(paths[5], neighbour);
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t rest = loads[0][i] >> P::FirstBitOf(0);
      levels[i] = Column(table, rest, paths[2 + i], paths[1 + i], paths[i]);
    }
  }
};

// Calls `f` with a value of the codec's type.
template <typename F>
BITFOLD_DEVICE void WithCodec(Codec codec, F f) {
  switch (codec) {
      // clang-format off
    case Codec::kInt2: return f(Integers<2>{});
    case Codec::kInt3: return f(Integers<3>{});
    case Codec::kInt4: return f(Integers<4>{});
    case Codec::kInt5: return f(Integers<5>{});
    case Codec::kInt6: return f(Integers<6>{});
    case Codec::kInt7: return f(Integers<7>{});
    case Codec::kInt8: return f(Integers<8>{});
    case Codec::kInt2Zeros: return f(Integers<2, true>{});
    case Codec::kInt3Zeros: return f(Integers<3, true>{});
    case Codec::kInt4Zeros: return f(Integers<4, true>{});
    case Codec::kInt5Zeros: return f(Integers<5, true>{});
    case Codec::kInt6Zeros: return f(Integers<6, true>{});
    case Codec::kInt7Zeros: return f(Integers<7, true>{});
    case Codec::kInt8Zeros: return f(Integers<8, true>{});
    case Codec::kInt6Halves: return f(Integers<6, false, true>{});
    case Codec::kTable: return f(Nibbles<Scales::kFloat16>{});
    case Codec::kMxfp4: return f(Nibbles<Scales::kE8M0>{});
    case Codec::kNvfp4: return f(Nibbles<Scales::kE4M3>{});
    case Codec::kTrellis2: return f(Trellis<2>{});
    case Codec::kTrellis3: return f(Trellis<3>{});
    case Codec::kTrellis4: return f(Trellis<4>{});
    case Codec::kTrellis5: return f(Trellis<5>{});
      // clang-format on
  }
}

}  // namespace bitfold::cuda

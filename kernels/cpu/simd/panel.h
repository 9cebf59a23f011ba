// The ways in which matmul's inner loops walk a few vectors of columns down a weight.
#pragma once

#include "dot.h"
#include "prefetch.h"
#include "trellis.h"
#include "unpack.h"

namespace bitfold {
namespace {

constexpr int kTileVectors = kTile / kLanes;

// What the inner loops need to know of a weight at compile time. Levels are `kLevelBits` wide as
// integers, and a block has `kScaleCount` scales.
template <int kCodeBits, Levels kLevelType, bool kHasZeros = false, int kLevelBits = kCodeBits,
          int kScaleCount = 1>
struct Codes {
  static constexpr int kBits = kCodeBits, kDotBits = kLevelBits, kScales = kScaleCount;
  static constexpr Levels kLevels = kLevelType;
  static constexpr bool kTable = kLevels == Levels::kTable, kZeros = kHasZeros;
  static constexpr bool kTrellis = kLevels == Levels::kTrellis;
};

template <int kBits>
using TrellisCodes = Codes<kBits, Levels::kTrellis, false, kTrellisLevelBits<kBits>>;

// Calls `f` with the `Codes` of a weight whose levels are not floats.
template <typename F>
void WithCodes(const Weight& w, F f) {
  if (w.level_type == Levels::kTable) {
    // Narrow levels save work only where whole bytes have to be split.
    constexpr int kNarrow = OperandOf<8>::kParts > 1 ? kNarrowTableBits : 8;
    if (w.matrix_scales) return f(Codes<4, Levels::kTable, false, kNarrow, 2>{});
    if (w.narrow_table) return f(Codes<4, Levels::kTable, false, kNarrow>{});
    return f(Codes<4, Levels::kTable, false, 8>{});
  }
  if (w.level_type == Levels::kTrellis) {
    if (w.bits < 4) return w.bits == 2 ? f(TrellisCodes<2>{}) : f(TrellisCodes<3>{});
    return w.bits == 4 ? f(TrellisCodes<4>{}) : f(TrellisCodes<5>{});
  }
  if (w.half_groups) return f(Codes<6, Levels::kIntegers, false, 6, 2>{});
  WithBits(w.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    w.zeros ? f(Codes<kBits, Levels::kIntegers, true>{}) : f(Codes<kBits, Levels::kIntegers>{});
  });
}

// Reads the packed weight itself, a block at a time.
template <typename C, int kVectorCount>
class Panel {
 public:
  static constexpr int kDotBits = C::kDotBits, kScales = C::kScales, kVectors = kVectorCount;
  static constexpr bool kZeros = C::kZeros;

  BITFOLD_INLINE Panel(const Weight& w, int64_t column)
      : w_(w),
        codes_(w.codes + column / kTile * w.blocks * C::kBits * kTile + column % kTile),
        group_(column / kTile * w.groups * kTile + column % kTile),
        last_group_(group_ + (w.groups - 1) * kTile),
        left_in_group_(w.group_blocks),
        starts_tile_(kVectors >= kTileVectors || column % kTile == 0) {
    if constexpr (C::kTrellis) trellis_.TakeLevels(w);
    if constexpr (C::kTable) {
      const U8 unsigned_levels = U8(LoadTable(w.level_bytes)) + uint8_t(1 << (kDotBits - 1));
      table_ = DotSum<kDotBits>::Prepare(U32(unsigned_levels));
    }
    if constexpr (kScales > 1 && C::kTable) {
      for (int v = 0; v < kVectors; ++v) matrix_scales_[v] = MatrixScale(w, column + v * kLanes);
    }
  }

  // Returns four codes of each column, or for a trellis their levels as `kDotBits` wide codes.
  BITFOLD_INLINE U32 Quad(int vector, int quad) const {
    const uint32_t* block = codes_ + Offset(vector, w_.blocks * C::kBits);
    if constexpr (C::kTrellis)
      return trellis_.Quad(block, starts_tile_ && vector % kTileVectors == 0, quad);
    return UnpackQuad<C::kBits>([=](int i) { return Load<U32>(block + i * kTile); }, quad);
  }
  BITFOLD_INLINE OperandOf<kDotBits> Operand(int vector, int quad) const {
    const U32 codes = Quad(vector, quad);
    if constexpr (!C::kTable) return DotSum<kDotBits>::Prepare(codes);
    OperandOf<kDotBits> levels;
    BITFOLD_UNROLL
    for (int i = 0; i < levels.kParts; ++i) levels.parts[i] = LookUpBytes(table_.parts[i], codes);
    return levels;
  }
  BITFOLD_INLINE F32 Scale(int vector, int part) const {
    const int64_t offset = Offset(vector, w_.groups);
    if constexpr (kScales > 1) {  // The last block may lack its second half.
      const int64_t group = Min(group_ + part * kTile, last_group_);
      if constexpr (!C::kTable) return LoadScales(w_, group + offset, Scales::kFloat16);
      return LoadScales(w_, group + offset, Scales::kE4M3) * matrix_scales_[vector];
    }
    const bool exponents = C::kTable && w_.scale_type == Scales::kE8M0;
    return LoadScales(w_, group_ + offset, exponents ? Scales::kE8M0 : Scales::kFloat16);
  }
  BITFOLD_INLINE F32 Origins(int vector) const {
    if constexpr (kZeros) return LoadZeros(w_, group_ + Offset(vector, w_.groups));
    return Splat(float(1 << (kDotBits - 1)));
  }

  BITFOLD_INLINE void NextBlock() {
    codes_ += C::kBits * kTile;
    if (--left_in_group_ == 0) group_ += kScales * kTile, left_in_group_ = w_.group_blocks;
  }

 private:
  static BITFOLD_INLINE int64_t Offset(int vector, int64_t tile_length) {
    return vector / kTileVectors * tile_length * kTile + vector % kTileVectors * kLanes;
  }

  const Weight& w_;
  const uint32_t* codes_;
  int64_t group_, last_group_, left_in_group_;
  bool starts_tile_;
  TrellisDecoder<C::kBits> trellis_;
  OperandOf<kDotBits> table_{};
  float matrix_scales_[kVectors] = {};
};

// Reads blocks that were unpacked once, for many rows. They have no zero points.
template <int kLevelBits, int kVectorCount>
struct UnpackedPanel {
  static constexpr int kDotBits = kLevelBits, kScales = 1, kVectors = kVectorCount;
  static constexpr bool kZeros = false;

  struct Block {
    OperandOf<kDotBits> quads[8][kVectors];
    F32 scales[kVectors];

    template <typename Packed>
    BITFOLD_INLINE void Take(Packed& panel) {
      BITFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        OperandOf<kDotBits> own[8];  // A store would make the compiler load the words again.
        BITFOLD_UNROLL
        for (int quad = 0; quad < 8; ++quad) own[quad] = panel.Operand(v, quad);
        BITFOLD_UNROLL
        for (int quad = 0; quad < 8; ++quad) quads[quad][v] = own[quad];
        scales[v] = panel.Scale(v, 0);
      }
      panel.NextBlock();
    }
  };
  const Block* block;

  BITFOLD_INLINE OperandOf<kDotBits> Operand(int vector, int quad) const {
    return block->quads[quad][vector];
  }
  BITFOLD_INLINE F32 Scale(int vector, int) const { return block->scales[vector]; }
  BITFOLD_INLINE void NextBlock() { ++block; }
};

// Fetches the next panel while the passes over this one run, a little with each block.
struct NextPanel {
  static constexpr int kBytesPerBit = 2 * kLanes * 4;
  Prefetcher codes, scales;

  // A pass takes a step for every so many `blocks`.
  static NextPanel After(const Weight& w, int64_t column, int64_t passes, int64_t blocks = 1) {
    const int64_t next = column + (2 * kLanes > kTile ? 2 * kLanes : kTile);
    const auto step = [=](int64_t bytes) { return (blocks * bytes + passes - 1) / passes; };
    return {{w.codes, next * w.blocks * w.bits * 4, step(kBytesPerBit * w.bits)},
            {w.scales, next * w.groups * w.scale_bytes,
             step(2 * kLanes * w.scale_bytes * w.groups / w.blocks)}};
  }
  BITFOLD_INLINE void Step() { codes.Step(), scales.Step<kCacheLine>(); }
};

// For a single row, which makes one pass: fetches a fixed distance ahead of one tile's codes.
template <int kBits, bool kZeros>
struct FurtherOn {
  static constexpr int kBlockBytes = kTile * kBits * 4, kBlocksAhead = 6144 / kBlockBytes;
  Prefetcher codes, scales, zeros;

  static FurtherOn From(const Weight& w, int64_t tile) {
    const auto by_group = [&](const void* array, int bytes) {
      const int64_t tile_bytes = w.groups * kTile * bytes, step = tile_bytes / w.blocks;
      // With one scale for each column, `step` rounds to about 0, so two more lines are added.
      return Prefetcher(array, tile * tile_bytes + 2 * kBlocksAhead * step + 2 * kCacheLine, step);
    };
    return {{w.codes, (tile * w.blocks + kBlocksAhead) * kBlockBytes, kBlockBytes},
            by_group(w.scales, w.scale_bytes),
            by_group(w.zeros, kZeros ? 1 + w.float_zeros : 0)};
  }
  BITFOLD_INLINE void Step() {
    codes.template StepExactly<kBlockBytes, kIntoL1>(), scales.template Step<kCacheLine, kIntoL1>();
    if constexpr (kZeros) zeros.template Step<kCacheLine, kIntoL1>();
  }
};

}  // namespace
}  // namespace bitfold

// The inner loops of matmul. Each keeps a few rows by a few vectors of columns in registers, and
// runs down the whole depth.
#pragma once

#include "dot.h"
#include "prefetch.h"
#include "unpack.h"

namespace bitfold {
namespace {

constexpr int kTileVectors = kTile / kLanes;

// What the inner loops need to know of a weight at compile time.
template <int kWidth, bool kHasTable, bool kHasZeros>
struct Codes {
  static constexpr int kBits = kWidth;
  static constexpr bool kTable = kHasTable, kZeros = kHasZeros;
  static constexpr int kDotBits = kTable ? 8 : kBits;  // Tables hold whole bytes.
};

// Walks `kVectors` adjacent vectors of columns down a weight, a block at a time.
template <typename C, int kVectors>
class Panel {
 public:
  BITFOLD_INLINE Panel(const Weight& w, int64_t column)
      : w_(w),
        codes_(w.codes + column / kTile * w.blocks * C::kBits * kTile + column % kTile),
        group_(column / kTile * w.groups * kTile + column % kTile),
        left_in_group_(w.group_blocks) {}

  BITFOLD_INLINE U32 Quad(int vector, int quad) const {
    return UnpackQuad<C::kBits, U32>(codes_ + Offset(vector, w_.blocks * C::kBits), quad);
  }
  BITFOLD_INLINE F32 Scales(int vector) const {
    return LoadScales(w_, group_ + Offset(vector, w_.groups), C::kTable && w_.exponent_scales);
  }
  BITFOLD_INLINE I32 Origins(int vector) const {
    if constexpr (C::kZeros) return LoadWidened(w_.zeros + group_ + Offset(vector, w_.groups));
    return Splat(1 << (C::kDotBits - 1));
  }

  BITFOLD_INLINE void NextBlock() {
    codes_ += C::kBits * kTile;
    if (--left_in_group_ == 0) group_ += kTile, left_in_group_ = w_.group_blocks;
  }

 private:
  static BITFOLD_INLINE int64_t Offset(int vector, int64_t tile_length) {
    return vector / kTileVectors * tile_length * kTile + vector % kTileVectors * kLanes;
  }

  const Weight& w_;
  const uint32_t* codes_;
  int64_t group_, left_in_group_;
};

// Fetches the next panel while the passes over this one run, a little with each block.
template <typename C>
struct NextPanel {
  static constexpr int kBlockBytes = 2 * kLanes * C::kBits * 4;
  Prefetcher codes, scales;

  static NextPanel After(const Weight& w, int64_t column, int64_t passes) {
    const int64_t next = column + (2 * kLanes > kTile ? 2 * kLanes : kTile);
    const int64_t scale_bytes = w.exponent_scales ? 1 : 2;
    const int64_t scale_step = 2 * kLanes * scale_bytes * w.groups / w.blocks;
    return {{w.codes, next * w.blocks * C::kBits * 4, (kBlockBytes + passes - 1) / passes},
            {w.scales, next * w.groups * scale_bytes, (scale_step + passes - 1) / passes}};
  }
  BITFOLD_INLINE void Step() { codes.Step<kBlockBytes>(), scales.Step<kCacheLine>(); }
};

// For a single row, which makes one pass: fetches a fixed distance ahead of one tile's codes.
template <typename C>
struct FurtherOn {
  static constexpr int kBlockBytes = kTile * C::kBits * 4, kBlocksAhead = 6144 / kBlockBytes;
  Prefetcher codes, scales;

  static FurtherOn From(const Weight& w, int64_t tile) {
    const int64_t group_bytes = kTile * (w.exponent_scales ? 1 : 2);
    const int64_t scale_step = group_bytes * w.groups / w.blocks;
    return {{w.codes, (tile * w.blocks + kBlocksAhead) * kBlockBytes, kBlockBytes},
            {w.scales, tile * w.groups * group_bytes + 2 * kBlocksAhead * scale_step, scale_step}};
  }
  BITFOLD_INLINE void Step() {
    codes.Step<kBlockBytes, kIntoL1>(), scales.Step<kCacheLine, kIntoL1>();
  }
};

// Stores the lanes of `y` that fall inside the product's columns.
__attribute__((noinline)) void StoreCropped(const Product& p, int64_t row, int64_t at, F32 y) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (0 <= at + lane && at + lane < p.count) p.y[row * p.count + at + lane] = y[lane];
  }
}

template <int kRows, int kVectors>
BITFOLD_INLINE void StoreResults(const Product& p, int64_t row, int64_t column,
                                 const F32 (&y)[kRows][kVectors], float factor) {
  const int64_t at = column - p.first, stride = p.count;
  if (0 <= at && at + kVectors * kLanes <= stride) {
    float* out = p.y + row * stride + at;
    BITFOLD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      Store(out + i / kVectors * stride + i % kVectors * kLanes,
            y[i / kVectors][i % kVectors] * factor);
    }
    return;
  }
  BITFOLD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    StoreCropped(p, row + r, at + v * kLanes, y[r][v] * factor);
  }
}

template <typename C, int kRows, int kVectors, typename Upcoming>
__attribute__((noinline)) void MultiplyRounded(const Product& p, int64_t row, int64_t column,
                                               Upcoming& upcoming) {
  Upcoming next = upcoming;
  using Sum = DotSum<C::kDotBits>;
  const Weight& w = *p.weight;
  const int64_t blocks = w.blocks;
  Panel<C, kVectors> panel(w, column);
  F32 y[kRows][kVectors] = {};
  for (const RoundedBlock *x = p.rounded + row * blocks, *end = x + blocks; x < end; ++x) {
    next.Step();
    Sum sums[kRows][kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      sums[r][v].Start(Splat(x[r * blocks].negated_sum) * (panel.Origins(v) - Sum::kOffset));
    }
    BITFOLD_UNROLL
    for (int quad = 0; quad < 8; ++quad) {
      U32 codes[kVectors];
      BITFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        codes[v] = panel.Quad(v, quad);
        if constexpr (C::kTable) codes[v] = LookUpBytes(w.level_bytes, codes[v]);
      }
      BITFOLD_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        sums[r][v].Add(codes[v], Splat(Load<int32_t>(x[r * blocks].codes + 4 * quad)), quad);
      }
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      y[r][v] += ToFloat(sums[r][v].Total()) * (panel.Scales(v) * x[r * blocks].scale);
    }
    panel.NextBlock();
  }
  upcoming = next;
  StoreResults(p, row, column, y, C::kTable ? w.unit : 1);
}

template <typename C, int kRows, int kVectors>
__attribute__((noinline)) void MultiplyFloats(const Product& p, int64_t row, int64_t column) {
  const Weight& w = *p.weight;
  const int64_t depth = w.blocks * kBlock;
  Panel<C, kVectors> panel(w, column);
  F32 y[kRows][kVectors] = {};
  for (const float *x = p.floats + row * depth, *end = x + depth; x < end; x += kBlock) {
    U32 quads[8][kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < 8 * kVectors; ++i) {
      quads[i / kVectors][i % kVectors] = panel.Quad(i % kVectors, i / kVectors);
    }
    F32 sums[kRows][kVectors] = {};
    for (int quad = 0; quad < 8; ++quad) {
      BITFOLD_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i) {
        const int byte = i / kVectors, v = i % kVectors;
        const I32 code = I32(quads[quad][v] >> 8 * byte & 0xff);
        const F32 level =
            C::kTable ? LookUpFloats(w.levels, code) : ToFloat(code - panel.Origins(v));
        BITFOLD_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] += level * x[r * depth + 4 * quad + byte];
      }
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      y[r][v] += sums[r][v] * panel.Scales(v);
    }
    panel.NextBlock();
  }
  StoreResults(p, row, column, y, 1);
}

template <typename C, int kVectors>
void MultiplyPanel(const Product& p, int64_t column) {
  int64_t row = 0;
  if (p.floats) {
    for (; row + 4 <= p.rows; row += 4) MultiplyFloats<C, 4, kVectors>(p, row, column);
    for (; row < p.rows; ++row) MultiplyFloats<C, 1, kVectors>(p, row, column);
    return;
  }
  constexpr int kMaxRows = DotSum<C::kDotBits>::kMaxRows;
  auto next = NextPanel<C>::After(*p.weight, column, (p.rows + kMaxRows - 1) / kMaxRows);
  for (; row + kMaxRows <= p.rows; row += kMaxRows) {
    MultiplyRounded<C, kMaxRows, kVectors>(p, row, column, next);
  }
  if constexpr (kMaxRows > 4) {
    for (; row + 4 <= p.rows; row += 4) MultiplyRounded<C, 4, kVectors>(p, row, column, next);
  }
  for (; row + 2 <= p.rows; row += 2) MultiplyRounded<C, 2, kVectors>(p, row, column, next);
  if (row < p.rows) MultiplyRounded<C, 1, kVectors>(p, row, column, next);
}

template <typename C>
void MultiplyTiles(const Product& p, int64_t begin, int64_t end) {
  if (p.rows == 1 && p.rounded) {  // Memory sets the pace, and is fastest read in order.
    for (int64_t tile = begin; tile < end; ++tile) {
      auto next = FurtherOn<C>::From(*p.weight, tile);
      MultiplyRounded<C, 1, kTileVectors>(p, 0, tile * kTile, next);
    }
    return;
  }
  int64_t column = begin * kTile;
  for (; column + 2 * kLanes <= end * kTile; column += 2 * kLanes) MultiplyPanel<C, 2>(p, column);
  if constexpr (kLanes == kTile) {
    if (column < end * kTile) MultiplyPanel<C, 1>(p, column);
  }
}

void Multiply(const Product& p, int64_t begin, int64_t end) {
  const Weight& w = *p.weight;
  if (w.has_table) return MultiplyTiles<Codes<4, true, false>>(p, begin, end);
  WithBits(w.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    w.zeros ? MultiplyTiles<Codes<kBits, false, true>>(p, begin, end)
            : MultiplyTiles<Codes<kBits, false, false>>(p, begin, end);
  });
}

}  // namespace
}  // namespace bitfold

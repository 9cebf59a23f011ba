// Matmul on Intel's AMX, 32 rows by 32 columns at a time. While the tile registers sum one stretch,
// the vector units scale the one before it.
#include "matrix_operands.h"
#include "results.h"

#if defined(__AVX512F__)
#include "amx_instructions.h"
#else
#include "amx_loops.h"
#endif

namespace bitfold {
namespace {

constexpr int kGroupRows = 16, kRowBytes = 64;  // Of a whole tile register.
// The first register of each kind. There are two by two of sums, and two of each of the others.
constexpr int kSums = 0, kActivations = 4, kWeights = 6;

// Groups of rows and tiles of columns are laid out alike.
static_assert(kGroupRows == kTile);
using Layout = OperandLayout<kTile>;

// The depth of one instruction.
int Step(int stretch) { return Min(stretch, kRowBytes); }

void Configure(int step) {
  TileConfig config;
  for (int i = 0; i < 8; ++i) {
    config.rows[i] = i < kWeights ? kGroupRows : step / 4;
    config.row_bytes[i] = kActivations <= i && i < kWeights ? step : kRowBytes;
  }
  ConfigureTiles(config);
}

// Calls `f` with the group and the tile of each register of sums, as types.
template <int kGroups, int kTiles, int kDone = 0, typename F>
BITFOLD_INLINE void ForSums(F f) {
  f(std::integral_constant<int, kDone / kTiles>{}, std::integral_constant<int, kDone % kTiles>{});
  if constexpr (kDone + 1 < kGroups * kTiles) ForSums<kGroups, kTiles, kDone + 1>(f);
}

// The product of one or two groups of rows with one or two unpacked tiles.
template <int kGroups, int kTiles>
class Block {
 public:
  Block(const Product& p, const Layout& layout, int64_t row, const char* tiles)
      : p_(p),
        layout_(layout),
        row_(row),
        groups_(static_cast<const char*>(p.x) + row / kGroupRows * layout.bytes()),
        tiles_(tiles) {}

  __attribute__((noinline)) void Multiply(int64_t column, NextPanel& next) const {
    const Weight& w = *p_.weight;
    const auto scale = [&](int64_t stretch, const Sums& sums, F32(&y)[kRows][kVectors]) {
      w.zeros ? AddScaled<true>(stretch, sums, y) : AddScaled<false>(stretch, sums, y);
    };
    PrefetchResults<kRows, kVectors>(p_, row_, column);
    Sums sums[2];
    F32 y[kRows][kVectors] = {};
    for (int64_t stretch = 0; stretch < layout_.stretches; ++stretch) {
      Sum(stretch, next);
      if (stretch > 0) scale(stretch - 1, sums[(stretch - 1) % 2], y);
      ForSums<kGroups, kTiles>([&](auto group, auto tile) {
        StoreTile<kSums + 2 * group + tile>(
            &sums[stretch % 2][group * kGroupRows][tile * kTileVectors], sizeof sums[0][0]);
      });
    }
    scale(layout_.stretches - 1, sums[(layout_.stretches - 1) % 2], y);
    for (int i = 0; w.unit != 1 && i < kRows * kVectors; ++i)
      y[i / kVectors][i % kVectors] *= w.unit;
    StoreBlock(p_, row_, column, reinterpret_cast<F32*>(y), Min<int64_t>(kRows, p_.rows - row_),
               kVectors);
  }

 private:
  static constexpr int kRows = kGroups * kGroupRows, kVectors = kTiles * kTileVectors;
  using Sums = I32[kRows][kVectors];

  BITFOLD_INLINE void Sum(int64_t stretch, NextPanel& next) const {
    const int64_t step = Step(p_.stretch), apart = layout_.bytes();
    const int64_t begin = stretch * p_.stretch, end = Min(begin + p_.stretch, layout_.depth);
    ForSums<kGroups, kTiles>([](auto group, auto tile) { ZeroTile<kSums + 2 * group + tile>(); });
    for (int64_t at = begin; at < end; at += step) {
      ForSums<kGroups, kTiles>([&](auto group, auto tile) {
        if (tile == 0)
          LoadTile<kActivations + group>(groups_ + group * apart + at * kGroupRows, step);
        if (group == 0) LoadTile<kWeights + tile>(tiles_ + tile * apart + at * kTile, kRowBytes);
        AddTileProduct<kSums + 2 * group + tile, kActivations + group, kWeights + tile>();
      });
      next.Step();
    }
  }

  template <bool kCorrects>
  BITFOLD_INLINE void AddScaled(int64_t stretch, const Sums& sums,
                                F32 (&y)[kRows][kVectors]) const {
    const auto scales_of = [&](const char* operands, int index) {
      return reinterpret_cast<const float*>(operands + index * layout_.bytes() +
                                            layout_.scales(stretch));
    };
    F32 scales[kVectors], corrections[kVectors];
    BITFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const float* own = scales_of(tiles_, v / kTileVectors) + v % kTileVectors * kLanes;
      scales[v] = Load<F32>(own), corrections[v] = kCorrects ? Load<F32>(own + kTile) : F32{};
    }
    for (int group = 0; group < kGroups; ++group) {
      const float* of_rows = scales_of(groups_, group);
      for (int i = 0, r = group * kGroupRows; i < kGroupRows; ++i, ++r) {
        const float scale = of_rows[i], correction = of_rows[kGroupRows + i];
        BITFOLD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          F32 sum = ToFloat(sums[r][v]);
          if (kCorrects) sum += corrections[v] * correction;  // It is exact.
          y[r][v] += sum * (scales[v] * scale);
        }
      }
    }
  }

  const Product& p_;
  const Layout layout_;
  const int64_t row_;
  const char *const groups_, *const tiles_;
};

template <int kTiles>
void MultiplyPanel(const Product& p, int64_t tile, char* scratch) {
  const Layout layout(p.weight->blocks, p.stretch);
  for (int i = 0; i < kTiles; ++i) {
    UnpackTile(*p.weight, tile + i, p.stretch, [](U32&, U32&) {}, scratch + i * layout.bytes());
  }
  // It takes a step for each block of each pass, and an instruction may take two blocks.
  const int64_t passes = p.rows / (2 * kGroupRows) * kBlock / Step(p.stretch);
  auto next = NextPanel::After(*p.weight, tile * kTile, Max<int64_t>(1, passes));
  int64_t row = 0;
  for (; row + kGroupRows < p.rows; row += 2 * kGroupRows) {
    Block<2, kTiles>(p, layout, row, scratch).Multiply(tile * kTile, next);
  }
  if (row < p.rows) Block<1, kTiles>(p, layout, row, scratch).Multiply(tile * kTile, next);
}

void Multiply(const Product& p, int64_t begin, int64_t end, char* scratch) {
  Configure(Step(p.stretch));  // Other code on this thread may have changed the shapes.
  for (; begin + 2 <= end; begin += 2) MultiplyPanel<2>(p, begin, scratch);
  if (begin < end) MultiplyPanel<1>(p, begin, scratch);
  ReleaseTiles();
}

void Arrange(const RoundedBlock* x, int rows, int64_t blocks, int stretch, char* group) {
  const auto arrange = Step(stretch) == 64   ? ArrangeRows<kGroupRows, 64>
                       : Step(stretch) == 32 ? ArrangeRows<kGroupRows, 32>
                                             : ArrangeRows<kGroupRows, 16>;
  arrange(x, rows, blocks, stretch, group);
}

}  // namespace

extern const MatrixUnit BITFOLD_TARGET = {
    kGroupRows,
    kGroupRows,
    1 << 20,  // Half of the L2 cache of every CPU with AMX.
    [](int64_t blocks, int stretch) { return Layout(blocks, stretch).bytes(); },
    [](int64_t blocks, int stretch) { return 2 * Layout(blocks, stretch).bytes(); },
    Arrange,
    Multiply,
};

}  // namespace bitfold

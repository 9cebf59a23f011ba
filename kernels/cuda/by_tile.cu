// Multiplies tiles of 8 rows, in three launches.
//
// The first rounds the activations. In the second, a thread block takes 256 columns, up to 64 rows
// and a slice of the depth, and each of its warps a strip. The third adds up the slices' sums,
// always in the same order, and finishes the results.
#include <algorithm>

#include "epilogue.h"
#include "rows.h"
#include "runs.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kTileRows = 8, kFewTiles = 2, kManyTiles = 8;
constexpr int kRowBytes =
    sizeof(Rounded) + 32;                       // In shared memory. Four rows then cover the banks.
constexpr int kFinishedColumns = 4 * kThreads;  // By a thread block of the last launch.

struct Plan {
  Scratch scratch;
  int parts, splits, split_chunks;
  // Where each sibling starts: in a row of sums, and among the thread blocks of the later launches.
  int first_sums[kMostSiblings + 1], first_groups[kMostSiblings + 1];
  int first_finishes[kMostSiblings + 1];
};

// Returns the sibling that an index belongs to, and counts the index from that sibling's start.
BITFOLD_DEVICE int TakeSibling(const int (&starts)[kMostSiblings + 1], int& index) {
  int sibling = 0;
  while (index >= starts[sibling + 1]) ++sibling;
  index -= starts[sibling];
  return sibling;
}

BITFOLD_KERNEL(kMostWarps* kWarp, 1)
RoundRows(BITFOLD_ARGUMENT Matmul m, Rounded* rounded, int warps) {
  const int row = BlockIndex() % m.rows.count;
  const Span& span = m.products[BlockIndex() / m.rows.count].span;
  const int first = FirstColumn(span, FindPart(m.rows, 1, row).entry);
  RowReader activations(m.rows, row, span.weight, first, {0, Warp(), warps});
  activations.Measure(*reinterpret_cast<TeamSums*>(Shared()));
  activations.Round(rounded + int64_t(BlockIndex()) * span.weight.chunks);
}

// What a thread block multiplies.
struct Slice {
  const Rounded* x;  // [rows, all chunks]
  uint32_t tile;
  int rows, first_chunk, end_chunk;
};

// Shared memory holds two chunks of each row, so that one arrives while the other is multiplied.
template <int kTiles>
BITFOLD_DEVICE uint8_t* StageOf(int chunk) {
  return Shared() + chunk % 2 * kTiles * kTileRows * kRowBytes;
}

template <int kTiles>
BITFOLD_DEVICE void StartStage(const Slice& slice, int chunks, int chunk) {
  constexpr int kCopies = sizeof(Rounded) / 16;
  BITFOLD_NO_UNROLL
  for (int i = ThreadIndex(); i < slice.rows * kCopies; i += kThreads) {
    const int row = i / kCopies, offset = i % kCopies * 16;
    StartCopy(StageOf<kTiles>(chunk) + row * kRowBytes + offset,
              reinterpret_cast<const uint8_t*>(slice.x + row * chunks + chunk) + offset);
  }
  EndCopyGroup();
}

// For each tile, lane 4g + t has its columns' totals with the rows 2t and 2t + 1.
template <int kTiles>
using Totals = Four[kTiles][2];

// Both operands' scales are constant over `kStretch` blocks, so those are summed as integers.
template <int kTiles, int kStretch, typename Reader>
BITFOLD_DEVICE void SumSlice(const Matrix& w, Reader reader, const Ring& ring, const Slice& slice,
                             Totals<kTiles>& totals) {
  using Codec = typename Reader::Codec;
  const Table table = w.table;
  reader.Start({slice.tile, slice.first_chunk});
  BITFOLD_NO_UNROLL
  for (int chunk = slice.first_chunk; chunk < slice.end_chunk; ++chunk) {
    const bool is_last = chunk + 1 == slice.end_chunk;
    const Place now{slice.tile, chunk}, next{slice.tile, is_last ? w.chunks : chunk + 1};
    WaitForCopies<0>();
    Barrier();
    if (!is_last) StartStage<kTiles>(slice, w.chunks, chunk + 1);
    const StoredScales stored = ring.scales;
    reader.RequestScales(next);
    const auto row_of = [stage = StageOf<kTiles>(chunk)](int tile, int row) -> const Rounded& {
      return *reinterpret_cast<const Rounded*>(stage + (tile * kTileRows + row) * kRowBytes);
    };
    // Adds `term(column, vector)` times a number of each row to a tile's totals.
    const auto add = [&](int tile, auto of_row, auto term) {
      BITFOLD_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        const float factor = of_row(row_of(tile, 2 * (Lane() % 4) + vector));
        BITFOLD_UNROLL
        for (int c = 0; c < 4; ++c) totals[tile][vector].at[c] += term(c, vector) * factor;
      }
    };

    Sums sums[kTiles];
    BITFOLD_UNROLL
    for (int block = 0; block < kChunkBlocks; ++block) {
      Levels4 levels;
      reader.TakeLevels(table, now, next, block, levels);
      const bool ends_stretch = (block + 1) % kStretch == 0;
      BITFOLD_UNROLL
      for (int half = 0; half <= Codec::kHalves; ++half) {
        Four scales = {};
        if (ends_stretch) {
          scales = reader.ScalesOf(OfBlock(half ? stored.others : stored.scales, block));
        }
        BITFOLD_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const auto x = Load<uint32_t, 2>(row_of(tile, Lane() / 4).codes[4 * block + Lane() % 4]);
          sums[tile].Add(levels, OfGroup<Codec>({x.at[0], x.at[1]}, half));
          if (!ends_stretch) continue;
          add(
              tile, [&](const Rounded& row) { return row.scales[block]; },
              [&](int c, int vector) { return sums[tile].Scaled(c, vector, scales.at[c]); });
          sums[tile] = {};
        }
      }
    }
    BITFOLD_NO_UNROLL
    for (int block = 0; Reader::kZeros && block < kChunkBlocks; ++block) {
      const Four scales = reader.ScalesOf(OfBlock(stored.scales, block));
      const Four offsets = reader.OffsetsOf(OfBlock(stored.others, block));
      BITFOLD_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        add(
            tile, [&](const Rounded& row) { return row.sums[block]; },
            [&](int c, int) { return offsets.at[c] * scales.at[c]; });
      }
    }
  }
}

// With many rows, the totals take the registers that a second thread block would need.
constexpr int ResidentBlocks(int tiles) { return tiles == kFewTiles ? 2 : 1; }

template <int kTiles, int kResident = ResidentBlocks(kTiles)>
BITFOLD_KERNEL(kThreads, kResident)
ByTile(BITFOLD_ARGUMENT Matmul m, BITFOLD_ARGUMENT Plan plan) {
  // Neighbouring thread blocks take the same weights, and so find them in the L2 cache.
  const Part part = FindPart(m.rows, kTiles * kTileRows, BlockIndex() % plan.parts);
  if (part.rows == 0) return;
  const int split = BlockIndex() / plan.parts % plan.splits;
  int group = BlockIndex() / plan.parts / plan.splits;
  const int sibling = TakeSibling(plan.first_groups, group), strip = group * kWarps + Warp();
  const Span& span = m.products[sibling].span;
  const Matrix& w = span.weight;
  Slice slice;
  slice.x = plan.scratch.rounded + (int64_t(sibling) * m.rows.count + part.row) * w.chunks;
  slice.rows = part.rows,
  slice.tile = OwnTile(w, FirstColumn(span, part.entry) / kTile + 2 * strip);
  slice.first_chunk = split * plan.split_chunks;
  slice.end_chunk = Least(slice.first_chunk + plan.split_chunks, w.chunks);
  StartStage<kTiles>(slice, w.chunks, slice.first_chunk);

  Totals<kTiles> totals = {};
  Ring ring = {};
  WithReader(w, ring, [&](auto reader) {
    using Reader = decltype(reader);
    if constexpr (!Reader::Codec::kHalves && !Reader::kZeros) {
      if (w.has_long_groups && m.rows.rounding != Rounding::kByBlock) {
        return SumSlice<kTiles, kChunkBlocks / 2>(w, reader, ring, slice, totals);
      }
    }
    SumSlice<kTiles, 1>(w, reader, ring, slice, totals);
  });

  const int column = plan.first_sums[sibling] + strip * kStrip + Lane() / 4 * 4;
  if (column >= plan.first_sums[sibling + 1]) return;
  const int64_t width = plan.first_sums[m.siblings];
  float* sums = plan.scratch.sums + (int64_t(split) * m.rows.count + part.row) * width + column;
  BITFOLD_UNROLL
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int row = i / 2 * kTileRows + 2 * (Lane() % 4) + i % 2;
    if (row < part.rows) Store<float, 4>(sums + row * width, totals[i / 2][i % 2]);
  }
}

BITFOLD_KERNEL(kThreads, 1) FinishRows(BITFOLD_ARGUMENT Matmul m, BITFOLD_ARGUMENT Plan plan) {
  const int row = BlockIndex() % m.rows.count;
  int index = BlockIndex() / m.rows.count;
  const int sibling = TakeSibling(plan.first_finishes, index);
  const Part part = FindPart(m.rows, 1, row);
  const int64_t width = plan.first_sums[m.siblings];
  const int end = Least((index + 1) * kFinishedColumns, m.products[sibling].span.count);
  for (int column = index * kFinishedColumns + ThreadIndex(); column < end; column += kThreads) {
    StoreResult(m, sibling, row, column, part.rows, [&](int i) {
      const Span& span = m.products[i].span;
      const int first = FirstColumn(span, part.entry);
      const float* sums = plan.scratch.sums + row * width + plan.first_sums[i] + first % kTile;
      float sum = 0;
      for (int split = 0; split < plan.splits; ++split) {
        sum += sums[split * width * m.rows.count + column];
      }
      return sum * UnitOf(span.weight, (first + column) / kTile);
    });
  }
}

}  // namespace

void MultiplyByTile(const Matmul& m, const Scratch& scratch, Stream stream) {
  Plan plan{};
  plan.scratch = scratch;
  for (int i = 0; i < m.siblings; ++i) {
    const Span& span = m.products[i].span;
    const int finishes = m.is_gated && i ? 0 : CeilDiv(span.count, kFinishedColumns);
    plan.first_sums[i + 1] = plan.first_sums[i] + WindowOf(span);
    plan.first_groups[i + 1] = plan.first_groups[i] + CeilDiv(WindowOf(span), kWarps * kStrip);
    plan.first_finishes[i + 1] = plan.first_finishes[i] + finishes;
  }
  const int64_t groups = plan.first_groups[m.siblings], rows = m.rows.count;
  const int64_t finishes = plan.first_finishes[m.siblings];
  if (finishes == 0) return;

  // Short parts waste less on a short run, and give a small product more thread blocks.
  const int chunks = m.products[0].span.weight.chunks, processors = DeviceLimits().processors;
  const int most_splits = std::min(chunks, scratch.most_splits), few_rows = kFewTiles * kTileRows;
  const bool is_small = groups * most_splits * MostParts(m.rows, few_rows) <= 2 * processors;
  const int tiles = is_small || rows <= 2 * few_rows * m.rows.entries ? kFewTiles : kManyTiles;
  plan.parts = MostParts(m.rows, tiles * kTileRows);
  const int64_t room = processors * ResidentBlocks(tiles) / (groups * plan.parts);
  plan.split_chunks = CeilDiv(chunks, std::clamp<int64_t>(room, 1, most_splits));
  plan.splits = CeilDiv(chunks, plan.split_chunks);

  const int warps = WarpsFor(chunks, kMostWarps);
  Launch(RoundRows, {m.siblings * rows, warps * kWarp, sizeof(TeamSums)}, stream, m,
         scratch.rounded, warps);
  Launch(tiles == kFewTiles ? ByTile<kFewTiles> : ByTile<kManyTiles>,
         {groups * plan.splits * plan.parts, kThreads, 2 * tiles * kTileRows * kRowBytes}, stream,
         m, plan);
  Launch(FinishRows, {finishes * rows, kThreads, 0}, stream, m, plan);
}

}  // namespace bitfold::cuda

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
// In shared memory. Four rows then cover the banks.
constexpr int kRowBytes = sizeof(Rounded) + 32;

struct Plan {
  Scratch scratch;
  int parts, splits, split_chunks;
  int finished_columns;  // By a thread block of the last launch.
  // Where each sibling starts: in a row of sums, and among the thread blocks of the later launches.
  int first_sums[kMostSiblings + 1], first_groups[kMostSiblings + 1];
  int first_finishes[kMostSiblings + 1];
};

BITFOLD_KERNEL(kMostWarps* kWarp, 2)
RoundRows(BITFOLD_ARGUMENT Matmul m, Rounded* rounded, WholeRows teams) {
  const int row = BlockIndex() % m.rows.count;
  const Span& span = m.products[BlockIndex() / m.rows.count].span;
  RowReader activations = teams.Measured(m.rows, row, span, FindPart(m.rows, 1, row).entry);
  activations.Round(rounded + int64_t(BlockIndex()) * span.weight.chunks);
}

// Loads go to the lane's own slots in shared memory. A warp has only six counters of loads to wait
// on, so in a loop that reads shared memory often, it would wait for a `Ring`'s too early.
struct StagedRing {
  using Slots = uint8_t[kSlots][kWarp][16];
  Slots& slots;  // The warp's.

  BITFOLD_DEVICE void Request(bool condition, int slot, const uint8_t* from) {
    if (condition) StartCopy(slots[slot][Lane()], from);
  }
  BITFOLD_DEVICE void EndBlock() { EndCopyGroup(); }
  template <int kLaterBlocks>
  BITFOLD_DEVICE void Await() {
    WaitForCopies<kLaterBlocks>();
  }
  BITFOLD_DEVICE void Take(int slot, Words& words) const {
    const auto own = Load<uint32_t, 4>(slots[slot][Lane()]);
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = own.at[i];
  }
};

// What a warp multiplies.
struct Slice {
  const uint8_t* x;  // The lane's share of the first chunk of the warp's first row.
  int rows_left;     // From that row on. A lane that copies nothing has none.
  uint32_t tile;
  int first_chunk, end_chunk;
};

template <int kTiles>
struct SharedMemory {
  // Two chunks of each row, so that one arrives while the other is multiplied.
  alignas(16) uint8_t stages[2][kTiles * kTileRows][kRowBytes];
  alignas(16) StagedRing::Slots rings[kWarps];
  // For two chunks too, each warp's scales and their `others`: [tile of the strip][block].
  alignas(16) uint8_t groups[2][kWarps][2][2][kChunkBlocks][2 * kTile];
  // Where the thread block's sums go. Held in registers to the end, these would spill.
  float* sums;
  int rows, columns;
};

template <int kTiles>
BITFOLD_DEVICE SharedMemory<kTiles>& Memory() {
  return *reinterpret_cast<SharedMemory<kTiles>*>(Shared());
}

// Starts to copy a chunk's rows and scales, in the same group of copies as the next block of codes.
// Each warp takes one row of each tile.
template <int kTiles, typename Reader>
BITFOLD_DEVICE void StartStage(const Reader& reader, const Slice& slice, int chunks, int chunk) {
  static_assert(kWarps == kTileRows);
  const int warp = ThreadIndex() / kWarp;
  const int block = Lane() / 2 % kChunkBlocks, offset = Lane() % 2 * 16;
  uint8_t* to = Memory<kTiles>().stages[chunk % 2u][warp] + 16 * Lane();
  BITFOLD_NO_UNROLL
  for (int row = 0; row < slice.rows_left; row += kTileRows) {
    StartCopy(to + row * kRowBytes, slice.x + uint32_t(row * chunks + chunk) * sizeof(Rounded));
  }
  BITFOLD_UNROLL
  for (int others = 0; others <= Reader::kHasOthers; ++others) {
    if (offset && !reader.AreFloat16(others)) continue;
    StartCopy(Memory<kTiles>().groups[chunk % 2u][warp][others][Lane() / 16][block] + offset,
              reader.GroupOf({slice.tile, chunk}, block, others) + offset);
  }
}

// For each tile, lane 4g + t has its columns' totals with the rows 2t and 2t + 1.
template <int kTiles>
struct Totals {
  Four at[kTiles][2];
};

// Both operands' scales are constant over `kStretch` blocks, so those are summed as integers.
template <int kTiles, int kStretch, typename Codec>
BITFOLD_DEVICE Totals<kTiles> SumSlice(const Matrix& w, const Slice& slice) {
  StagedRing ring{Memory<kTiles>().rings[ThreadIndex() / kWarp]};
  StripReader<Codec, StagedRing> reader(w, ring);
  const Table table = w.table;
  Totals<kTiles> totals = {};
  StartStage<kTiles>(reader, slice, w.chunks, slice.first_chunk);
  reader.Start({slice.tile, slice.first_chunk});
  BITFOLD_NO_UNROLL
  for (int chunk = slice.first_chunk; chunk < slice.end_chunk; ++chunk) {
    const bool is_last = chunk + 1 == slice.end_chunk;
    const Place now{slice.tile, chunk}, next{slice.tile, is_last ? w.chunks : chunk + 1};
    reader.AwaitBlock();  // This chunk's stage was asked for earlier.
    Barrier();
    if (!is_last) StartStage<kTiles>(reader, slice, w.chunks, chunk + 1);
    const auto stored = [&](int block, bool others) {
      const auto& groups = Memory<kTiles>().groups[chunk % 2u][ThreadIndex() / kWarp];
      return reader.OwnOf(groups[others][Lane() / 16][block], others);
    };
    const auto row_of = [&](int tile, int row) -> const Rounded& {
      const auto& stage = Memory<kTiles>().stages[chunk % 2u];
      return *reinterpret_cast<const Rounded*>(stage[tile * kTileRows + row]);
    };
    // Adds `term(column, vector)` times a number of each row to a tile's totals.
    const auto add = [&](int tile, auto of_row, auto term) {
      BITFOLD_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        const float factor = of_row(row_of(tile, 2 * (Lane() % 4) + vector));
        BITFOLD_UNROLL
        for (int c = 0; c < 4; ++c) totals.at[tile][vector].at[c] += term(c, vector) * factor;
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
        const Four scales = ends_stretch ? reader.ScalesOf(stored(block, half)) : Four{};
        BITFOLD_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const auto x = Load<uint32_t, 2>(row_of(tile, Lane() / 4).codes[4 * block + Lane() % 4]);
          sums[tile].Add(levels, OfGroup<Codec>({x.at[0], x.at[1]}, half));
          if (!ends_stretch) continue;
          add(
              tile, [&](const Rounded& row) { return row.pairs[block / 2].scales[block % 2]; },
              [&](int c, int vector) { return sums[tile].Scaled(c, vector, scales.at[c]); });
          sums[tile] = {};
        }
      }
    }
    BITFOLD_NO_UNROLL
    for (int block = 0; Codec::kZeros && block < kChunkBlocks; ++block) {
      const Four scales = reader.ScalesOf(stored(block, false));
      const Four offsets = reader.OffsetsOf(stored(block, true));
      BITFOLD_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        add(
            tile, [&](const Rounded& row) { return row.pairs[block / 2].sums[block % 2]; },
            [&](int c, int) { return offsets.at[c] * scales.at[c]; });
      }
    }
  }
  return totals;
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
  const int row = ThreadIndex() / kWarp;
  const int64_t rounded = (int64_t(sibling) * m.rows.count + part.row + row) * w.chunks;
  Slice slice;
  slice.x = reinterpret_cast<const uint8_t*>(plan.scratch.rounded + rounded) + 16 * Lane();
  slice.rows_left = 16u * Lane() < sizeof(Rounded) ? part.rows - row : 0;
  slice.tile = OwnTile(w, FirstColumn(span, part.entry) / kTile + 2 * strip);
  slice.first_chunk = split * plan.split_chunks;
  slice.end_chunk = Least(slice.first_chunk + plan.split_chunks, w.chunks);
  auto& shared = Memory<kTiles>();
  const int64_t width = plan.first_sums[m.siblings];
  if (ThreadIndex() == 0) {
    const int first = plan.first_sums[sibling] + group * kWarps * kStrip;
    shared.sums = plan.scratch.sums + (int64_t(split) * m.rows.count + part.row) * width + first;
    shared.rows = part.rows, shared.columns = plan.first_sums[sibling + 1] - first;
  }

  Totals<kTiles> totals = {};
  WithCodec(w.codec, [&](auto codec) {
    using Codec = decltype(codec);
    constexpr int kLong = Codec::kHalves || Codec::kZeros ? 1 : kChunkBlocks / 2;
    const bool is_long = kLong > 1 && w.has_long_groups && m.rows.rounding != Rounding::kByBlock;
    totals =
        is_long ? SumSlice<kTiles, kLong, Codec>(w, slice) : SumSlice<kTiles, 1, Codec>(w, slice);
  });

  const int column = ThreadIndex() / 4 * 4;
  if (column >= shared.columns) return;
  BITFOLD_UNROLL
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int own = i / 2 * kTileRows + 2 * (Lane() % 4) + i % 2;
    if (own >= shared.rows) continue;
    Store<float, 4>(shared.sums + own * width + column, totals.at[i / 2][i % 2]);
  }
}

BITFOLD_KERNEL(kThreads, 1) FinishRows(BITFOLD_ARGUMENT Matmul m, BITFOLD_ARGUMENT Plan plan) {
  const int row = BlockIndex() % m.rows.count;
  int index = BlockIndex() / m.rows.count;
  const int sibling = TakeSibling(plan.first_finishes, index);
  const Part part = FindPart(m.rows, 1, row);
  const int64_t width = plan.first_sums[m.siblings];
  const int start = index * plan.finished_columns;
  const int end = Least(start + plan.finished_columns, m.products[sibling].span.count);
  for (int column = start + ThreadIndex(); column < end; column += kThreads) {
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
  const int processors = DeviceLimits().processors;
  Plan plan{};
  plan.scratch = scratch;
  // A thread's columns share the search for their run, but wait for memory one after another.
  plan.finished_columns = m.rows.count > processors ? 4 * kThreads : kThreads;
  for (int i = 0; i < m.siblings; ++i) {
    const Span& span = m.products[i].span;
    const int finishes = m.is_gated && i ? 0 : CeilDiv(span.count, plan.finished_columns);
    plan.first_sums[i + 1] = plan.first_sums[i] + WindowOf(span);
    plan.first_groups[i + 1] = plan.first_groups[i] + CeilDiv(WindowOf(span), kWarps * kStrip);
    plan.first_finishes[i + 1] = plan.first_finishes[i] + finishes;
  }
  const int64_t groups = plan.first_groups[m.siblings], rows = m.rows.count;
  const int64_t finishes = plan.first_finishes[m.siblings];
  if (finishes == 0) return;

  // Short parts waste less on a short run, and give a small product more thread blocks.
  const int chunks = m.products[0].span.weight.chunks;
  const int most_splits = std::min(chunks, scratch.most_splits), few_rows = kFewTiles * kTileRows;
  const bool is_small = groups * most_splits * MostParts(m.rows, few_rows) <= 2 * processors;
  const int tiles =
      is_small || CeilDiv(rows, m.rows.entries) <= 2 * few_rows ? kFewTiles : kManyTiles;
  plan.parts = MostParts(m.rows, tiles * kTileRows);
  const int64_t room = processors * ResidentBlocks(tiles) / (groups * plan.parts);
  plan.split_chunks = CeilDiv(chunks, std::clamp<int64_t>(room, 1, most_splits));
  plan.splits = CeilDiv(chunks, plan.split_chunks);

  const WholeRows teams(m.rows, chunks);
  Launch(RoundRows, teams.GridOf(m.siblings * rows), stream, m, scratch.rounded, teams);
  const int64_t blocks = groups * plan.splits * plan.parts;
  if (tiles == kFewTiles) {
    Launch(ByTile<kFewTiles>, {blocks, kThreads, sizeof(SharedMemory<kFewTiles>)}, stream, m, plan);
  } else {
    Launch(ByTile<kManyTiles>, {blocks, kThreads, sizeof(SharedMemory<kManyTiles>)}, stream, m,
           plan);
  }
  Launch(FinishRows, {finishes * rows, kThreads, 0}, stream, m, plan);
}

}  // namespace bitfold::cuda

// Multiplies rows one at a time, each in thread blocks of its own. One launch does every step.
//
// A thread block serves one sibling, and loops over some of its strips. Its warps split the depth,
// and each rounds only the activations that it multiplies. In a gate, each sibling has half of
// them.
#include <algorithm>

#include "epilogue.h"
#include "rows.h"
#include "runs.h"

namespace bitfold::cuda {
namespace {

struct Plan {
  int warps;                            // In a team.
  int first_blocks[kMostSiblings + 1];  // Where each result's thread blocks start, for one row.
};

struct SharedMemory {
  TeamSums team_sums;
  float totals[2][kMostWarps][kStrip];  // Of each warp, for this strip and the one before it.
};  // The teams' `Rounded` chunks follow.

// Adds up the warp's chunks of the strip at `tile`, and then starts to load the place `after`.
//
// The tensor cores multiply 8 vectors at once. Here the vector g has a chunk's block g, and zeros
// elsewhere, so each block gets a sum of its own, and scales are applied once a chunk.
template <typename Reader>
BITFOLD_DEVICE Four SumStrip(const Matrix& w, Reader reader, const Ring& ring, const Rounded* x,
                             Team team, uint32_t tile, Place after) {
  using Codec = typename Reader::Codec;
  const Table table = w.table;
  Four totals = {};
  BITFOLD_NO_UNROLL
  for (int chunk = team.rank; chunk < w.chunks; chunk += team.warps) {
    const Place now{tile, chunk};
    const Place next = chunk + team.warps < w.chunks ? Place{tile, chunk + team.warps} : after;
    const auto codes = Load<uint32_t, 2>(x[chunk].codes[Lane()]);
    Sums sums[1 + Codec::kHalves];
    BITFOLD_UNROLL
    for (int block = 0; block < kChunkBlocks; ++block) {
      Levels4 levels;
      reader.TakeLevels(table, now, next, block, levels);
      const Bytes own = Lane() / 4 == block ? Bytes{codes.at[0], codes.at[1]} : Bytes{};
      BITFOLD_UNROLL
      for (int half = 0; half <= Codec::kHalves; ++half) {
        sums[half].Add(levels, OfGroup<Codec>(own, half));
      }
    }
    const auto steps = Load<float, 2>(x[chunk].scales + 2 * (Lane() % 4));
    const StoredScales& stored = ring.scales;
    BITFOLD_UNROLL
    for (int i = 0; i < 2 + 2 * Codec::kHalves; ++i) {
      const int vector = i % 2, half = i / 2;
      const Four scales = reader.ScalesOf(half ? stored.others[vector] : stored.scales[vector]);
      BITFOLD_UNROLL
      for (int c = 0; c < 4; ++c) {
        totals.at[c] += sums[half].Scaled(c, vector, scales.at[c]) * steps.at[vector];
      }
    }
    if (Reader::kZeros) {
      BITFOLD_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        const float sum = x[chunk].sums[2 * (Lane() % 4) + vector];
        const Four scales = reader.ScalesOf(stored.scales[vector]);
        const Four offsets = reader.OffsetsOf(stored.others[vector]);
        BITFOLD_UNROLL
        for (int c = 0; c < 4; ++c) totals.at[c] += offsets.at[c] * scales.at[c] * sum;
      }
    }
    reader.RequestScales(next);
  }
  return totals;
}

// Adds up four lanes' totals, and leaves each lane with that of the column of its own number.
BITFOLD_DEVICE float OwnColumn(const Four& totals) {
  const auto exchange = [](float even, float odd, int mask) {
    return (Lane() & mask ? odd : even) + FromPartner(Lane() & mask ? even : odd, mask);
  };
  const float low = exchange(totals.at[0], totals.at[1], 1);
  return exchange(low, exchange(totals.at[2], totals.at[3], 1), 2);
}

BITFOLD_KERNEL(kMostWarps* kWarp, 1)
ByRow(BITFOLD_ARGUMENT Matmul m, BITFOLD_ARGUMENT Plan plan) {
  // Neighbouring thread blocks take the same columns, and so find them in the L2 cache.
  const int row = BlockIndex() % m.rows.count, index = BlockIndex() / m.rows.count;
  int sibling = 0;
  while (index >= plan.first_blocks[sibling + 1]) ++sibling;
  const int blocks = plan.first_blocks[sibling + 1] - plan.first_blocks[sibling];
  const int warp = Warp(), side = warp >= plan.warps;
  const Team team{side * plan.warps, warp - side * plan.warps, plan.warps};
  const Part part = FindPart(m.rows, 1, row);

  // If the two sides of a gate lie differently in their tiles, a strip has only one tile in common.
  const Span& span = m.products[sibling + side].span;
  const Matrix& w = span.weight;
  const int left = FirstColumn(m.products[sibling].span, part.entry);
  const int right = FirstColumn(m.products[sibling + m.is_gated].span, part.entry);
  const bool is_even = (left - right) % kTile == 0;
  const int stride = is_even ? kStrip : kTile, skipped = is_even ? left % kTile : 0;
  const int first = side ? right : left, strips = (span.count + skipped + stride - 1) / stride;
  const auto start_of = [&](int strip) {
    return Place{OwnTile(w, first / kTile + strip * (stride / kTile)),
                 strip < strips ? team.rank : w.chunks};
  };
  int strip = index - plan.first_blocks[sibling];

  // The activations are asked for first, and are rounded while the weights arrive.
  RowReader activations(m.rows, row, w, first, team);
  Ring ring = {};
  WithReader(w, ring, [&](auto reader) { reader.Start(start_of(strip)); });
  auto& shared = *reinterpret_cast<SharedMemory*>(Shared());
  Rounded* x = reinterpret_cast<Rounded*>(&shared + 1) + side * w.chunks;
  activations.Measure(shared.team_sums);
  activations.Round(x);
  SyncWarp();

  BITFOLD_NO_UNROLL
  for (int turn = 0; strip < strips; strip += blocks, turn ^= 1) {
    const Place now = start_of(strip), after = start_of(strip + blocks);
    Four totals = {};
    WithReader(w, ring,
               [&](auto reader) { totals = SumStrip(w, reader, ring, x, team, now.tile, after); });
    shared.totals[turn][warp][Lane()] = OwnColumn(totals);
    Barrier();
    const int column = strip * stride - skipped + Lane();
    if (warp > 0 || Lane() >= stride || column < 0 || column >= span.count) continue;
    StoreResult(m, sibling, row, column, part.rows, [&](int i) {
      const int start = i == sibling ? left : right, place = Lane() + start % kTile - skipped;
      const auto* own = shared.totals[turn] + (i - sibling) * plan.warps;
      float sum = 0;
      for (int rank = 0; rank < plan.warps; ++rank) sum += own[rank][place];
      return sum * UnitOf(m.products[i].span.weight, (start + column) / kTile);
    });
  }
}

}  // namespace

void MultiplyByRow(const Matmul& m, Stream stream) {
  const Limits limits = DeviceLimits();
  const int teams = 1 + m.is_gated, results = m.siblings - m.is_gated;
  const int chunks = m.products[0].span.weight.chunks;
  const int shared_bytes = sizeof(SharedMemory) + teams * chunks * sizeof(Rounded);
  if (shared_bytes > limits.shared_bytes) throw std::invalid_argument("the rows are too long");
  Plan plan{WarpsFor(chunks, kMostWarps / teams), {}};

  // Each thread block takes as few strips as let all of them be resident at once.
  const int resident = limits.processors * (kMostWarps / (teams * plan.warps));
  const int64_t budget = std::max(results, resident / m.rows.count);
  const auto strips = [&](int i) { return WindowOf(m.products[i].span) / kStrip; };
  int64_t all_strips = 0;
  for (int i = 0; i < results; ++i) all_strips += strips(i);
  if (all_strips == 0) return;
  for (int64_t turns = CeilDiv(all_strips, budget);; ++turns) {
    for (int i = 0; i < results; ++i) {
      plan.first_blocks[i + 1] = plan.first_blocks[i] + CeilDiv(strips(i), turns);
    }
    if (plan.first_blocks[results] <= budget) break;
  }
  const int64_t blocks = int64_t(m.rows.count) * plan.first_blocks[results];
  Launch(ByRow, {blocks, teams * plan.warps * kWarp, shared_bytes}, stream, m, plan);
}

}  // namespace bitfold::cuda

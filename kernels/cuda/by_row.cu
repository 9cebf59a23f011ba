// Multiplies rows one at a time, each in thread blocks of its own. One launch does every step.
//
// A thread block serves one sibling, and loops over some of its strips. Its warps split the depth,
// and each rounds only the activations that it multiplies. A gate has a team for each sibling.
#include <algorithm>

#include "epilogue.h"
#include "rows.h"
#include "runs.h"

namespace bitfold::cuda {
namespace {

struct Plan {
  int warps;                            // In a team.
  int kept_bytes;                       // Of all teams.
  int first_blocks[kMostSiblings + 1];  // Where each result's thread blocks start, for one row.
};

// The results that a thread block writes, of every `blocks`th strip from its `first_strip` on. The
// strip `s` has `stride` of them, from the column `s * stride - skipped` on.
struct Share {
  int row, sibling;
  int firsts[2];  // The span's first column, for each side of a gate.
  int first_strip, blocks, strips, stride, skipped;
  bool is_in_run;
};

BITFOLD_DEVICE Share Locate(const Matmul& m, const Plan& plan) {
  // Neighbouring thread blocks take the same columns, and so find them in the L2 cache.
  const int row = BlockIndex() % m.rows.count;
  int strip = BlockIndex() / m.rows.count;
  const int sibling = TakeSibling(plan.first_blocks, strip);
  const int blocks = plan.first_blocks[sibling + 1] - plan.first_blocks[sibling];
  const Part part = FindPart(m.rows, 1, row);
  const Span& span = m.products[sibling].span;
  const int left = FirstColumn(span, part.entry);
  const int right = FirstColumn(m.products[sibling + m.is_gated].span, part.entry);
  // If the two sides of a gate lie differently in their tiles, a strip has only one tile in common.
  const bool is_even = (left - right) % kTile == 0;
  const int stride = is_even ? kStrip : kTile, skipped = is_even ? left % kTile : 0;
  const int tiles = (span.count + skipped + kTile - 1) / kTile;
  const int strips = is_even ? (tiles + 1) / 2 : tiles;
  return {row, sibling, {left, right}, strip, blocks, strips, stride, skipped, part.rows > 0};
}

struct alignas(16) SharedMemory {
  TeamSums team_sums;
  float totals[2][kMostWarps * kStrip];  // Of each warp, for this strip and the one before it.
  Share share;                           // Held in registers, it would spill.
};  // The teams' `Rounded` chunks follow, and then their kept ones.

// Adds up the warp's chunks of the strip at `tile`, and then starts to load the place `after`.
//
// The tensor cores multiply 8 vectors at once. Here the vector g has a chunk's block g, and zeros
// elsewhere, so each block gets a sum of its own, and scales are applied once a chunk.
template <typename Codec>
BITFOLD_DEVICE Four SumStrip(const Matrix& w, Ring& ring, StoredScales& stored, const Rounded* x,
                             Team team, uint32_t tile, Place after) {
  StripReader<Codec> reader(w, ring);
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
    const auto pair = x[chunk].pairs[Lane() % 4];
    BITFOLD_UNROLL
    for (int i = 0; i < 2 + 2 * Codec::kHalves; ++i) {
      const int vector = i % 2, half = i / 2;
      const Four scales = reader.ScalesOf(half ? stored.others[vector] : stored.scales[vector]);
      BITFOLD_UNROLL
      for (int c = 0; c < 4; ++c) {
        totals.at[c] += sums[half].Scaled(c, vector, scales.at[c]) * pair.scales[vector];
      }
    }
    if (Codec::kZeros) {
      BITFOLD_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        const float sum = pair.sums[vector];
        const Four scales = reader.ScalesOf(stored.scales[vector]);
        const Four offsets = reader.OffsetsOf(stored.others[vector]);
        BITFOLD_UNROLL
        for (int c = 0; c < 4; ++c) totals.at[c] += offsets.at[c] * scales.at[c] * sum;
      }
    }
    reader.RequestScales(next, stored);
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

// Adds up the warps' totals, always in the same order, and writes a strip's results.
BITFOLD_DEVICE void StoreStrip(const Matmul& m, const Share& share, int strip, int warps,
                               const float* totals) {
  const int column = strip * share.stride - share.skipped + Lane();
  const int count = m.products[share.sibling].span.count;
  if (Lane() >= share.stride || column < 0 || column >= count) return;
  StoreResult(m, share.sibling, share.row, column, share.is_in_run, [&](int sibling) {
    const int side = sibling - share.sibling, first = share.firsts[side];
    float sum = 0;
    for (int rank = 0; rank < warps; ++rank) {
      sum += totals[(side * warps + rank) * kStrip + Lane() + first % kTile - share.skipped];
    }
    return sum * UnitOf(m.products[sibling].span.weight, (first + column) / kTile);
  });
}

BITFOLD_KERNEL(kMostWarps* kWarp, 1)
ByRow(BITFOLD_ARGUMENT Matmul m, BITFOLD_ARGUMENT Plan plan) {
  const int side = Warp() >= plan.warps;
  const Team team{side * plan.warps, Warp() - side * plan.warps, plan.warps};
  const Share own = Locate(m, plan);
  const Matrix& w = m.products[own.sibling + side].span.weight;
  const auto first_of = [&](const Share& share) {
    return side ? share.firsts[1] : share.firsts[0];
  };
  const auto start_of = [&](const Share& share, int strip) {
    const int tile = first_of(share) / kTile + strip * (share.stride / kTile);
    return Place{OwnTile(w, tile), strip < share.strips ? team.rank : w.chunks};
  };

  // The activations and the first weights are asked for together.
  RowReader activations(m.rows, own.row, w, first_of(own), team);
  Ring ring = {};
  StoredScales stored = {};
  WithCodec(w.codec, [&](auto codec) {
    StripReader<decltype(codec)> reader(w, ring);
    const Place start = start_of(own, own.first_strip);
    reader.Start(start), reader.RequestScales(start, stored);
  });
  auto& shared = *reinterpret_cast<SharedMemory*>(Shared());
  if (ThreadIndex() == 0) shared.share = own;
  auto* rounded = reinterpret_cast<Rounded*>(&shared + 1);
  auto* kept = reinterpret_cast<KeptChunk*>(rounded + (1 + m.is_gated) * w.chunks);
  Rounded* x = rounded + side * w.chunks;
  activations.Measure(shared.team_sums, plan.kept_bytes ? kept + side * w.chunks : nullptr);
  activations.Round(x);
  Barrier();

  const Share& share = shared.share;
  const auto strip_at = [&](int turn) { return share.first_strip + turn * share.blocks; };
  BITFOLD_NO_UNROLL
  for (int turn = 0; strip_at(turn) < share.strips; ++turn) {
    const Place now = start_of(share, strip_at(turn)), after = start_of(share, strip_at(turn + 1));
    Four totals = {};
    WithCodec(w.codec, [&](auto codec) {
      totals = SumStrip<decltype(codec)>(w, ring, stored, x, team, now.tile, after);
    });
    float* of_warps = shared.totals[turn & 1];
    of_warps[ThreadIndex()] = OwnColumn(totals);
    Barrier();
    if (ThreadIndex() < kWarp) StoreStrip(m, share, strip_at(turn), plan.warps, of_warps);
    SyncWarp();  // Lets the compiler know that the lanes are together again.
  }
}

}  // namespace

void MultiplyByRow(const Matmul& m, Stream stream) {
  const Limits limits = DeviceLimits();
  const int teams = 1 + m.is_gated, results = m.siblings - m.is_gated;
  const int chunks = m.products[0].span.weight.chunks;
  const int shared_bytes = sizeof(SharedMemory) + teams * chunks * sizeof(Rounded);
  if (shared_bytes > limits.shared_bytes) throw std::invalid_argument("the rows are too long");
  const int kept_bytes = KeptBytes(m.rows, teams * chunks, limits.shared_bytes - shared_bytes);
  Plan plan{WarpsFor(chunks, kMostWarps / teams), kept_bytes, {}};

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
  Launch(ByRow, {blocks, teams * plan.warps * kWarp, shared_bytes + kept_bytes}, stream, m, plan);
}

}  // namespace bitfold::cuda

// Finds each vector's nearest code exactly, and writes no distances.
//
// The tensor cores multiply float16 directions, which bounds every cost from both sides. A first
// pass over the codes finds each vector's least upper bound. A second scores in float32 the few
// codes whose lower bound does not exceed it. A warp keeps 32 vectors in shared memory throughout.
#include <cmath>

#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kMostWarps = 8, kStages = 4, kCodesAtOnce = 64;
constexpr int kPieceBytes = 2 * kBlock;  // 32 numbers of one direction.
constexpr int kStageBytes = kCodesAtOnce * kPieceBytes;

// [16 vectors][8 codes][as MultiplyTiles has them]. With g = lane / 4 and t = lane % 4, entry
// i = 32 m + 4 n + c is of the warp's vector 16 m + 8 (c / 2) + g and the code 8 n + 2 t + c % 2.
using Cosines = float[2][kCodesAtOnce / 8][4];

BITFOLD_DEVICE int SlotOf(int i) { return i / 32 * 2 + i % 4 / 2; }  // Among the lane's 4 vectors.
BITFOLD_DEVICE int CodeOf(int i, int lane) { return i % 32 / 4 * 8 + 2 * (lane % 4) + i % 2; }

// Copies a piece of each of `count` directions. Those past the last repeat it.
BITFOLD_DEVICE void StartPieces(const Search& s, uint8_t* to, const uint16_t* directions,
                                int64_t first, int count, int64_t total, int piece, int threads) {
  for (int chunk = ThreadIndex(); chunk < 4 * count; chunk += threads) {
    const int64_t row = Least(first + chunk / 4, total - 1);
    StartCopy(to + 16 * chunk,
              directions + row * s.groups * s.padded + piece * kBlock + chunk % 4 * 8);
  }
}

// `x` and `codes` point at this lane's 8 numbers of the first of each.
BITFOLD_DEVICE void AddPiece(const uint8_t* x, const uint8_t* codes, Cosines& cosines) {
  uint32_t a[2][2][4];
  BITFOLD_UNROLL
  for (int slot = 0; slot < 4; ++slot) {
    const auto pairs = Load<uint32_t, 4>(x + 8 * slot * kPieceBytes);
    BITFOLD_UNROLL
    for (int i = 0; i < 4; ++i) a[slot / 2][i / 2][slot % 2 + i % 2 * 2] = pairs.at[i];
  }
  BITFOLD_UNROLL
  for (int n = 0; n < kCodesAtOnce / 8; ++n) {
    const auto b = Load<uint32_t, 4>(codes + 8 * n * kPieceBytes);
    BITFOLD_UNROLL
    for (int m = 0; m < 2; ++m) {
      MultiplyTiles<Float::kFloat16>(cosines[m][n], a[m][0], b.at[0], b.at[1]);
      MultiplyTiles<Float::kFloat16>(cosines[m][n], a[m][1], b.at[2], b.at[3]);
    }
  }
}

// The whole warp computes one cost, and every lane gets it.
BITFOLD_DEVICE float ExactCost(const Search& s, int64_t row, int64_t code, int64_t group) {
  const float* x = s.x + (row * s.groups + group) * s.depth;
  const float* c = s.codes + (code * s.groups + group) * s.depth;
  float cost = 0;
  for (int i = ThreadIndex() % kWarp; i < s.depth; i += kWarp) {
    cost += s.dot ? -x[i] * c[i] : (c[i] - x[i]) * (c[i] - x[i]);
  }
  BITFOLD_UNROLL
  for (int bit = 1; bit < kWarp; bit *= 2) cost += FromPartner(cost, bit);
  return cost;
}

BITFOLD_KERNEL(kMostWarps* kWarp, 2) FindNearest(Search s, int threads) {
  const int lane = ThreadIndex() % kWarp, warp = ThreadIndex() / kWarp, pieces = s.padded / kBlock;
  const int64_t group = BlockIndex() % s.groups, first = BlockIndex() / s.groups * threads;
  const int64_t warp_first = first + warp * kWarp;
  const int tiles = (s.size + kCodesAtOnce - 1) / kCodesAtOnce;
  uint8_t* const vectors = Shared() + kStages * kStageBytes;  // [pieces, threads, kPieceBytes]
  for (int piece = 0; piece < pieces; ++piece) {
    uint8_t* to = vectors + piece * threads * kPieceBytes;
    StartPieces(s, to, s.x_directions + group * s.padded, first, threads, s.rows, piece, threads);
  }

  int next_tile = 0, next_piece = 0, filling = 0, reading = 0;  // Tiles count on into pass two.
  const auto start_codes = [&] {
    const int64_t code = int64_t(next_tile < tiles ? next_tile : next_tile - tiles) * kCodesAtOnce;
    if (next_tile < 2 * tiles) {
      StartPieces(s, Shared() + filling * kStageBytes, s.code_directions + group * s.padded, code,
                  kCodesAtOnce, s.size, next_piece, threads);
    }
    EndCopyGroup();
    filling = (filling + 1) % kStages;
    if (++next_piece == pieces) next_piece = 0, ++next_tile;
  };
  for (int i = 0; i < kStages - 1; ++i) start_codes();

  const auto terms_of = [&](int slot) {
    const int64_t row = Least(warp_first + 8 * slot + lane / 4, s.rows - 1);
    return Load<float, 2>(s.x_terms + 2 * (row * s.groups + group));
  };
  float lengths[4], bounds[4], least = INFINITY;
  int best = -1;  // Like `least`, it is of the warp's vector that has this lane's number.
  BITFOLD_UNROLL
  for (int slot = 0; slot < 4; ++slot)
    lengths[slot] = terms_of(slot).at[0], bounds[slot] = INFINITY;

  for (int turn = 0; turn < 2 * tiles; ++turn) {
    Cosines cosines = {};
    for (int piece = 0; piece < pieces; ++piece, reading = (reading + 1) % kStages) {
      WaitForCopies<kStages - 2>();
      Barrier();
      start_codes();
      AddPiece(vectors + (piece * threads + warp * kWarp) * kPieceBytes + 16 * lane,
               Shared() + reading * kStageBytes + 16 * lane, cosines);
    }

    const bool is_second = turn >= tiles;
    const int64_t tile_first = int64_t(is_second ? turn - tiles : turn) * kCodesAtOnce;
    const float error = is_second ? s.error : -s.error;
    uint64_t candidates = 0;
    BITFOLD_UNROLL
    for (int own = 0; own < kCodesAtOnce / 4; ++own) {
      const int base = own / 2 * 4 + own % 2;
      const int64_t code = tile_first + CodeOf(base, lane);
      if (code >= s.size) continue;
      const auto terms = Load<float, 4>(s.code_terms + 4 * (code * s.groups + group));
      const float square = is_second ? terms.at[1] : terms.at[0];
      BITFOLD_UNROLL
      for (int slot = 0; slot < 4; ++slot) {
        const int i = base + slot / 2 * 32 + slot % 2 * 2;
        const float cosine = cosines[i / 32][i % 32 / 4][i % 4] + error;
        const float bound = square - lengths[slot] * terms.at[2] * cosine;
        if (!is_second) bounds[slot] = fminf(bounds[slot], bound);  // It passes over NaN...
        if (is_second && !(bound > bounds[slot]))
          candidates |= uint64_t(1) << i;  // ...unlike this.
      }
    }
    if (turn == tiles - 1) {
      BITFOLD_UNROLL
      for (int slot = 0; slot < 4; ++slot) {
        bounds[slot] = fminf(bounds[slot], FromPartner(bounds[slot], 1));
        bounds[slot] = fminf(bounds[slot], FromPartner(bounds[slot], 2)) + terms_of(slot).at[1];
      }
    }

    while (const uint32_t waiting = Ballot(candidates != 0)) {
      const int asker = LowestBit(waiting), i = FromLane(LowestBit(candidates), asker);
      if (lane == asker) candidates &= candidates - 1;
      const int owner = 8 * SlotOf(i) + asker / 4, code = tile_first + CodeOf(i, asker);
      if (warp_first + owner >= s.rows) continue;
      const float cost = ExactCost(s, warp_first + owner, code, group);
      if (lane == owner && (cost < least || (cost == least && code < best)))
        least = cost, best = code;
    }
  }
  if (warp_first + lane < s.rows) {
    s.ids[(warp_first + lane) * s.groups + group] = best;
    s.costs[(warp_first + lane) * s.groups + group] = least;
  }
}

}  // namespace

void Run(const Search& s, Stream stream) {
  if (s.rows == 0 || s.groups == 0) return;
  const Limits limits = DeviceLimits();
  const auto grid_of = [&](int threads) -> Grid {
    return {CeilDiv(s.rows, threads) * s.groups, threads,
            kStages * kStageBytes + 2 * threads * s.padded};
  };
  Grid grid = grid_of(kMostWarps * kWarp);
  while (grid.threads > kWarp &&
         (grid.shared_bytes > limits.shared_bytes || grid.blocks < limits.processors)) {
    grid = grid_of(grid.threads / 2);
  }
  Launch(FindNearest, grid, stream, s, grid.threads);
}

}  // namespace bitfold::cuda

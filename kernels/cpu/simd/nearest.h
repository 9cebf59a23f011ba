// Finds nearest codes. A screen in int16 gives each tile of codes a cost that none of them can be
// below, and only the tiles that might hold the best are scored in float32. docs/architecture.md
// derives the bound.
#pragma once

#include "pairs.h"

namespace bitfold {
namespace {

constexpr int kRowVectors = 2, kSearchRows = kRowVectors * kLanes;  // A lane holds a row.
constexpr int kCodesAtOnce = kRegisters / 4;
constexpr float kLength = 32000;  // Of a rounded vector. Its square leaves int32 half empty.
constexpr float kLeastSquare = 0x1p-80f, kMostSquare = 0x1p100f;  // That the screen scales by.
constexpr float kInfinity = __builtin_inff();

// Covers all rounding in float32, as a share of the squared lengths.
BITFOLD_INLINE float Slack(int64_t depth) { return (depth + 16) * 0x1p-21f; }

// The numbers of `x - centre` from `at` on, and zeros past the end.
BITFOLD_INLINE F32 LoadCentred(const Codebook& book, const float* x, int64_t at) {
  if (at + kLanes <= book.depth) return Load<F32>(x + at) - Load<F32>(book.centre + at);
  F32 rest{};
  for (int lane = 0; at + lane < book.depth; ++lane)
    rest[lane] = x[at + lane] - book.centre[at + lane];
  return rest;
}

struct Size {
  float square;  // The squared length, or NaN.
  float length;  // At least its root, or 0 if that is too large to screen.
};

// Rounds `(x - centre) * kLength / length` to pairs of int16, which lie `stride` apart.
BITFOLD_INLINE Size RoundVector(const Codebook& book, const float* x, int32_t* pairs, int stride) {
  F32 squares{};
  for (int64_t at = 0; at < book.depth; at += kLanes) {
    const F32 part = LoadCentred(book, x, at);
    squares += part * part;
  }
  const float square = SumOfLanes(squares);
  const float length = square < kMostSquare ? __builtin_sqrtf(Max(square, kLeastSquare)) : 0;
  const float factor = length ? kLength / length : 0;
  for (int64_t at = 0; at < book.depth; at += kLanes) {
    using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
    const I32 whole = length ? RoundToInt(LoadCentred(book, x, at) * factor) : I32{};
    int32_t own[kLanes / 2];
    Store(own, __builtin_convertvector(whole, Halves));
    const int count = Min<int64_t>(kLanes / 2, book.pairs - at / 2);
    for (int i = 0; i < count; ++i) pairs[(at / 2 + i) * stride] = own[i];
  }
  return {square, length};
}

void PrepareCodes(const Codebook& book, const float* codes, int64_t stride, int64_t count,
                  int64_t tile) {
  for (int i = 0; i < kTile; ++i) {
    const int64_t id = tile * kTile + i;
    const float* code = codes + Min(id, count - 1) * stride;  // A copy loses the tie.
    for (int64_t d = 0; d < book.depth; ++d)
      book.exact[(tile * book.depth + d) * kTile + i] = code[d];
    const Size size = RoundVector(book, code, book.rounded + tile * book.pairs * kTile + i, kTile);
    book.factors[id] = (book.by_dot ? 1 : 2) * size.length / (kLength * kLength);
    book.floors[id] = size.square != size.square ? kInfinity
                      : !size.length             ? -kInfinity
                      : book.by_dot              ? 0
                                                 : size.square * (1 - Slack(book.depth));
  }
}

// Finds for each row a bound on the costs of one tile, less the row's own squared length.
BITFOLD_INLINE void Screen(const Codebook& book, int64_t tile, const int32_t* rows,
                           const float* lengths, int32_t error, F32 (&bounds)[kRowVectors]) {
  for (F32& bound : bounds) bound = Splat(kInfinity);
  for (int first = 0; first < kTile; first += kCodesAtOnce) {
    const int32_t* codes = book.rounded + tile * book.pairs * kTile + first;
    I32 sums[kCodesAtOnce * kRowVectors];
    BITFOLD_UNROLL
    for (I32& sum : sums) sum = Splat(error);
    int64_t pair = 0;
    do {
      BITFOLD_UNROLL
      for (int i = 0; i < kCodesAtOnce * kRowVectors; ++i) {
        const I32 x = Load<I32>(rows + pair * kSearchRows + i % kRowVectors * kLanes);
        sums[i] = AddProducts(sums[i], x, Splat(codes[pair * kTile + i / kRowVectors]));
      }
    } while (++pair < book.pairs);
    BITFOLD_UNROLL
    for (int i = 0; i < kCodesAtOnce * kRowVectors; ++i) {
      const int64_t id = tile * kTile + first + i / kRowVectors;
      const F32 length = Load<F32>(lengths + i % kRowVectors * kLanes);
      const F32 bound = book.floors[id] - ToFloat(sums[i]) * book.factors[id] * length;
      bounds[i % kRowVectors] = Min(bounds[i % kRowVectors], bound);
    }
  }
}

struct Best {
  float cost = kInfinity;
  int32_t id = -1;
};

// Scores one tile in float32. Every code's sum has the same order, so equal codes tie.
template <bool kByDot>
BITFOLD_INLINE void Score(const Codebook& book, int64_t tile, const float* x, Best& best) {
  constexpr int kChains = 4;
  for (int first = 0; first < kTile; first += kLanes) {
    const float* codes = book.exact + tile * book.depth * kTile + first;
    F32 sums[kChains] = {};
    const auto add = [&](F32& sum, int64_t d) {
      const F32 code = Load<F32>(codes + d * kTile);
      sum = kByDot ? sum - code * x[d] : sum + (code - x[d]) * (code - x[d]);
    };
    int64_t d = 0;
    for (; d + kChains <= book.depth; d += kChains) {
      BITFOLD_UNROLL
      for (int chain = 0; chain < kChains; ++chain) add(sums[chain], d + chain);
    }
    for (; d < book.depth; ++d) add(sums[0], d);

    const auto least = [](auto a, auto b) { return Min(a, b); };
    const F32 costs = Min((sums[0] + sums[1]) + (sums[2] + sums[3]), Splat(kInfinity));  // No NaN.
    const F32 cost = Reduce(costs, least);
    I32 lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    const int32_t id =
        tile * kTile + first + Reduce(costs == cost ? lanes : Splat(kLanes), least)[0];
    if (cost[0] < best.cost || (cost[0] == best.cost && id < best.id)) best = {cost[0], id};
  }
}

template <bool kByDot>
void SearchBy(const Codebook& book, const Queries& queries) {
  Size sizes[kSearchRows];
  float lengths[kSearchRows];
  for (int row = 0; row < kSearchRows; ++row) {
    const float* x = queries.x + Min<int64_t>(row, queries.count - 1) * queries.stride * book.depth;
    sizes[row] = RoundVector(book, x, queries.rounded + row, kSearchRows);
    lengths[row] = sizes[row].length;
  }

  const float slack = Slack(book.depth), depth = book.depth;
  const int32_t error = kLength * (__builtin_sqrtf(depth) + kLength * slack) + depth;
  F32 least[kRowVectors], second[kRowVectors];
  I32 likeliest[kRowVectors] = {};
  for (int v = 0; v < kRowVectors; ++v) least[v] = second[v] = Splat(kInfinity);
  for (int64_t tile = 0; tile < book.tiles; ++tile) {
    F32 bounds[kRowVectors];
    Screen(book, tile, queries.rounded, lengths, error, bounds);
    BITFOLD_UNROLL
    for (int v = 0; v < kRowVectors; ++v) {
      Store(queries.bounds + tile * kSearchRows + v * kLanes, bounds[v]);
      likeliest[v] = bounds[v] < least[v] ? Splat(int32_t(tile)) : likeliest[v];
      second[v] = Min(second[v], Max(least[v], bounds[v]));
      least[v] = Min(least[v], bounds[v]);
    }
  }

  for (int row = 0; row < queries.count; ++row) {
    const float* x = queries.x + row * queries.stride * book.depth;
    const auto [square, length] = sizes[row];
    const float own = kByDot ? 0 : square * (1 - slack);
    const int64_t first = likeliest[row / kLanes][row % kLanes];
    Best best;
    Score<kByDot>(book, first, x, best);
    const auto might_win = [&, unscreened = !length](float bound) {
      return unscreened || bound <= best.cost - own;
    };
    if (square == square && might_win(second[row / kLanes][row % kLanes])) {
      for (int64_t tile = 0; tile < book.tiles; ++tile) {
        if (!might_win(queries.bounds[tile * kSearchRows + row]) || tile == first) continue;
        Score<kByDot>(book, tile, x, best);
      }
    }
    queries.ids[row * queries.stride] = best.id;
    queries.costs[row * queries.stride] = best.cost;
  }
}

void Search(const Codebook& book, const Queries& queries) {
  book.by_dot ? SearchBy<true>(book, queries) : SearchBy<false>(book, queries);
}

}  // namespace
}  // namespace bitfold

// Sums the products of a few rows of rounded activations with a panel, in registers. Every loop
// adds in this order, so a row's result does not depend on the others.
#pragma once

#include "panel.h"

namespace bitfold {
namespace {

BITFOLD_INLINE const RoundedBlock* RoundedRow(const Product& p, int64_t row) {
  return static_cast<const RoundedBlock*>(p.x) + row * p.weight->blocks;
}

// The order in which to take `kQuads` quads. In a whole block, those that share a word come
// together, so that its register is soon free.
template <int kQuads>
constexpr int QuadAt(int step) {
  return kQuads == 8 ? (step & 1) << 2 | (step & 2) | step >> 2 : step;
}

// Adds to `sums` the products of quads [first, first + kQuads) of each row's `block_of(row)`.
template <int kQuads, typename P, int kRows, typename Sum, typename BlockOf>
BITFOLD_INLINE void AddQuads(const P& panel, BlockOf block_of, int first,
                             Sum (&sums)[kRows][P::kVectors]) {
  constexpr int kVectors = P::kVectors, kAtOnce = Sum::kQuadsAtOnce;
  BITFOLD_UNROLL
  for (int step = 0; step < kQuads; step += kAtOnce) {
    OperandOf<P::kDotBits> codes[kAtOnce][kVectors];
    BITFOLD_UNROLL
    for (int i = 0; i < kAtOnce * kVectors; ++i) {
      const int q = i / kVectors, v = i % kVectors;
      codes[q][v] = panel.Operand(v, first + QuadAt<kQuads>(step + q));
    }
    BITFOLD_UNROLL
    for (int i = 0; i < kRows * kAtOnce * kVectors; ++i) {
      const int r = i / kVectors / kAtOnce, q = i / kVectors % kAtOnce, v = i % kVectors;
      const int8_t* quad = block_of(r)->codes + 4 * (first + QuadAt<kQuads>(step + q));
      sums[r][v].Add(codes[q][v], Splat(Load<int32_t>(quad)), first + step + q);
    }
  }
}

// Adds to `y` the products of the next `count` blocks. With `kLong`, a stretch has several.
template <bool kLong, typename P, int kRows, typename Upcoming>
BITFOLD_INLINE void AddBlocks(const Product& p, P panel, const RoundedBlock* x, int64_t count,
                              Upcoming& upcoming, F32 (&y)[kRows][P::kVectors]) {
  using Sum = DotSum<P::kDotBits>;
  constexpr int kVectors = P::kVectors, kQuads = 8 / P::kScales, kMiddle = 1 << (P::kDotBits - 1);
  const int64_t stride = p.weight->blocks, stretch = p.stretch / kBlock;
  Upcoming next = upcoming;
  for (const RoundedBlock* end = x + count; x < end; ++x, panel.NextBlock()) {
    next.Step();
    BITFOLD_UNROLL
    for (int part = 0; part < P::kScales; ++part) {
      const RoundedBlock* first = x;
      Sum sums[kRows][kVectors];
      I32 earlier[kRows][kVectors] = {};
      BITFOLD_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const RoundedBlock& own = x[i / kVectors * stride];
        const int32_t negated = P::kScales > 1 ? own.negated_halves[part] : own.negated_sum;
        sums[i / kVectors][i % kVectors].Start(Splat(negated * (kMiddle - Sum::kOffset)));
      }
      for (const RoundedBlock* last = x + Min<int64_t>(stretch, end - x) - 1;;
           ++x, panel.NextBlock()) {
        AddQuads<kQuads>(panel, [=](int r) { return x + r * stride; }, part * kQuads, sums);
        if (!kLong || x == last) break;
        next.Step();
        BITFOLD_UNROLL
        for (int i = 0; i < kRows * kVectors; ++i) {
          Sum& sum = sums[i / kVectors][i % kVectors];
          // With few sums, one chain through a whole stretch would wait on each product's latency.
          if (kRows == 1) earlier[0][i] += sum.Total();
          sum.Start(kRows == 1 ? I32{} : sum.Total());
        }
      }
      BITFOLD_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        F32 sum = ToFloat(earlier[r][v] + sums[r][v].Total());
        if constexpr (P::kZeros)
          sum += (panel.Origins(v) - float(kMiddle)) * float(x[r * stride].negated_sum);
        y[r][v] += sum * (panel.Scale(v, part) * first[r * stride].scale);
      }
    }
  }
  upcoming = next;
}

}  // namespace
}  // namespace bitfold

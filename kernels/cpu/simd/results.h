// Stores the results of matmul's inner loops.
#pragma once

#include "epilogue.h"
#include "prefetch.h"

namespace bitfold {
namespace {

// Stores `y` [rows, vectors], which starts before the product's first column, at `at`.
__attribute__((noinline)) void StoreCropped(const Product& p, int64_t row, int64_t at, const F32* y,
                                            int rows, int vectors) {
  for (int r = 0; r < rows; ++r) {
    for (int64_t lane = -at; lane < vectors * kLanes; lane += kLanes) {
      const int64_t count = Min<int64_t>(kLanes, vectors * kLanes - lane);
      F32 moved = LoadFirst(reinterpret_cast<const float*>(y + r * vectors) + lane, count);
      // A row of its own, which ends where these lanes do.
      Epilogue own = p.epilogue;
      if (own.residual) own.residual += (row + r) * p.count;
      if (own.factor) own.factor += (row + r) * p.count;
      const Destination to{p.y + (row + r) * p.count, 0, at + lane,
                           Min(p.count, at + lane + count)};
      StoreFinished(own, &moved, 1, 1, to);
    }
  }
}

// Stores `y` [rows, vectors], but for the lanes outside the product's columns.
BITFOLD_INLINE void StoreBlock(const Product& p, int64_t row, int64_t column, F32* y, int rows,
                               int vectors) {
  const int64_t at = column - p.first;
  if (at < 0) return StoreCropped(p, row, at, y, rows, vectors);
  StoreFinished(p.epilogue, y, rows, vectors, {p.y, row, at, p.count});
}

template <int kRows, int kVectors>
BITFOLD_INLINE void StoreResults(const Product& p, int64_t row, int64_t column,
                                 const F32 (&y)[kRows][kVectors], float factor) {
  const int64_t at = column - p.first;
  if (kRows == 1 && DoesNothing(p.epilogue) && 0 <= at && at + kVectors * kLanes <= p.count) {
    BITFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      Store(p.y + row * p.count + at + v * kLanes, y[0][v] * factor);
    return;
  }
  F32 stored[kRows * kVectors];
  BITFOLD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) stored[i] = y[i / kVectors][i % kVectors] * factor;
  StoreBlock(p, row, column, stored, kRows, kVectors);
}

// Rows lie far apart, so the hardware would not foresee where a panel's results go.
template <int kRows, int kVectors, int kInto = kIntoL1>
BITFOLD_INLINE void PrefetchResults(const Product& p, int64_t row, int64_t column) {
  const int64_t first = sizeof(float) * (row * p.count + column - p.first);
  for (const float* array : {const_cast<const float*>(p.y), p.epilogue.residual}) {
    if (!array) return;
    Prefetcher rows(array, first, sizeof(float) * p.count);
    BITFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) rows.Step<kVectors * sizeof(F32), kInto>();
  }
}

// Finishes the results of one panel. With little depth that is much of the work, so the commonest
// epilogues stay in registers.
template <int kVectors>
class PanelResults {
 public:
  BITFOLD_INLINE PanelResults(const Product& p, int64_t column)
      : p_(p), column_(column), stride_(p.count) {
    const Epilogue& e = p.epilogue;
    const int64_t at = column - p.first;
    const Activation::Kind kind = e.activation.kind;
    is_gelu_ = kind == Activation::kGelu && !e.residual;
    is_simple_ = 0 <= at && at + kVectors * kLanes <= p.count && !e.factor && !e.earlier_count &&
                 p.weight->unit == 1 &&
                 (kind == Activation::kNone || kind == Activation::kClamp || is_gelu_);
    low_ = kind == Activation::kClamp ? e.activation.a : -__builtin_inff();
    high_ = kind == Activation::kClamp ? e.activation.b : __builtin_inff();
    y_ = is_simple_ ? p.y + at : nullptr;
    residual_ = is_simple_ && e.residual ? e.residual + at : nullptr;
    for (int v = 0; v < kVectors; ++v) {
      scale_[v] = is_simple_ && e.scale ? Load<F32>(e.scale + at + v * kLanes) : Splat(1.0f);
      bias_[v] = is_simple_ && e.bias ? Load<F32>(e.bias + at + v * kLanes) : F32{};
    }
  }

  template <int kRows>
  BITFOLD_INLINE void Finish(int64_t row, const F32 (&y)[kRows][kVectors]) const {
    if (!is_simple_) return StoreResults(p_, row, column_, y, p_.weight->unit);
    const auto store = [&](auto finish) __attribute__((always_inline)) {
      BITFOLD_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        const int64_t at = (row + r) * stride_ + v * kLanes;
        Store(y_ + at, finish(y[r][v] * scale_[v] + bias_[v], at));
      }
    };
    if (is_gelu_) return store([](F32 x, int64_t) { return Gelu(x); });
    if (!residual_) return store([&](F32 x, int64_t) { return Clamp(x, low_, high_); });
    store([&](F32 x, int64_t at) { return Clamp(x + Load<F32>(residual_ + at), low_, high_); });
  }

 private:
  const Product& p_;
  const int64_t column_, stride_;
  bool is_simple_, is_gelu_;
  float low_, high_, *y_;
  const float* residual_;
  F32 scale_[kVectors], bias_[kVectors];
};

}  // namespace
}  // namespace bitfold

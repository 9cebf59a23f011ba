// Reads the settings of a matmul and the steps around it, as bitfold/ops/backends/plan.py writes
// them. They are one attribute because on a CPU each costs several cache misses.
#pragma once

#include "operands.h"
#include "steps.h"

namespace bitfold {

// Hands out a call's settings in order.
class Plan {
 public:
  explicit Plan(ffi::Span<const int32_t> fields) : next_(fields.begin()), end_(fields.end()) {}

  ffi::Span<const int32_t> Take(size_t count) {
    Require(count <= size_t(end_ - next_), "a call's plan is too short");
    next_ += count;
    return {next_ - count, count};
  }
  ffi::Span<const float> TakeFloats(size_t count) {
    return {reinterpret_cast<const float*>(Take(count).begin()), count};
  }
  int32_t Int() { return Take(1)[0]; }
  float Float() { return TakeFloats(1)[0]; }

 private:
  const int32_t *next_, *end_;
};

// Checks an operand's type, and points to its elements after the first `skipped`.
template <typename Array>
using ArrayReader = Array (*)(const AnyBuffer& buffer, int64_t skipped);

inline Rounding ReadRounding(Plan& plan) {
  const uint32_t rounding = plan.Int();
  Require(rounding <= uint32_t(Rounding::kWhole), "unknown rounding");
  return Rounding(rounding);
}

inline Weight ReadWeight(Plan& plan, Operands& operands, int64_t depth) {
  const auto format = plan.Take(6);
  return ReadWeight(operands, format, plan.TakeFloats(1 + kMaxLevels), 0, depth);
}

// Its fields: its flags, its epsilon and offset, and whether it has a scale and a bias.
template <typename Array>
NormOf<Array> ReadNorm(Plan& plan, Operands& operands, int64_t depth, ArrayReader<Array> read) {
  NormOf<Array> norm{};
  norm.centers = plan.Int(), norm.by_moments = plan.Int(), norm.overflow_is_nan = plan.Int();
  norm.epsilon = plan.Float(), norm.scale_offset = plan.Float();
  for (Array* array : {&norm.scale, &norm.bias}) {
    if (!plan.Int()) continue;
    const AnyBuffer vector = operands.Next();
    Require(HasShape(vector, vector.element_type(), {depth}), "a norm's operands do not fit");
    *array = read(vector, 0);
  }
  if (!norm.scale) norm.scale_offset = 1;
  return norm;
}

// Its fields: a bit for each of its arrays, its activation's kind, where it starts in a vector that
// is wider than the result, and the activation's parameters. The result has three `dims`.
template <typename Array>
EpilogueOf<Array> ReadEpilogue(Plan& plan, Operands& operands, ffi::Span<const int64_t> dims,
                               ArrayReader<Array> read) {
  const uint32_t present = plan.Int(), kind = plan.Int();
  Require(present < 1 << (3 + 2 * kMaxEarlier) && kind < Activation::kKinds,
          "an epilogue is not valid");
  const int64_t start = plan.Int();
  const Activation activation{Activation::Kind(kind), plan.Float(), plan.Float()};
  const char* otherwise = "an epilogue's arrays do not fit the result";
  const auto by_column = [&](uint32_t bit) -> Array {
    if (!(present & bit)) return {};
    const AnyBuffer vector = operands.Next();
    const int64_t size = vector.element_count(), skipped = size > dims[2] ? start : 0;
    Require(vector.dimensions().size() == 1 && skipped >= 0 && skipped + dims[2] <= size,
            otherwise);
    return read(vector, skipped);
  };
  EpilogueOf<Array> epilogue{by_column(1), by_column(2), {}, activation};
  if (present & 4) {
    const AnyBuffer residual = operands.Next();
    Require(residual.dimensions() == dims, otherwise);
    epilogue.residual = read(residual, 0);
  }
  for (uint32_t bit = 8; bit <= present; bit *= 4) {
    epilogue.earlier[epilogue.earlier_count++] = {by_column(bit), by_column(2 * bit)};
  }
  return epilogue;
}

}  // namespace bitfold

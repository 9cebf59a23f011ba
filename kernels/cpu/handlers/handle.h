// What XLA's handlers share. Each checks its operands, and then calls one operation.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <string_view>

#include "../../operands.h"
#include "../ops.h"
#include "../pool.h"
#include "../targets.h"

namespace bitfold {
namespace {

enum Op {
  kMatmul,
  kLookup,
  kAttention,
  kPagedAttention,
  kNearest,
  kDepthwise,
  kNorm,
  kDeltaRule,
  kTrellis,
  kSample,
  kRoute,
  kSumRows,
  kUninitialized,
  kOps
};
std::atomic<int64_t> calls[kOps];

// Runs a handler's body on the named target.
template <typename Body>
ffi::Error Handle(Op op, std::string_view target, const Body& body) {
  return Guard([&] {
    const Kernels* kernels = TargetNamed(target);
    Require(kernels, "this program was compiled for instructions this CPU lacks");
    body(*kernels);
    calls[op].fetch_add(1, std::memory_order_relaxed);
  });
}

}  // namespace
}  // namespace bitfold

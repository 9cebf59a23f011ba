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

// Weights flush the caches between two runs of one call, so each pointer that XLA's decoder follows
// would miss them in turn. This follows all pointers a level at a time, so that the misses overlap.
[[gnu::always_inline]] inline void PrefetchFrame(const XLA_FFI_CallFrame& frame) {
  if (frame.extension_start) return;  // XLA only asks about the handler.
  const XLA_FFI_Attrs& attrs = frame.attrs;
  __builtin_prefetch(frame.args.types), __builtin_prefetch(frame.rets.types);
  __builtin_prefetch(frame.args.args), __builtin_prefetch(frame.rets.rets);
  __builtin_prefetch(attrs.types), __builtin_prefetch(attrs.names);
  for (int64_t i = 0; i < attrs.size; ++i) {
    __builtin_prefetch(attrs.attrs[i]), __builtin_prefetch(attrs.names[i]);
  }
  for (int64_t i = 0; i < frame.args.size; ++i) __builtin_prefetch(frame.args.args[i]);
  for (int64_t i = 0; i < frame.rets.size; ++i) __builtin_prefetch(frame.rets.rets[i]);
  for (int64_t i = 0; i < attrs.size; ++i) {
    __builtin_prefetch(attrs.names[i]->ptr);
    if (attrs.types[i] == XLA_FFI_AttrType_ARRAY) {
      __builtin_prefetch(static_cast<const XLA_FFI_Array*>(attrs.attrs[i])->data);
    }
  }
  for (int64_t i = 0; i < frame.args.size; ++i) {
    __builtin_prefetch(static_cast<const XLA_FFI_Buffer*>(frame.args.args[i])->dims);
  }
}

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

// The entry points: XLA's handlers, and what ctypes calls.
#include <string>

#include "handlers/attention.h"
#include "handlers/products.h"
#include "handlers/routing.h"
#include "handlers/sample.h"
#include "handlers/searches.h"

namespace bitfold {

#pragma GCC visibility push(default)

// Leaves its results unwritten, so the system backs their pages with memory only on first use.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    bitfold_uninitialized,
    [](ffi::RemainingRets, std::string_view target) {
      return Handle(kUninitialized, target, [](const Kernels&) {});
    },
    ffi::Ffi::Bind().RemainingRets().Attr<std::string_view>("target"));

// Lets a running program call Python: see ops/backends/callbacks.py. `values` becomes the result.
using Callback = void (*)(int32_t key, const void* input, size_t input_bytes, void* values,
                          size_t value_bytes);
static std::atomic<Callback> callback;
extern "C" void bitfold_set_callback(Callback function) { callback = function; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    bitfold_call_back,
    [](ffi::BufferR0<ffi::S32> key, ffi::AnyBuffer input, ffi::AnyBuffer,
       ffi::Result<ffi::AnyBuffer> values) {
      if (const Callback function = callback; function && *key.typed_data()) {
        function(*key.typed_data(), input.untyped_data(), input.size_bytes(),
                 values->untyped_data(), values->size_bytes());
      }
      return ffi::Error::Success();
    },
    ffi::Ffi::Bind()
        .Arg<ffi::BufferR0<ffi::S32>>()
        .Arg<ffi::AnyBuffer>()
        .Arg<ffi::AnyBuffer>()
        .Ret<ffi::AnyBuffer>());

extern "C" const char* bitfold_targets() {
  static const std::string names = [] {
    std::string joined;
    for (const Kernels& kernels : FoundTargets().usable) joined += std::string(kernels.name) + " ";
    return joined;
  }();
  return names.c_str();
}

// Python calls this directly, from callbacks that cannot run a program. False means out of memory.
extern "C" bool bitfold_add_outer_products(const char* target, const float* x, int64_t rows,
                                           int64_t channels, float* sums, bool is_last) {
  const auto add = [&] {
    AddOuterProducts(*TargetNamed(target), x, rows, channels, sums);
    if (is_last) CopyUpperTriangleDown(*TargetNamed(target), sums, channels);
  };
  return Guard(add).success();
}

extern "C" const char* bitfold_notice() { return FoundTargets().notice.c_str(); }
extern "C" int bitfold_threads() { return Threads(); }
extern "C" void bitfold_set_threads(int count) { SetThreads(count); }
extern "C" double bitfold_time_jobs(bool on) { return TimeJobs(on); }
extern "C" int64_t bitfold_calls(int op) { return 0 <= op && op < kOps ? calls[op].load() : 0; }

#pragma GCC visibility pop

}  // namespace bitfold

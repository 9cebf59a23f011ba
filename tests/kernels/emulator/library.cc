// The CUDA kernels and their handlers, compiled unchanged for XLA's CPU back end.
#include "isolation.h"
#include "ops.h"
#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<bitfold::cuda::Stream>> {
  using Type = bitfold::cuda::Stream;
  static std::optional<Type> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*,
                                    DiagnosticEngine&) {
    return nullptr;
  }
};

#include "faults.h"
#include "ffi.cc"

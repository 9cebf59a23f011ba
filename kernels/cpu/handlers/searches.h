// The handlers that search for codes.
#pragma once

#include "handle.h"

namespace bitfold {
namespace {

ffi::Error NearestHandler(ffi::BufferR3<ffi::F32> x, ffi::BufferR3<ffi::F32> codes,
                          ffi::ResultBufferR2<ffi::S32> ids, ffi::ResultBufferR2<ffi::F32> costs,
                          std::string_view target, bool dot) {
  return Handle(kNearest, target, [&](const Kernels& kernels) {
    const auto dims = x.dimensions(), code_dims = codes.dimensions();
    Require(code_dims.last(2) == dims.last(2) && ids->dimensions() == dims.first(2) &&
                costs->dimensions() == dims.first(2),
            "vectors, codes and results do not fit");
    Require(codes.element_count() > 0 && code_dims[0] <= INT32_MAX - kTile &&
                dims[2] <= kMaxSearchDepth,
            "the codebook is empty or too large");
    Nearest(kernels, {x.typed_data(), codes.typed_data(), ids->typed_data(), costs->typed_data(),
                      dims[0], code_dims[0], dims[1], dims[2], dot});
  });
}

// Operands after the weights: their targets and scales, the columns' importance, and the feeds.
ffi::Error TrellisHandler(ffi::BufferR2<ffi::F32> weights, ffi::RemainingArgs args,
                          ffi::ResultBufferR2<ffi::S32> codes, ffi::ResultBufferR2<ffi::F32> errors,
                          std::string_view target, ffi::Span<const float> levels) {
  return Handle(kTrellis, target, [&](const Kernels&) {
    const auto dims = weights.dimensions();
    const char* otherwise = "the operands of a trellis do not fit";
    Require(codes->dimensions() == dims && errors->dimensions() == dims && dims[1] % kTile == 0 &&
                levels.size() >= 4 && levels.size() <= kMaxLevels,
            otherwise);
    Operands operands(args);
    const auto next = [&](std::initializer_list<int64_t> shape) {
      return operands.Next<float>(DataType::F32, shape, otherwise);
    };
    RoundToTrellis({weights.typed_data(), next({dims[0], dims[1]}), next({dims[0], dims[1]}),
                    next({dims[1]}), next({dims[0], dims[0]}), codes->typed_data(),
                    errors->typed_data(), dims[0], dims[1], levels.begin(), int(levels.size())});
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_nearest, NearestHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<bool>("dot"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_trellis, TrellisHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<ffi::Span<const float>>("levels"));

#pragma GCC visibility pop

}  // namespace bitfold

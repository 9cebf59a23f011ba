// The handler of the search for nearest codes.
#pragma once

#include "handle.h"

namespace bitfold::cuda {
namespace {

// After x and the codes come the directions of both, and then the terms of both.
ffi::Error NearestHandler(Stream stream, ffi::BufferR3<ffi::F32> x, ffi::BufferR3<ffi::F32> codes,
                          ffi::RemainingArgs args, ffi::ResultBufferR2<ffi::S32> ids,
                          ffi::ResultBufferR2<ffi::F32> costs, bool dot, float error) {
  return Handle(kNearest, [&] {
    const auto dims = x.dimensions();
    Search s{};
    s.rows = dims[0], s.groups = dims[1], s.size = codes.dimensions()[0];
    Require(0 < dims[2] && dims[2] <= kMaxSearchDepth && 0 < s.size && s.size <= 1 << 30,
            "the codebook is empty or too large");
    s.depth = dims[2], s.padded = (s.depth + kBlock - 1) / kBlock * kBlock;
    const auto has_rows = [&](auto own) { return own[0] == s.rows && own[1] == s.groups; };
    Require(codes.dimensions()[1] == s.groups && codes.dimensions()[2] == s.depth &&
                has_rows(ids->dimensions()) && has_rows(costs->dimensions()),
            "the codes or the results do not fit x");
    Operands operands(args);
    const char* misfit = "the directions or terms do not fit x and the codes";
    s.x_directions = operands.Next<uint16_t>(DataType::F16, {s.rows, s.groups, s.padded}, misfit);
    s.code_directions =
        operands.Next<uint16_t>(DataType::F16, {s.size, s.groups, s.padded}, misfit);
    s.x_terms = operands.Next<float>(DataType::F32, {s.rows, s.groups, 2}, misfit);
    s.code_terms = operands.Next<float>(DataType::F32, {s.size, s.groups, 4}, misfit);
    Require(AreAligned({s.x_directions, s.code_directions, s.x_terms, s.code_terms}),
            "an operand is not aligned to 16 bytes");
    s.x = x.typed_data(), s.codes = codes.typed_data();
    s.ids = ids->typed_data(), s.costs = costs->typed_data(), s.dot = dot, s.error = error;
    Run(s, stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_nearest_cuda, NearestHandler,
                              OnStream()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<bool>("dot")
                                  .Attr<float>("error"),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

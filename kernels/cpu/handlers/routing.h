// The handlers that route tokens to experts, and move their rows there and back.
#pragma once

#include "../router.h"
#include "handle.h"

namespace bitfold {
namespace {

// The operand after `w` is any bias.
ffi::Error RouteHandler(ffi::BufferR2<ffi::F32> x, ffi::BufferR2<ffi::F32> w,
                        ffi::RemainingArgs args, ffi::ResultBufferR2<ffi::S32> ids,
                        ffi::ResultBufferR2<ffi::F32> weights, ffi::ResultBufferR2<ffi::S32> places,
                        ffi::ResultBufferR1<ffi::S32> token_at,
                        ffi::ResultBufferR1<ffi::S32> expert_at,
                        ffi::ResultBufferR1<ffi::S32> sizes, std::string_view target,
                        bool normalized) {
  return Handle(kRoute, target, [&](const Kernels& kernels) {
    const char* otherwise = "a router's operands do not fit";
    const auto picks = ids->dimensions();
    const int64_t tokens = picks[0], chosen = picks[1];
    const int64_t depth = w.dimensions()[0], experts = w.dimensions()[1];
    Require(x.dimensions()[0] == tokens && x.dimensions()[1] == depth && depth > 0 && 0 < chosen &&
                chosen <= experts && std::max(tokens * chosen, experts) <= INT32_MAX &&
                weights->dimensions() == picks && places->dimensions() == picks &&
                token_at->dimensions()[0] == tokens * chosen &&
                expert_at->dimensions() == token_at->dimensions() &&
                sizes->dimensions()[0] == experts && args.size() <= 1,
            otherwise);
    const float* bias =
        args.size() ? Operands(args).Next<float>(DataType::F32, {experts}, otherwise) : nullptr;
    Route(kernels, {x.typed_data(), w.typed_data(), bias, ids->typed_data(), weights->typed_data(),
                    places->typed_data(), token_at->typed_data(), expert_at->typed_data(),
                    sizes->typed_data(), tokens, depth, experts, chosen, normalized});
  });
}

// The operand after `indices` is any weights.
ffi::Error SumRowsHandler(ffi::BufferR2<ffi::F32> x, ffi::BufferR2<ffi::S32> indices,
                          ffi::RemainingArgs args, ffi::ResultBufferR2<ffi::F32> y,
                          std::string_view target) {
  return Handle(kSumRows, target, [&](const Kernels&) {
    const char* otherwise = "the operands of a sum of rows do not fit";
    const int64_t rows = x.dimensions()[0], width = x.dimensions()[1];
    const int64_t sums = indices.dimensions()[0], terms = indices.dimensions()[1];
    Require(y->dimensions()[0] == sums && y->dimensions()[1] == width && terms > 0 &&
                (rows > 0 || sums == 0) && args.size() <= 1,
            otherwise);
    const float* weights =
        args.size() ? Operands(args).Next<float>(DataType::F32, {sums, terms}, otherwise) : nullptr;
    SumRows(
        {x.typed_data(), indices.typed_data(), weights, y->typed_data(), rows, width, sums, terms});
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_route, RouteHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR1<ffi::S32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<bool>("normalized"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_sum_rows, SumRowsHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target"));

#pragma GCC visibility pop

}  // namespace bitfold

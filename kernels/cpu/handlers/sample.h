// The handler that picks tokens.
#pragma once

#include "../../sampling_operands.h"
#include "../sampling.h"
#include "handle.h"

namespace bitfold {
namespace {

ffi::Error SampleHandler(ffi::BufferR2<ffi::F32> logits, ffi::BufferR2<ffi::S32> history,
                         ffi::BufferR2<ffi::S32> prefixes, ffi::RemainingArgs args,
                         ffi::ResultBufferR1<ffi::S32> tokens, ffi::ResultBufferR2<ffi::S32> ids,
                         ffi::ResultBufferR2<ffi::F32> logprobs, std::string_view target) {
  return Handle(kSample, target, [&](const Kernels& kernels) {
    Sample(kernels, ReadSampling(logits, history, prefixes, args, tokens, ids, logprobs));
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_sample, SampleHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target"));

#pragma GCC visibility pop

}  // namespace bitfold

// The handler that picks tokens.
#pragma once

#include "../../sampling_operands.h"
#include "../sampling.h"
#include "handle.h"

namespace bitfold::cuda {
namespace {

// The last two results are scratch memory.
ffi::Error SampleHandler(Stream stream, ffi::BufferR2<ffi::F32> logits,
                         ffi::BufferR2<ffi::S32> history, ffi::BufferR2<ffi::S32> prefixes,
                         ffi::RemainingArgs args, ffi::ResultBufferR1<ffi::S32> tokens,
                         ffi::ResultBufferR2<ffi::S32> ids, ffi::ResultBufferR2<ffi::F32> logprobs,
                         ffi::Result<AnyBuffer> scores, ffi::Result<AnyBuffer> summaries) {
  return Handle(kSample, [&] {
    const Sampling call = ReadSampling(logits, history, prefixes, args, tokens, ids, logprobs);
    const int runs = (call.vocabulary + kRun - 1) / kRun;
    Require(HasShape(*scores, DataType::F32, {call.rows, runs, kRun}) &&
                HasShape(*summaries, DataType::F32,
                         {call.rows, runs, sizeof(RunSummary) / sizeof(float)}),
            "the scratch memory of sampling does not fit its logits");
    if (call.rows == 0) return;
    const Sampler sampler{call, runs, Data<float>(*scores), Data<RunSummary>(*summaries)};
    ScoreRuns(sampler, stream);
    PickTokens(sampler, stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_sample_cuda, SampleHandler,
                              OnStream()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Ret<AnyBuffer>()
                                  .Ret<AnyBuffer>(),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

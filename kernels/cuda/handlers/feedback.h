// The handler of GPTQ's inner loop.
#pragma once

#include "../feedback.h"
#include "handle.h"

namespace bitfold::cuda {
namespace {

// After the weights come their targets, scales and zero points, the columns' importance, the feeds,
// and the table of levels.
ffi::Error FeedbackHandler(Stream stream, ffi::BufferR2<ffi::F32> weights, ffi::RemainingArgs args,
                           ffi::ResultBufferR2<ffi::S32> codes,
                           ffi::ResultBufferR2<ffi::F32> errors, bool trellis) {
  return Handle(kFeedback, [&] {
    const auto dims = weights.dimensions();
    const char* misfit = "the operands of GPTQ's rounding do not fit its weights";
    Require(dims[0] <= kMaxFedChannels, "GPTQ rounds at most 64 channels in one call");
    Require(codes->dimensions() == dims && errors->dimensions() == dims, misfit);
    Operands operands(args);
    const auto next = [&](std::initializer_list<int64_t> shape) {
      return operands.Next<float>(DataType::F32, shape, misfit);
    };
    Feedback f{};
    f.channels = dims[0], f.columns = dims[1], f.is_trellis = trellis;
    f.weights = weights.typed_data();
    for (const float** each : {&f.targets, &f.scales, &f.zeros}) *each = next({dims[0], dims[1]});
    f.importance = next({dims[1]});
    f.feeds = next({dims[0], dims[0]});
    f.table = reinterpret_cast<const LevelTable*>(next({3, kLevelTableSize}));
    f.codes = codes->typed_data(), f.errors = errors->typed_data();
    Run(f, stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_feedback_cuda, FeedbackHandler,
                              OnStream()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<bool>("trellis"),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

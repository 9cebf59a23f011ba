// The handlers that route tokens to experts.
#pragma once

#include "../routing.h"
#include "handle.h"

namespace bitfold::cuda {
namespace {

constexpr int64_t kMaxPicks = 1 << 30;  // And experts. Their indices then fit in int.

// The operand after `logits` is any bias.
ffi::Error ChooseExpertsHandler(Stream stream, ffi::BufferR2<ffi::F32> logits,
                                ffi::RemainingArgs args, ffi::ResultBufferR2<ffi::S32> ids,
                                ffi::ResultBufferR2<ffi::F32> weights, bool normalized) {
  return Handle(kChooseExperts, [&] {
    const char* otherwise = "a router's operands do not fit";
    const int64_t tokens = ids->dimensions()[0], chosen = ids->dimensions()[1];
    const int64_t experts = logits.dimensions()[1];
    Require(logits.dimensions()[0] == tokens && 0 < chosen && chosen <= experts &&
                std::max(tokens * chosen, experts) <= kMaxPicks &&
                weights->dimensions() == ids->dimensions() && args.size() <= 1,
            otherwise);
    const float* bias =
        args.size() ? Operands(args).Next<float>(DataType::F32, {experts}, otherwise) : nullptr;
    Run(ExpertChoice{logits.typed_data(), bias, ids->typed_data(), weights->typed_data(),
                     int(tokens), int(experts), int(chosen), normalized},
        stream);
  });
}

ffi::Error GroupPicksHandler(Stream stream, ffi::BufferR2<ffi::S32> ids,
                             ffi::ResultBufferR2<ffi::S32> places,
                             ffi::ResultBufferR1<ffi::S32> token_at,
                             ffi::ResultBufferR1<ffi::S32> expert_at,
                             ffi::ResultBufferR1<ffi::S32> sizes) {
  return Handle(kGroupPicks, [&] {
    const int64_t picks = ids.element_count(), experts = sizes->dimensions()[0];
    Require(experts > 0 && std::max({picks, experts, ids.dimensions()[1]}) <= kMaxPicks &&
                places->dimensions() == ids.dimensions() && token_at->dimensions()[0] == picks &&
                expert_at->dimensions()[0] == picks,
            "the results of grouping do not fit the picks");
    Run(PickGrouping{ids.typed_data(), places->typed_data(), token_at->typed_data(),
                     expert_at->typed_data(), sizes->typed_data(), int(picks), int(experts),
                     int(ids.dimensions()[1])},
        stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_choose_experts_cuda, ChooseExpertsHandler,
                              OnStream()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<bool>("normalized"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_group_picks_cuda, GroupPicksHandler,
                              OnStream()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR1<ffi::S32>>(),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

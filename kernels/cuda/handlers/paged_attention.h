// The handler of paged attention.
#pragma once

#include "../../paged_operands.h"
#include "../paged_step.h"
#include "handle.h"

namespace bitfold::cuda {
namespace {

// Operands are as `ReadPagedAttention` takes them. The four results after the first are scratch
// memory, as `PagedStep` describes it.
ffi::Error PagedAttentionHandler(Stream stream, ffi::BufferR3<ffi::F32> q,
                                 ffi::BufferR2<ffi::S32> table, AnyBuffer pool,
                                 ffi::RemainingArgs args, ffi::ResultBufferR3<ffi::F32> out,
                                 ffi::Result<AnyBuffer> queries, ffi::Result<AnyBuffer> tiles,
                                 ffi::Result<AnyBuffer> arrivals, ffi::Result<AnyBuffer> partials,
                                 ffi::RemainingRets new_pool, float scale, float epsilon,
                                 int32_t window, int32_t rotated_pairs,
                                 ffi::Span<const int32_t> optional, float norm_offset) {
  return Handle(kPagedAttention, [&] {
    const auto refuse = [](auto...) { Require(false, "the pool must be updated in place"); };
    PagedStep s{};
    static_cast<PagedAttention&>(s) =
        ReadPagedAttention(q, table, pool, args, *out, new_pool, scale, epsilon, window,
                           rotated_pairs, optional, refuse);
    s.norm_offset = norm_offset;
    if (q.element_count() == 0) return;
    Require(s.heads <= kTileRows * s.key_heads && s.tokens * s.heads <= 1 << 28,
            "there are too many heads or tokens");
    s.group = s.heads / s.key_heads, s.tile_tokens = kTileRows / s.group;
    s.padded = s.size <= kMinSlice ? kMinSlice : (s.size + kMaxSlice - 1) / kMaxSlice * kMaxSlice;
    const bool splits = partials->dimensions().size() > 1;  // Otherwise they are not used.
    s.max_splits = splits ? std::min<int64_t>(partials->dimensions()[0], 1 << 16) : 1;
    const int terms = s.type == CacheType::kF32 ? kFloat32Terms : 1, slices = s.padded / kMinSlice;
    Require(HasShape(*queries, DataType::U16, {s.tokens, s.heads, terms, s.padded}) &&
                HasShape(*tiles, DataType::S32, {s.tokens, sizeof(TokenTile) / sizeof(int32_t)}) &&
                HasShape(*arrivals, DataType::S32, {s.tokens, s.heads, slices}) &&
                s.max_splits > 0 &&
                (!splits ||
                 HasShape(*partials, DataType::F32,
                          {s.max_splits, s.tokens, s.heads, slices, kMinSlice + kRecordExtra})),
            "the scratch memory does not fit the queries");
    s.queries = Data<uint16_t>(*queries), s.tiles = Data<TokenTile>(*tiles);
    s.arrivals = Data<int32_t>(*arrivals), s.partials = Data<float>(*partials);
    Require(AreAligned({s.pool, s.centres, s.queries, s.tiles, s.partials}),
            "an operand is not aligned to 16 bytes");
    Prepare(s, stream);
    Attend(s, stream);
    if (s.centres) Unrotate(s, stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_paged_attention_cuda, PagedAttentionHandler,
                              OnStream()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Ret<AnyBuffer>()
                                  .Ret<AnyBuffer>()
                                  .Ret<AnyBuffer>()
                                  .Ret<AnyBuffer>()
                                  .RemainingRets()
                                  .Attr<float>("scale")
                                  .Attr<float>("epsilon")
                                  .Attr<int32_t>("window")
                                  .Attr<int32_t>("rotated_pairs")
                                  .Attr<ffi::Span<const int32_t>>("optional")
                                  .Attr<float>("norm_offset"),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

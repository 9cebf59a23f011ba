// The handlers of attention and the delta rule.
#pragma once

#include <cstring>

#include "../../paged_operands.h"
#include "handle.h"

namespace bitfold {
namespace {

OverScores ReadOverScores(const AnyBuffer& array, DataType type, const Attention& a) {
  const auto dims = array.dimensions();
  Require(array.element_type() == type && dims.size() == 4 && dims[3] == a.keys,
          "a mask must be boolean, and a bias float32, [batch, heads, queries, keys]");
  int64_t stride = a.keys;
  const auto step = [&](int64_t dim, int64_t whole) {
    Require(dim == 1 || dim == whole, "a mask or bias does not broadcast");
    const int64_t before = stride;
    stride *= dim;
    return dim == 1 ? 0 : before;
  };
  const int64_t query = step(dims[2], a.queries), head = step(dims[1], a.heads);
  return {array.untyped_data(), step(dims[0], a.batch), head, query};
}

void ReadEdits(Operands& operands, ffi::Span<const int32_t> kinds, ffi::Span<const float> constants,
               Attention& a) {
  Require(kinds.size() == constants.size() && kinds.size() <= kMaxEdits, "too many edits");
  for (size_t i = 0; i < kinds.size(); ++i) {
    Require(uint32_t(kinds[i]) < ScoreEdit::kKinds && !a.kept.data, "an edit is not valid");
    Require(kinds[i] != ScoreEdit::kRound || (1 <= constants[i] && constants[i] < 23),
            "scores cannot be rounded so");
    ScoreEdit edit{ScoreEdit::Kind(kinds[i]), constants[i], {}};
    if (edit.kind >= ScoreEdit::kAdd) {
      const DataType type = edit.kind < ScoreEdit::kMask ? DataType::F32 : DataType::PRED;
      edit.operand = ReadOverScores(operands.Next(), type, a);
    }
    if (edit.kind == ScoreEdit::kDrop) {
      a.kept = edit.operand;
    } else {
      a.edits[a.edit_count++] = edit;
    }
  }
  a.masked_score = -INFINITY;
  if (a.edit_count > 0 && a.edits[a.edit_count - 1].kind == ScoreEdit::kMask) {
    const ScoreEdit& last = a.edits[--a.edit_count];
    a.mask = last.operand, a.masked_score = last.constant;
  }
}

// Operands after k: v, the key ranges, the scales of an int8 cache, those of the edits, any sinks.
ffi::Error AttentionHandler(ffi::BufferR4<ffi::F32> q, AnyBuffer k, ffi::RemainingArgs args,
                            ffi::ResultBufferR4<ffi::F32> out, std::string_view target, float scale,
                            float empty, bool rounds, ffi::Span<const int32_t> edits,
                            ffi::Span<const float> constants) {
  return Handle(kAttention, target, [&](const Kernels& kernels) {
    const auto dims = q.dimensions(), key_dims = k.dimensions();
    Require(key_dims.size() == 4 && key_dims[0] == dims[0] && key_dims[3] == dims[3] &&
                key_dims[2] > 0 && dims[2] % key_dims[2] == 0 && out->dimensions() == dims,
            "queries, keys and result do not fit");
    Require(dims[3] <= kMaxHead && key_dims[1] <= INT32_MAX, "heads or keys are too large");
    Attention a{};
    a.batch = dims[0], a.queries = dims[1], a.heads = dims[2], a.size = dims[3];
    a.keys = key_dims[1], a.key_heads = key_dims[2];
    a.q = q.typed_data(), a.k = k.untyped_data(), a.out = out->typed_data();
    a.type = ToCacheType(k.element_type());
    a.scale = scale, a.empty = empty, a.rounds = rounds;
    Operands operands(args);
    a.v = operands.Next<void>(k.element_type(), {a.batch, a.keys, a.key_heads, a.size},
                              "values must be shaped and typed as keys");
    a.key_range = operands.Next<int32_t>(DataType::S32, {a.batch, a.queries, 2},
                                         "key ranges must be int32 [batch, queries, 2]");
    if (a.type == CacheType::kInt8) {
      for (const float** scales : {&a.key_scale, &a.value_scale}) {
        *scales = operands.Next<float>(DataType::F32, {a.batch, a.keys, a.key_heads},
                                       "scales must be float32 [batch, keys, key heads]");
      }
    }
    ReadEdits(operands, edits, constants, a);
    if (operands.left() > 0) {
      a.sinks = operands.Next<float>(DataType::F32, {a.batch, a.heads},
                                     "sinks must be float32 [batch, heads]");
    }
    Require(operands.left() == 0, "too many operands");
    if (q.element_count() > 0) Attend(kernels, a);
  });
}

ffi::Error PagedAttentionHandler(ffi::BufferR3<ffi::F32> q, ffi::BufferR2<ffi::S32> table,
                                 AnyBuffer pool, ffi::RemainingArgs args,
                                 ffi::ResultBufferR3<ffi::F32> out, ffi::RemainingRets new_pool,
                                 std::string_view target, float scale, float epsilon,
                                 int32_t window, int32_t rotated_pairs,
                                 ffi::Span<const int32_t> optional, bool rounds) {
  return Handle(kPagedAttention, target, [&](const Kernels& kernels) {
    PagedAttention step = ReadPagedAttention(q, table, pool, args, *out, new_pool, scale, epsilon,
                                             window, rotated_pairs, optional, std::memcpy);
    step.rounds = rounds;
    if (q.element_count() > 0) AttendPaged(kernels, step);
  });
}

// Operands after v: q, k, the decays and beta.
ffi::Error DeltaRuleHandler(ffi::BufferR4<ffi::F32> state, ffi::BufferR4<ffi::F32> v,
                            ffi::RemainingArgs args, ffi::ResultBufferR4<ffi::F32> y,
                            ffi::ResultBufferR4<ffi::F32> new_state, std::string_view target) {
  return Handle(kDeltaRule, target, [&](const Kernels& kernels) {
    const char* otherwise = "the delta rule's operands do not fit";
    const auto dims = state.dimensions(), v_dims = v.dimensions();
    Require(v_dims[0] == dims[0] && v_dims[2] == dims[1] && v_dims[3] == dims[3] &&
                y->dimensions() == v_dims && new_state->dimensions() == dims && args.size() == 4,
            otherwise);
    DeltaRule d{};
    d.batch = dims[0], d.tokens = v_dims[1], d.heads = dims[1], d.keys = dims[2],
    d.values = dims[3];
    d.state = state.typed_data(), d.v = v.typed_data();
    d.y = y->typed_data(), d.new_state = new_state->typed_data();
    Operands operands(args);
    for (const float** x : {&d.q, &d.k}) {
      *x = operands.Next<float>(DataType::F32, {d.batch, d.tokens, d.heads, d.keys}, otherwise);
    }
    for (const float** x : {&d.decay, &d.beta}) {
      *x = operands.Next<float>(DataType::F32, {d.batch, d.tokens, d.heads}, otherwise);
    }
    RunDeltaRule(kernels, d);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_attention, AttentionHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<float>("scale")
                                  .Attr<float>("empty")
                                  .Attr<bool>("rounds")
                                  .Attr<ffi::Span<const int32_t>>("edits")
                                  .Attr<ffi::Span<const float>>("constants"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_paged_attention, PagedAttentionHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .RemainingRets()
                                  .Attr<std::string_view>("target")
                                  .Attr<float>("scale")
                                  .Attr<float>("epsilon")
                                  .Attr<int32_t>("window")
                                  .Attr<int32_t>("rotated_pairs")
                                  .Attr<ffi::Span<const int32_t>>("optional")
                                  .Attr<bool>("rounds"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_delta_rule, DeltaRuleHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<std::string_view>("target"));

#pragma GCC visibility pop

}  // namespace bitfold

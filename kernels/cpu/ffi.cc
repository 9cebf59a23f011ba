// The entry points: XLA's handlers, which check their operands, and what ctypes calls.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <string>
#include <string_view>

#include "../operands.h"
#include "ops.h"
#include "pool.h"
#include "targets.h"

namespace bitfold {
namespace {

enum Op { kMatmul, kLookup, kAttention, kNearest, kDepthwise, kNorm, kDeltaRule, kTrellis, kOps };
std::atomic<int64_t> calls[kOps];

// Runs a handler's body on the named target.
template <typename Body>
ffi::Error Handle(Op op, std::string_view target, const Body& body) {
  return Guard([&] {
    const Kernels* kernels = TargetNamed(target);
    Require(kernels, "this program was compiled for instructions this CPU lacks");
    body(*kernels);
    calls[op].fetch_add(1, std::memory_order_relaxed);
  });
}

// Reads a convolution of `x` [images, pixels, channels]. Each axis has the 6 fields of a `Window`.
Windows ReadWindows(ffi::Span<const int32_t> fields, ffi::Span<const int64_t> dims) {
  const size_t axes = fields.size() / 6;
  Require(fields.size() % 6 == 0 && axes <= Windows::kAxes, "a convolution has too many axes");
  Windows windows{{}, dims[2]};
  double pixels = 1, places = 1, taps = 1;
  for (size_t axis = 0; axis < axes; ++axis) {
    const int32_t* f = &fields[6 * axis];
    Require(std::all_of(f, f + 5, [](int32_t n) { return n > 0; }), "a window is not valid");
    windows.axes[Windows::kAxes - axes + axis] = {f[0], f[1], f[2], f[3], f[4], f[5]};
    pixels *= f[0], places *= f[1], taps *= f[2];
  }
  Require(pixels == dims[1] && dims[2] > 0 && std::max(places, taps * dims[2]) <= INT32_MAX,
          "the windows do not fit the images");
  return windows;
}

// An epilogue's first field has a bit for each of its arrays, and the others are an `Activation`.
constexpr size_t kEpilogueFields = 4;
constexpr int kEpilogueArrays = 3 + 2 * kMaxEarlier;

Epilogue ReadEpilogue(Operands& operands, ffi::Span<const float> fields, size_t index,
                      ffi::Span<const int64_t> dims) {
  Require(fields.size() >= kEpilogueFields * (index + 1), "a result has no epilogue");
  const float* f = &fields[kEpilogueFields * index];
  Require(0 <= f[0] && f[0] < (1 << kEpilogueArrays) && 0 <= f[1] && f[1] < int(Activation::kKinds),
          "an epilogue is not valid");
  const auto next = [&](int bit, std::initializer_list<int64_t> shape) {
    const char* otherwise = "an epilogue's arrays do not fit the result";
    return int(f[0]) & bit ? operands.Next<float>(DataType::F32, shape, otherwise) : nullptr;
  };
  Epilogue epilogue{next(1, {dims[2]}),
                    next(2, {dims[2]}),
                    next(4, {dims[0], dims[1], dims[2]}),
                    {Activation::Kind(f[1]), f[2], f[3]}};
  for (int bit = 8; bit <= f[0]; bit *= 4) {
    epilogue.earlier[epilogue.earlier_count++] = {next(bit, {dims[2]}), next(2 * bit, {dims[2]})};
  }
  return epilogue;
}

// Operands: x, the runs' sizes if ragged, and for each result a weight, its first columns and its
// epilogue's arrays. With `windows`, the rows are the patches of x [images, pixels, channels]. If
// there are two epilogues and one result, that is the product of the two weights' results.
ffi::Error MatmulHandler(ffi::BufferR3<ffi::F32> x, ffi::RemainingArgs args,
                         ffi::RemainingRets results, std::string_view target, int32_t rounding,
                         bool ragged, ffi::Span<const int32_t> formats,
                         ffi::Span<const float> tables, ffi::Span<const float> epilogues,
                         ffi::Span<const int32_t> windows, bool channels_first) {
  return Handle(kMatmul, target, [&](const Kernels& kernels) {
    Require(0 <= rounding && rounding <= int(Rounding::kWhole), "unknown rounding");
    const auto dims = x.dimensions();
    Activations in{x.typed_data(), dims[0] * dims[1], dims[2],
                   dims[0],        nullptr,           Rounding(rounding)};
    Windows patches;
    int64_t entry_rows = dims[1];
    if (windows.size() > 0) {
      Require(!ragged, "a convolution cannot be ragged");
      patches = ReadWindows(windows, dims);
      entry_rows = patches.places();
      in.rows = dims[0] * entry_rows, in.depth = patches.taps() * dims[2], in.batch = 1;
      in.windows = &patches, in.channels_first = channels_first;
    }
    Operands operands(args);
    if (ragged) {
      const AnyBuffer sizes = operands.Next();
      Require(sizes.element_type() == DataType::S32, "sizes must be int32");
      in.batch = sizes.element_count();
      in.sizes = Data<int32_t>(sizes);
    }
    const bool is_gated = results.size() == 1 && epilogues.size() == 2 * kEpilogueFields;
    Require(!is_gated || (in.batch == 1 && !ragged), "a gated product has one batch entry");
    std::vector<Span> spans(results.size() + is_gated);
    for (size_t i = 0; i < spans.size(); ++i) {
      Span& span = spans[i];
      span.weight = ReadWeight(operands, formats, tables, i, in.depth);
      span.first = operands.Next<int32_t>(DataType::S32, {in.batch}, "first must be int32 [batch]");
      auto result = results.get<AnyBuffer>(is_gated ? 0 : i);
      Require(result.has_value() && (*result)->dimensions().size() == 3, "a result must be 3-D");
      span.count = (*result)->dimensions()[2];
      span.y = Data<float>(**result);
      Require(HasShape(**result, DataType::F32, {dims[0], entry_rows, span.count}) &&
                  span.count <= span.weight.tiles * kTile,
              "a result does not fit the activations and the weight");
      span.epilogue = ReadEpilogue(operands, epilogues, i, (*result)->dimensions());
    }
    Require(operands.left() == 0, "too many operands");
    if (is_gated) spans[1].epilogue.factor = spans[0].y;
    Matmul(kernels, in, spans);
  });
}

// Operands after x: the weight and the epilogue's arrays. The weight is packed if there are
// `formats`, and else float32 [taps, channels]. With no operands it takes each window's maximum.
ffi::Error DepthwiseHandler(ffi::BufferR3<ffi::F32> x, ffi::RemainingArgs args,
                            ffi::ResultBufferR3<ffi::F32> y, std::string_view target,
                            ffi::Span<const int32_t> formats, ffi::Span<const float> tables,
                            ffi::Span<const float> epilogues, ffi::Span<const int32_t> windows) {
  return Handle(kDepthwise, target, [&](const Kernels& kernels) {
    const auto dims = x.dimensions();
    Depthwise job{x.typed_data(), y->typed_data(), dims[0], ReadWindows(windows, dims), {}};
    const int64_t taps = job.windows.taps(), shape[] = {dims[0], job.windows.places(), dims[2]};
    Require(std::equal(shape, shape + 3, y->dimensions().begin()), "the result does not fit");
    Operands operands(args);
    const auto run = [&](const auto& weight) {
      job.epilogue = ReadEpilogue(operands, epilogues, 0, y->dimensions());
      Require(operands.left() == 0, "too many operands");
      Convolve(kernels, job, weight);
    };
    if (formats.size() > 0) {
      const Weight weight = ReadWeight(operands, formats, tables, 0, taps);
      Require(weight.tiles * kTile >= dims[2], "the weight has too few columns");
      return run(weight);
    }
    const char* otherwise = "a weight must be float32 [taps, channels]";
    run(operands.left() ? operands.Next<float>(DataType::F32, {taps, dims[2]}, otherwise)
                        : nullptr);
  });
}

ffi::Error NormHandler(ffi::BufferR2<ffi::F32> x, ffi::BufferR1<ffi::F32> scale,
                       ffi::BufferR1<ffi::F32> bias, ffi::ResultBufferR2<ffi::F32> y,
                       std::string_view target, float epsilon, bool centers, bool by_moments,
                       bool overflow_is_nan) {
  return Handle(kNorm, target, [&](const Kernels& kernels) {
    const auto dims = x.dimensions();
    Require(y->dimensions() == dims && scale.dimensions() == dims.last(1) &&
                bias.dimensions() == dims.last(1),
            "a norm's operands do not fit");
    const Norm norm{x.typed_data(),    scale.typed_data(),
                    bias.typed_data(), y->typed_data(),
                    dims[0],           dims[1],
                    epsilon,           centers,
                    by_moments,        overflow_is_nan};
    ParallelIf(x.element_count() > 16384, norm.rows,
               [&](int64_t begin, int64_t end) { kernels.normalize_rows(norm, begin, end); });
  });
}

ffi::Error LookupHandler(ffi::Buffer<ffi::S32> ids, ffi::RemainingArgs args,
                         ffi::ResultBuffer<ffi::F32> out, std::string_view target,
                         ffi::Span<const int32_t> formats, ffi::Span<const float> tables) {
  return Handle(kLookup, target, [&](const Kernels& kernels) {
    const auto dims = out->dimensions(), id_dims = ids.dimensions();
    Require(dims.size() == id_dims.size() + 1 &&
                std::equal(id_dims.begin(), id_dims.end(), dims.begin()),
            "the result does not fit the ids");
    Operands operands(args);
    const Weight weight = ReadWeight(operands, formats, tables, 0, dims.back());
    Require(operands.left() == 0, "too many operands");
    Lookup(kernels, weight, ids.typed_data(), ids.element_count(), dims.back(), out->typed_data());
  });
}

CacheType ToCacheType(DataType type) {
  if (type == DataType::F16) return CacheType::kF16;
  if (type == DataType::BF16) return CacheType::kBf16;
  if (type == DataType::S8) return CacheType::kInt8;
  Require(type == DataType::F32, "keys must be float32, float16, bfloat16 or int8");
  return CacheType::kF32;
}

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
                            float empty, ffi::Span<const int32_t> edits,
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
    a.scale = scale, a.empty = empty;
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_matmul, MatmulHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("target")
                                  .Attr<int32_t>("rounding")
                                  .Attr<bool>("ragged")
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const float>>("tables")
                                  .Attr<ffi::Span<const float>>("epilogues")
                                  .Attr<ffi::Span<const int32_t>>("windows")
                                  .Attr<bool>("channels_first"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_depthwise, DepthwiseHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const float>>("tables")
                                  .Attr<ffi::Span<const float>>("epilogues")
                                  .Attr<ffi::Span<const int32_t>>("windows"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_norm, NormHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<float>("epsilon")
                                  .Attr<bool>("centers")
                                  .Attr<bool>("by_moments")
                                  .Attr<bool>("overflow_is_nan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_lookup, LookupHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const float>>("tables"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_attention, AttentionHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<float>("scale")
                                  .Attr<float>("empty")
                                  .Attr<ffi::Span<const int32_t>>("edits")
                                  .Attr<ffi::Span<const float>>("constants"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_nearest, NearestHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<bool>("dot"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_delta_rule, DeltaRuleHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .Arg<ffi::BufferR4<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Ret<ffi::BufferR4<ffi::F32>>()
                                  .Attr<std::string_view>("target"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_trellis, TrellisHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<ffi::Span<const float>>("levels"));

extern "C" const char* bitfold_targets() {
  static const std::string names = [] {
    std::string joined;
    for (const Kernels& kernels : FoundTargets().usable) joined += std::string(kernels.name) + " ";
    return joined;
  }();
  return names.c_str();
}

// Python calls this directly, from callbacks that cannot run a program. False means out of memory.
extern "C" bool bitfold_add_outer_products(const char* target, const float* x, int64_t rows,
                                           int64_t channels, float* sums) {
  return Guard([&] { AddOuterProducts(*TargetNamed(target), x, rows, channels, sums); }).success();
}

extern "C" const char* bitfold_notice() { return FoundTargets().notice.c_str(); }
extern "C" int bitfold_threads() { return Threads(); }
extern "C" void bitfold_set_threads(int count) { SetThreads(count); }
extern "C" int64_t bitfold_calls(int op) { return 0 <= op && op < kOps ? calls[op].load() : 0; }

#pragma GCC visibility pop

}  // namespace bitfold

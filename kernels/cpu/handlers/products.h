// The handlers of matmul, convolutions, norms and lookup.
#pragma once

#include "../../plan.h"
#include "../lookahead.h"
#include "handle.h"

namespace bitfold {
namespace {

constexpr size_t kMaxLinks = 4;  // `MAX_LINKS` in bitfold/ops/fused.py.

Plan Prefetched(ffi::Span<const int32_t> fields) {
  Prefetch(fields.begin(), fields.size() * sizeof(int32_t));
  return Plan(fields);
}

const float* FloatsOf(const AnyBuffer& buffer, int64_t skipped) {
  Require(buffer.element_type() == DataType::F32, "a norm's or epilogue's arrays must be float32");
  return Data<float>(buffer) + skipped;
}

// Reads a convolution of whole images, which have `pixels` in all. Each axis has the 6 fields of a
// `Window`.
Windows ReadWindows(Plan& plan, size_t axes, int64_t pixels, int64_t channels) {
  Require(axes <= Windows::kAxes, "a convolution has too many axes");
  Windows windows{{}, channels};
  double size = 1, places = 1, taps = 1;
  for (size_t axis = 0; axis < axes; ++axis) {
    const int32_t* f = plan.Take(6).begin();
    Require(std::all_of(f, f + 5, [](int32_t n) { return n > 0; }), "a window is not valid");
    windows.axes[Windows::kAxes - axes + axis] = {f[0], f[1], f[2], f[3], f[4], f[5]};
    size *= f[0], places *= f[1], taps *= f[2];
  }
  Require(channels > 0 && std::max({size, places, taps * channels}) <= INT32_MAX &&
              pixels % windows.pixels() == 0 && pixels / size * places <= INT32_MAX,
          "the windows do not fit the images");
  return windows;
}

Norm ReadNorm(Plan& plan, Operands& operands, int64_t rows, int64_t depth) {
  const Norm norm{ReadNorm(plan, operands, depth, FloatsOf), nullptr, nullptr, rows, depth};
  for (const float* vector : {norm.scale, norm.bias}) {
    if (vector) Prefetch(vector, depth * sizeof(float));
  }
  return norm;
}

// Reads how the rows of a matmul come from `x` [rows, depth]. With windows, they are its patches.
Activations ReadRows(Plan& plan, const float* x, int64_t rows, int64_t depth, Windows& windows) {
  Activations in{x, rows, depth, 1, nullptr, ReadRounding(plan)};
  in.channels_first = plan.Int();
  if (const size_t axes = plan.Int()) {
    in.windows = &(windows = ReadWindows(plan, axes, rows, depth));
    in.rows = rows / windows.pixels() * windows.places(), in.depth = windows.taps() * depth;
  }
  return in;
}

// Its operands: a weight, its first columns unless they are 0, and its epilogue's arrays. The rows
// of its result have so many `entries`.
Span ReadSpan(Plan& plan, Operands& operands, const Activations& in, int64_t entries) {
  const int64_t count = plan.Int(), shape[] = {entries, entries ? in.rows / entries : 0, count};
  Span span{ReadWeight(plan, operands, in.depth), nullptr, count, nullptr, {}};
  if (span.weight.gains) Prefetch(span.weight.gains, in.depth * sizeof(uint16_t));
  if (plan.Int()) {
    span.first = operands.Next<int32_t>(DataType::S32, {in.batch}, "first must be [batch]");
  }
  Require(0 <= count && count <= span.weight.tiles * kTile, "a result does not fit the weight");
  span.epilogue = ReadEpilogue(plan, operands, {shape, 3}, FloatsOf);
  return span;
}

float* ResultOf(const Span& span, const Activations& in, int64_t entries,
                ffi::RemainingRets results, size_t index) {
  auto result = results.get<AnyBuffer>(index);
  Require(result.has_value() && (*result)->dimensions().size() == 3, "a result must be 3-D");
  const auto dims = (*result)->dimensions();
  Require(HasShape(**result, DataType::F32, {entries, dims[1], span.count}) &&
              entries * dims[1] == in.rows,
          "a result does not fit the activations");
  return Data<float>(**result);
}

// Reads the links that follow a chain's first. Each has rows and one span.
void RunChain(const Kernels& kernels, Plan& plan, Operands& operands, Link first, size_t later,
              ffi::RemainingRets results) {
  Windows windows[kMaxLinks];
  Require(later < kMaxLinks, "a chain is too long");
  std::vector<Link> links{std::move(first)};
  for (size_t i = 0; i < later; ++i) {
    const auto& [before, spans] = links.back();
    const Activations in = ReadRows(plan, nullptr, before.rows, spans[0].count, windows[i]);
    links.push_back({in, {ReadSpan(plan, operands, in, 1)}});
  }
  Require(operands.left() == 0, "too many operands");
  auto& [in, spans] = links.back();
  spans[0].y = ResultOf(spans[0], in, 1, results, 0);
  MatmulChain(kernels, links);
}

// Operands: x [entries, rows, depth], the runs' sizes if ragged, any norm's arrays, and those of
// each span. A gated call has two spans, and one result: the product of theirs. In a chain, later
// links multiply what would be the result.
ffi::Error MatmulHandler(ffi::BufferR3<ffi::F32> x, ffi::RemainingArgs args,
                         ffi::RemainingRets results, std::string_view target,
                         ffi::Span<const int32_t> fields) {
  return Handle(kMatmul, target, [&](const Kernels& kernels) {
    Plan plan = Prefetched(fields);
    Operands operands(args);
    const auto dims = x.dimensions();
    Windows windows;
    Activations in = ReadRows(plan, x.typed_data(), dims[0] * dims[1], dims[2], windows);
    const bool is_gated = plan.Int();
    const size_t later = plan.Int();
    const bool is_ragged = plan.Int(), has_norm = plan.Int();
    const bool has_one_entry = dims[0] == 1 && !is_ragged;
    Require(!in.windows || (has_one_entry && !has_norm), "a convolution takes no runs and no norm");
    Require(!(is_gated || later) || (has_one_entry && results.size() == 1),
            "a gated or chained product has one batch entry and one result");
    in.batch = dims[0];
    if (is_ragged) {
      const AnyBuffer sizes = operands.Next();
      Require(sizes.element_type() == DataType::S32, "sizes must be int32");
      in.batch = sizes.element_count();
      in.sizes = Data<int32_t>(sizes);
    }
    Norm norm;
    if (has_norm) norm = ReadNorm(plan, operands, in.rows, in.depth), in.norm = &norm;
    std::vector<Span> spans(results.size() + is_gated);
    for (size_t i = 0; i < spans.size(); ++i) {
      spans[i] = ReadSpan(plan, operands, in, dims[0]);
      if (!later) spans[i].y = ResultOf(spans[i], in, dims[0], results, is_gated ? 0 : i);
    }
    if (is_gated) {
      Require(spans[0].count == spans[1].count, "a gate does not fit its values");
      spans[1].is_gate = true;
    }
    if (later) return RunChain(kernels, plan, operands, {in, std::move(spans)}, later, results);
    Require(operands.left() == 0, "too many operands");
    Matmul(kernels, in, spans);
  });
}

// Operands after x: the weight and the epilogue's arrays. A weight that is not packed is float32
// [taps, channels]. With no operands it takes each window's maximum.
ffi::Error DepthwiseHandler(ffi::BufferR3<ffi::F32> x, ffi::RemainingArgs args,
                            ffi::ResultBufferR3<ffi::F32> y, std::string_view target,
                            ffi::Span<const int32_t> fields) {
  return Handle(kDepthwise, target, [&](const Kernels& kernels) {
    Plan plan = Prefetched(fields);
    Operands operands(args);
    const auto dims = x.dimensions();
    const bool is_packed = plan.Int();
    const size_t axes = plan.Int();
    const Windows windows = ReadWindows(plan, axes, dims[1], dims[2]);
    Require(windows.pixels() == dims[1], "the windows do not fit the images");
    Depthwise job{x.typed_data(), y->typed_data(), dims[0], windows, {}};
    const int64_t taps = job.windows.taps(), shape[] = {dims[0], job.windows.places(), dims[2]};
    Require(std::equal(shape, shape + 3, y->dimensions().begin()), "the result does not fit");
    const auto run = [&](const auto& weight) {
      job.epilogue = ReadEpilogue(plan, operands, y->dimensions(), FloatsOf);
      Require(operands.left() == 0, "too many operands");
      Convolve(kernels, job, weight);
    };
    if (is_packed) {
      const Weight weight = ReadWeight(plan, operands, taps);
      Require(weight.tiles * kTile >= dims[2], "the weight has too few columns");
      return run(weight);
    }
    const char* otherwise = "a weight must be float32 [taps, channels]";
    run(operands.left() ? operands.Next<float>(DataType::F32, {taps, dims[2]}, otherwise)
                        : nullptr);
  });
}

ffi::Error NormHandler(ffi::BufferR2<ffi::F32> x, ffi::RemainingArgs args,
                       ffi::ResultBufferR2<ffi::F32> y, std::string_view target,
                       ffi::Span<const int32_t> fields) {
  return Handle(kNorm, target, [&](const Kernels& kernels) {
    Plan plan = Prefetched(fields);
    Operands operands(args);
    const auto dims = x.dimensions();
    Norm norm = ReadNorm(plan, operands, dims[0], dims[1]);
    Require(y->dimensions() == dims && operands.left() == 0, "a norm's operands do not fit");
    norm.x = x.typed_data(), norm.y = y->typed_data();
    ParallelIf(x.element_count() > 16384, norm.rows,
               [&](int64_t begin, int64_t end) { kernels.normalize_rows(norm, begin, end); });
  });
}

ffi::Error LookupHandler(ffi::Buffer<ffi::S32> ids, ffi::RemainingArgs args,
                         ffi::ResultBuffer<ffi::F32> out, std::string_view target,
                         ffi::Span<const int32_t> formats, ffi::Span<const float> tables) {
  return Handle(kLookup, target, [&](const Kernels& kernels) {
    const Weight weight = ReadTable(ids, args, *out, formats, tables);
    Lookup(kernels, weight, ids.typed_data(), ids.element_count(), out->dimensions().back(),
           out->typed_data());
  });
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" XLA_FFI_Error* bitfold_matmul(XLA_FFI_CallFrame* frame) {
  XLA_FFI_DEFINE_HANDLER(handler, MatmulHandler,
                         ffi::Ffi::Bind()
                             .Arg<ffi::BufferR3<ffi::F32>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<std::string_view>("target")
                             .Attr<ffi::Span<const int32_t>>("plan"));
  PrefetchFrame(*frame);
  return handler(frame);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_depthwise, DepthwiseHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<ffi::Span<const int32_t>>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_norm, NormHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<ffi::Span<const int32_t>>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_lookup, LookupHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const float>>("tables"));

#pragma GCC visibility pop

}  // namespace bitfold

// The handlers of matmul, convolutions, norms and lookup.
#pragma once

#include "../../plan.h"
#include "../lookahead.h"
#include "handle.h"

namespace bitfold {
namespace {

Plan Prefetched(ffi::Span<const int32_t> fields) {
  Prefetch(fields.begin(), fields.size() * sizeof(int32_t));
  return Plan(fields);
}

const float* FloatsOf(const AnyBuffer& buffer, int64_t skipped) {
  Require(buffer.element_type() == DataType::F32, "a norm's or epilogue's arrays must be float32");
  return Data<float>(buffer) + skipped;
}

// Reads a convolution of `x` [images, pixels, channels]. Each axis has the 6 fields of a `Window`.
Windows ReadWindows(Plan& plan, size_t axes, ffi::Span<const int64_t> dims) {
  Require(axes <= Windows::kAxes, "a convolution has too many axes");
  Windows windows{{}, dims[2]};
  double pixels = 1, places = 1, taps = 1;
  for (size_t axis = 0; axis < axes; ++axis) {
    const int32_t* f = plan.Take(6).begin();
    Require(std::all_of(f, f + 5, [](int32_t n) { return n > 0; }), "a window is not valid");
    windows.axes[Windows::kAxes - axes + axis] = {f[0], f[1], f[2], f[3], f[4], f[5]};
    pixels *= f[0], places *= f[1], taps *= f[2];
  }
  Require(pixels == dims[1] && dims[2] > 0 && std::max(places, taps * dims[2]) <= INT32_MAX,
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

// Operands: x, the runs' sizes if ragged, any norm's arrays, and for each span a weight, its first
// columns unless they are 0, and its epilogue's arrays. With windows, the rows are the patches of x
// [images, pixels, channels]. A gated call has two spans, and one result: the product of theirs.
// A chain has one more, which multiplies what would be the result, and gives its own.
ffi::Error MatmulHandler(ffi::BufferR3<ffi::F32> x, ffi::RemainingArgs args,
                         ffi::RemainingRets results, std::string_view target,
                         ffi::Span<const int32_t> fields) {
  return Handle(kMatmul, target, [&](const Kernels& kernels) {
    Plan plan = Prefetched(fields);
    Operands operands(args);
    const Rounding rounding = ReadRounding(plan);
    const bool is_gated = plan.Int();
    const auto dims = x.dimensions();
    Activations in{x.typed_data(), dims[0] * dims[1], dims[2], dims[0], nullptr, rounding};
    in.channels_first = plan.Int();
    Windows patches;
    int64_t entry_rows = dims[1];
    if (const size_t axes = plan.Int()) {
      patches = ReadWindows(plan, axes, dims);
      entry_rows = patches.places();
      in.rows = dims[0] * entry_rows, in.depth = patches.taps() * dims[2], in.batch = 1;
      in.windows = &patches;
    }
    const bool is_ragged = plan.Int(), has_norm = plan.Int();
    Require(!in.windows || (!is_ragged && !has_norm), "a convolution takes no runs and no norm");
    if (is_ragged) {
      const AnyBuffer sizes = operands.Next();
      Require(sizes.element_type() == DataType::S32, "sizes must be int32");
      in.batch = sizes.element_count();
      in.sizes = Data<int32_t>(sizes);
    }
    Norm norm;
    if (has_norm) norm = ReadNorm(plan, operands, in.rows, in.depth), in.norm = &norm;
    const int64_t hidden = plan.Int();  // The columns between a chain's products.
    const Rounding chained = hidden ? ReadRounding(plan) : rounding;
    Require(!(is_gated || hidden) || (in.batch == 1 && !is_ragged && results.size() == 1),
            "a gated or chained product has one batch entry and one result");
    Require(hidden == 0 || (hidden > 0 && !in.windows), "a chain is not valid");
    const auto read_span = [&](int64_t depth, int64_t count, float* y) {
      Span span{ReadWeight(plan, operands, depth), nullptr, count, y, {}};
      if (span.weight.gains) Prefetch(span.weight.gains, depth * sizeof(uint16_t));
      if (plan.Int()) {
        span.first = operands.Next<int32_t>(DataType::S32, {in.batch}, "first must be [batch]");
      }
      Require(count <= span.weight.tiles * kTile, "a result does not fit the weight");
      const int64_t shape[] = {dims[0], entry_rows, count};
      span.epilogue = ReadEpilogue(plan, operands, {shape, 3}, FloatsOf);
      return span;
    };
    const auto span_of_result = [&](size_t index, int64_t depth) {
      auto result = results.get<AnyBuffer>(index);
      Require(result.has_value() && (*result)->dimensions().size() == 3, "a result must be 3-D");
      const int64_t count = (*result)->dimensions()[2];
      Require(HasShape(**result, DataType::F32, {dims[0], entry_rows, count}),
              "a result does not fit the activations");
      return read_span(depth, count, Data<float>(**result));
    };
    std::vector<Span> spans(results.size() + is_gated);
    for (size_t i = 0; i < spans.size(); ++i) {
      spans[i] = hidden ? read_span(in.depth, hidden, nullptr)
                        : span_of_result(is_gated ? 0 : i, in.depth);
    }
    if (hidden) spans.push_back(span_of_result(0, hidden));
    Require(operands.left() == 0, "too many operands");
    if (hidden) return MatmulChain(kernels, in, spans, chained);
    if (is_gated) spans[1].epilogue.factor = spans[0].y;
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
    Depthwise job{x.typed_data(), y->typed_data(), dims[0], ReadWindows(plan, axes, dims), {}};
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

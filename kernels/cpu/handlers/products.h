// The handlers of matmul, convolutions, norms and lookup.
#pragma once

#include "handle.h"

namespace bitfold {
namespace {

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

#pragma GCC visibility pop

}  // namespace bitfold

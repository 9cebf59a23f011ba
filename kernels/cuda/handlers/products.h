// The handlers of matmul.
#pragma once

#include "handle.h"

namespace bitfold::cuda {
namespace {

int CountSiblings(ffi::RemainingRets results) {
  Require(0 < results.size() && results.size() <= kMostSiblings, "too few or too many results");
  return results.size();
}

// Returns a result `[batch, rows, n]`.
AnyBuffer ResultAt(ffi::RemainingRets results, int index) {
  auto y = results.get<AnyBuffer>(index);
  Require(y.has_value() && (*y)->dimensions().size() == 3, "a result must have three axes");
  return **y;
}

// Operands: for each result x, a weight and its first columns; then the runs' bounds if ragged.
// Activations are raw if they are float32, or if their weight has gains.
ffi::Error MatmulHandler(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                         int64_t depth, bool ragged, bool whole_levels,
                         ffi::Span<const int32_t> formats, ffi::Span<const float> tables) {
  return Handle(kMatmul, [&] {
    Require(0 < depth && depth < int64_t(kMaxBlocks) * kBlock, "the matrix is too deep for a GPU");
    Matmul m{};
    m.siblings = CountSiblings(results), m.depth = depth, m.whole_levels = whole_levels;
    const int64_t batch = ResultAt(results, 0).dimensions()[0];
    m.entries = batch, m.rows = ResultAt(results, 0).dimensions()[1];
    Operands operands(args);
    for (int i = 0; i < m.siblings; ++i) {
      Product& p = m.products[i];
      const AnyBuffer x = operands.Next(), y = ResultAt(results, i);
      const Weight& w = p.weight = ReadWeight(operands, formats, tables, i, depth);
      const AnyBuffer first = operands.Next();
      if (ragged && i == 0) m.entries = first.element_count();
      Require(HasShape(first, DataType::S32, {m.entries}), "first must be int32 [entries]");
      p.x = x.untyped_data(), p.y = y.untyped_data(), p.first = Data<int32_t>(first);
      p.x_type = FloatOf(x), p.y_type = FloatOf(y), p.count = y.dimensions()[2];
      const bool is_raw = p.x_type == Float::kFloat32 || w.gains;
      p.width = is_raw ? depth : w.blocks * kBlock, m.is_raw |= is_raw;
      Require(HasShape(x, x.element_type(), {batch, m.rows, p.width}),
              "x must fit the results, and be in whole blocks unless it is raw");
      Require(!is_raw || m.rows <= kMostRawRows, "too many rows are raw");
      Require(HasShape(y, y.element_type(), {batch, m.rows, p.count}) &&
                  p.count <= w.tiles * kTile && std::max(m.rows, p.count) <= INT32_MAX,
              "the result does not fit the weight");
      Require(AreAligned({is_raw ? nullptr : p.x, w.codes, w.scales, w.zeros}),
              "an operand is not aligned to 16 bytes");
      const Float type = is_raw ? Float::kBfloat16 : p.x_type;
      Require(i == 0 || type == m.type, "siblings must multiply in one type");
      m.type = type;
    }
    if (ragged) {
      const char* misfit = "bounds must be int32 [entries + 1], among the rows of one entry";
      Require(batch == 1, misfit);
      m.bounds = operands.Next<int32_t>(DataType::S32, {m.entries + 1}, misfit);
    }
    Require(operands.left() == 0, "too many operands");
    Run(m, stream);
  });
}

// x is [batch, rows, depth]. Each result has its gains [batch, 1 or rows, depth].
ffi::Error RotationHandler(Stream stream, AnyBuffer x, ffi::RemainingArgs args,
                           ffi::RemainingRets results, ffi::Span<const int32_t> rotated) {
  return Handle(kRotation, [&] {
    const auto dims = x.dimensions();
    Rotation r{};
    r.siblings = CountSiblings(results), r.x = x.untyped_data(), r.type = FloatOf(x);
    Require(dims.size() == 3 && int(rotated.size()) == r.siblings, "x does not fit the results");
    Require(dims[2] < int64_t(kMaxBlocks) * kBlock, "the matrix is too deep for a GPU");
    r.rows = dims[0] * dims[1], r.depth = dims[2];
    r.padded = (r.depth + kBlock - 1) / kBlock * kBlock;
    Operands operands(args);
    for (int i = 0; i < r.siblings; ++i) {
      const AnyBuffer gains = operands.Next(), y = ResultAt(results, i);
      const bool is_shared = HasShape(gains, DataType::F16, {dims[0], 1, r.depth});
      Require(is_shared || HasShape(gains, DataType::F16, {dims[0], dims[1], r.depth}),
              "the gains do not fit x");
      Require(HasShape(y, DataType::BF16, {dims[0], dims[1], r.padded}),
              "a result must be bfloat16, in whole blocks");
      r.bases[i] = {Data<uint16_t>(gains), Data<uint16_t>(y), is_shared ? dims[1] : 1,
                    rotated[i] != 0};
    }
    Run(r, stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_matmul_cuda, MatmulHandler,
                              OnStream()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("depth")
                                  .Attr<bool>("ragged")
                                  .Attr<bool>("whole_levels")
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const float>>("tables"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    bitfold_rotation_cuda, RotationHandler,
    OnStream().Arg<AnyBuffer>().RemainingArgs().RemainingRets().Attr<ffi::Span<const int32_t>>(
        "rotated"),
    {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

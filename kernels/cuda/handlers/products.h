// The handlers of products with packed weights. bitfold/ops/backends/cuda_products.py calls them.
#pragma once

#include "../../plan.h"
#include "../products.h"
#include "handle.h"

namespace bitfold::cuda {
namespace {

Floats FloatsOf(const AnyBuffer& buffer, int64_t skipped) {
  const Float type = FloatOf(buffer);
  return {Data<uint8_t>(buffer) + skipped * (type == Float::kFloat32 ? 4 : 2), type};
}

AnyBuffer ResultAt(ffi::RemainingRets results, size_t index) {
  auto result = results.get<AnyBuffer>(index);
  Require(result.has_value(), "too few results");
  return **result;
}

int WidthOf(int64_t depth) {
  Require(0 < depth && depth <= kMostDepth, "the matrix is too deep for a GPU");
  return (depth + 3) / 4 * 4;
}

// Its fields: the rounding, the depth, and whether there are sizes of runs, and a norm. Its
// operands: x [batch, rows, width], and those.
Rows ReadRows(Plan& plan, Operands& operands) {
  Rows rows{};
  rows.rounding = ReadRounding(plan), rows.depth = plan.Int(), rows.width = WidthOf(rows.depth);
  const AnyBuffer x = operands.Next();
  const auto dims = x.dimensions();
  Require(dims.size() == 3 && dims[2] == rows.width, "x does not fit the depth");
  Require(0 < dims[0] * dims[1] && dims[0] * dims[1] <= INT32_MAX, "too few or too many rows");
  rows.x = FloatsOf(x, 0), rows.count = dims[0] * dims[1], rows.entries = dims[0];
  if (plan.Int()) {
    const AnyBuffer sizes = operands.Next();
    Require(sizes.element_type() == DataType::S32 && dims[0] == 1, "sizes must be int32 [entries]");
    Require(rows.count <= kMostRaggedRows && 0 < sizes.element_count() &&
                sizes.element_count() <= kMostRaggedRows,
            "too few or too many runs, or too many rows in them");
    rows.sizes = Data<int32_t>(sizes), rows.entries = sizes.element_count();
  }
  if ((rows.has_norm = plan.Int())) rows.norm = ReadNorm(plan, operands, rows.width, FloatsOf);
  Require(AreAligned({rows.x.data, rows.norm.scale.data, rows.norm.bias.data}),
          "the activations are not aligned to 16 bytes");
  return rows;
}

// Its fields: the count of columns, a weight's, and whether the first columns are given.
Span ReadSpan(Plan& plan, Operands& operands, int width, int entries) {
  const int count = plan.Int();
  const Weight w = ReadWeight(plan, operands, width);
  Require(0 < w.tiles && w.tiles * kTile <= 1 << 28 && w.tiles * w.blocks <= 1 << 30,
          "the weight is empty or too large for a GPU");
  Require(0 <= count && count <= w.tiles * kTile, "a span does not fit its weight");
  Require(AreAligned({w.codes, w.scales, w.zeros, w.gains}), "a weight is not aligned to 16 bytes");
  const char* misfit = "first must be int32 [entries]";
  const int32_t* first =
      plan.Int() ? operands.Next<int32_t>(DataType::S32, {entries}, misfit) : nullptr;
  return {MatrixOf(w), first, count};
}

Scratch ReadScratch(const Matmul& m, const AnyBuffer& rounded, const AnyBuffer& sums) {
  int64_t windows = 0;
  for (int i = 0; i < m.siblings; ++i) windows += WindowOf(m.products[i].span);
  const int64_t rows = m.rows.count, chunks = m.products[0].span.weight.chunks;
  const int64_t splits = sums.dimensions().size() ? sums.dimensions()[0] : 0;
  Require(HasShape(rounded, DataType::U8, {m.siblings, rows, chunks, sizeof(Rounded)}) &&
              HasShape(sums, DataType::F32, {splits, rows, windows}) && splits > 0 &&
              AreAligned({rounded.untyped_data(), sums.untyped_data()}),
          "the scratch memory does not fit");
  return {Data<Rounded>(rounded), Data<float>(sums), int(std::min(splits, chunks))};
}

// Fields: the rows, the number of siblings, whether they form a gate, and each sibling's span and
// epilogue. After the products come two more results if the rows are to be multiplied by tile.
ffi::Error MatmulHandler(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                         ffi::Span<const int32_t> fields) {
  return Handle(kMatmul, [&] {
    Plan plan(fields);
    Operands operands(args);
    Matmul m{};
    m.rows = ReadRows(plan, operands), m.siblings = plan.Int(), m.is_gated = plan.Int();
    Require(m.is_gated ? m.siblings == 2 : 0 < m.siblings && m.siblings <= kMostSiblings,
            "too few or too many siblings");
    Require(m.rows.rounding != Rounding::kNone, "the tensor cores need rounded activations");
    const int64_t batch = m.rows.sizes ? 1 : m.rows.entries;
    for (int i = 0; i < m.siblings; ++i) {
      Product& p = m.products[i];
      const AnyBuffer y = ResultAt(results, m.is_gated ? 0 : i);
      p.span = ReadSpan(plan, operands, m.rows.width, m.rows.entries);
      Require(HasShape(y, y.element_type(), {batch, m.rows.count / batch, p.span.count}),
              "a result does not fit the activations and the weight");
      p.epilogue = ReadEpilogue(plan, operands, y.dimensions(), FloatsOf);
      p.y = y.untyped_data(), p.type = FloatOf(y);
    }
    Require(operands.left() == 0, "too many operands");
    const size_t products = m.siblings - m.is_gated;
    if (results.size() == products) return MultiplyByRow(m, stream);
    const AnyBuffer rounded = ResultAt(results, products), sums = ResultAt(results, products + 1);
    MultiplyByTile(m, ReadScratch(m, rounded, sums), stream);
  });
}

// Reads an operand of XLA's product: int8 `[count, width]` and its scales, or else 16-bit floats.
Operand ReadOperand(ffi::RemainingRets results, int64_t count, int64_t width, bool transposes) {
  const AnyBuffer data = ResultAt(results, 0);
  const char* misfit = "a result does not fit the operands";
  Require(AreAligned({data.untyped_data()}), misfit);
  if (data.element_type() != DataType::S8) {
    if (transposes) std::swap(count, width);
    const Float type = FloatOf(data);
    Require(type != Float::kFloat32 && HasShape(data, data.element_type(), {count, width}), misfit);
    return {data.untyped_data(), nullptr, type};
  }
  const AnyBuffer scales = ResultAt(results, 1);
  Require(HasShape(data, DataType::S8, {count, width}) &&
              HasShape(scales, DataType::F32, {count}) && AreAligned({scales.untyped_data()}),
          misfit);
  return {data.untyped_data(), Data<float>(scales), {}};
}

// Fields: the rows, and the span that they are to multiply.
ffi::Error PrepareHandler(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                          ffi::Span<const int32_t> fields) {
  return Handle(kPrepare, [&] {
    Plan plan(fields);
    Operands operands(args);
    const Rows rows = ReadRows(plan, operands);
    const Span span = ReadSpan(plan, operands, rows.width, 1);
    Require(operands.left() == 0 && rows.entries == 1, "the rows must be of one entry");
    Prepare(rows, span, ReadOperand(results, rows.count, span.weight.blocks * kBlock, false),
            stream);
  });
}

// Fields: the depth, and the span.
ffi::Error UnpackHandler(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                         ffi::Span<const int32_t> fields) {
  return Handle(kUnpack, [&] {
    Plan plan(fields);
    Operands operands(args);
    const int width = WidthOf(plan.Int());
    const Span span = ReadSpan(plan, operands, width, 1);
    const Operand out = ReadOperand(results, WindowOf(span), span.weight.blocks * kBlock, true);
    Require(operands.left() == 0, "too many operands");
    Require(!out.scales || (span.weight.groups == 1 && !span.weight.zeros),
            "only a weight with one scale for a column unpacks to int8");
    Unpack(span, out, stream);
  });
}

auto WithPlan() {
  return OnStream().RemainingArgs().RemainingRets().Attr<ffi::Span<const int32_t>>("plan");
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_matmul_cuda, MatmulHandler, WithPlan(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_prepare_cuda, PrepareHandler, WithPlan(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_unpack_cuda, UnpackHandler, WithPlan(),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

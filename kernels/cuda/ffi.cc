// The entry points on a GPU: XLA's handlers, which check their operands and launch a kernel.
#include <atomic>

#include "../operands.h"
#include "ops.h"

namespace bitfold::cuda {
namespace {

enum Op { kMatmul, kRotation, kNearest, kOps };
std::atomic<int64_t> calls[kOps];

// The kernels copy 16 bytes at a time. XLA aligns buffers, but could pass a slice of one.
bool AreAligned(std::initializer_list<const void*> pointers) {
  const auto is_aligned = [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; };
  return std::all_of(pointers.begin(), pointers.end(), is_aligned);
}

Half HalfOf(const AnyBuffer& x) {
  return x.element_type() == DataType::F16 ? Half::kFloat16 : Half::kBfloat16;
}

bool IsHalf(const AnyBuffer& x) {
  return x.element_type() == DataType::F16 || x.element_type() == DataType::BF16;
}

// Operands: x, the runs' bounds if ragged, a weight without gains, and its first columns.
ffi::Error MatmulHandler(Stream stream, AnyBuffer x, ffi::RemainingArgs args,
                         ffi::ResultBufferR3<ffi::F32> y, int64_t depth, bool ragged,
                         bool whole_levels, ffi::Span<const int32_t> formats,
                         ffi::Span<const float> tables) {
  return Guard([&] {
    const auto dims = y->dimensions();
    Require(0 < depth && depth < int64_t(kMaxBlocks) * kBlock, "the matrix is too deep for a GPU");
    Matmul m{};
    m.entries = dims[0], m.rows = dims[1], m.count = dims[2];
    Operands operands(args);
    if (ragged) {
      const AnyBuffer bounds = operands.Next();
      Require(bounds.element_type() == DataType::S32 && bounds.element_count() > 0 && dims[0] == 1,
              "bounds must be int32 [entries + 1], among the rows of one entry");
      m.entries = bounds.element_count() - 1, m.bounds = Data<int32_t>(bounds);
    }
    const Weight& w = m.weight = ReadWeight(operands, formats, tables, 0, depth);
    m.first = operands.Next<int32_t>(DataType::S32, {m.entries}, "first must be int32 [batch]");
    Require(operands.left() == 0, "too many operands");
    Require(w.level_type <= Levels::kTable && !w.gains && !w.float_zeros &&
                !(w.half_groups && w.bits == 6),
            "the GPU's kernel does not take this format");
    Require(IsHalf(x) && HasShape(x, x.element_type(), {dims[0], dims[1], w.blocks * kBlock}),
            "x must be bfloat16 or float16, in whole blocks");
    Require(m.count <= w.tiles * kTile && std::max(m.rows, m.count) <= INT32_MAX,
            "the result does not fit the weight");
    m.x = Data<uint16_t>(x), m.y = y->typed_data(), m.type = HalfOf(x);
    m.whole_levels = whole_levels;
    Require(AreAligned({m.x, w.codes, w.scales, w.zeros}), "an operand is not aligned to 16 bytes");
    Run(m, stream);
    ++calls[kMatmul];
  });
}

// x is [batch, rows, depth], and the gains [batch, 1 or rows, depth].
ffi::Error RotationHandler(Stream stream, AnyBuffer x, ffi::BufferR3<ffi::F16> gains,
                           ffi::ResultBufferR3<ffi::BF16> y, bool rotated) {
  return Guard([&] {
    const auto dims = y->dimensions(), gain_dims = gains.dimensions();
    Rotation r{};
    r.rows = dims[0] * dims[1], r.depth = gain_dims[2], r.padded = dims[2];
    r.rows_per_gain = gain_dims[1] == 1 ? dims[1] : 1;
    r.is_float32 = x.element_type() == DataType::F32, r.type = HalfOf(x), r.rotated = rotated;
    Require(
        (r.is_float32 || IsHalf(x)) && HasShape(x, x.element_type(), {dims[0], dims[1], r.depth}),
        "x must be floats that fit the gains and the result");
    Require(gain_dims[0] == dims[0] && (gain_dims[1] == 1 || gain_dims[1] == dims[1]) &&
                r.padded >= r.depth,
            "the gains do not fit the result");
    r.x = x.untyped_data(), r.gains = gains.typed_data(), r.y = y->typed_data();
    Run(r, stream);
    ++calls[kRotation];
  });
}

// After x and the codes come the directions of both, and then the terms of both.
ffi::Error NearestHandler(Stream stream, ffi::BufferR3<ffi::F32> x, ffi::BufferR3<ffi::F32> codes,
                          ffi::RemainingArgs args, ffi::ResultBufferR2<ffi::S32> ids,
                          ffi::ResultBufferR2<ffi::F32> costs, bool dot, float error) {
  return Guard([&] {
    const auto dims = x.dimensions();
    Search s{};
    s.rows = dims[0], s.groups = dims[1], s.size = codes.dimensions()[0];
    Require(0 < dims[2] && dims[2] <= kMaxSearchDepth && 0 < s.size && s.size <= 1 << 30,
            "the codebook is empty or too large");
    s.depth = dims[2], s.padded = (s.depth + kBlock - 1) / kBlock * kBlock;
    const auto has_rows = [&](auto own) { return own[0] == s.rows && own[1] == s.groups; };
    Require(codes.dimensions()[1] == s.groups && codes.dimensions()[2] == s.depth &&
                has_rows(ids->dimensions()) && has_rows(costs->dimensions()),
            "the codes or the results do not fit x");
    Operands operands(args);
    const char* misfit = "the directions or terms do not fit x and the codes";
    s.x_directions = operands.Next<uint16_t>(DataType::F16, {s.rows, s.groups, s.padded}, misfit);
    s.code_directions =
        operands.Next<uint16_t>(DataType::F16, {s.size, s.groups, s.padded}, misfit);
    s.x_terms = operands.Next<float>(DataType::F32, {s.rows, s.groups, 2}, misfit);
    s.code_terms = operands.Next<float>(DataType::F32, {s.size, s.groups, 4}, misfit);
    Require(AreAligned({s.x_directions, s.code_directions, s.x_terms, s.code_terms}),
            "an operand is not aligned to 16 bytes");
    s.x = x.typed_data(), s.codes = codes.typed_data();
    s.ids = ids->typed_data(), s.costs = costs->typed_data(), s.dot = dot, s.error = error;
    Run(s, stream);
    ++calls[kNearest];
  });
}

auto OnStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_matmul_cuda, MatmulHandler,
                              OnStream()
                                  .Arg<AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<int64_t>("depth")
                                  .Attr<bool>("ragged")
                                  .Attr<bool>("whole_levels")
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const float>>("tables"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_rotation_cuda, RotationHandler,
                              OnStream()
                                  .Arg<AnyBuffer>()
                                  .Arg<ffi::BufferR3<ffi::F16>>()
                                  .Ret<ffi::BufferR3<ffi::BF16>>()
                                  .Attr<bool>("rotated"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_nearest_cuda, NearestHandler,
                              OnStream()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<bool>("dot")
                                  .Attr<float>("error"),
                              {ffi::Traits::kCmdBufferCompatible});

// A CUDA graph replays a kernel without its handler, so on a GPU these count too few.
extern "C" int64_t bitfold_calls(int op) { return 0 <= op && op < kOps ? calls[op].load() : 0; }

#pragma GCC visibility pop

}  // namespace bitfold::cuda

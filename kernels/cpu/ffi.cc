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

enum Op { kMatmul, kLookup, kAttention, kNearest, kOps };
std::atomic<int64_t> calls[kOps];

// Runs a handler's body on the named target.
template <typename Body>
ffi::Error Handle(Op op, std::string_view target, const Body& body) {
  return Guard([&] {
    const auto named = [&](const Kernels* kernels) { return kernels->name == target; };
    const auto found = std::find_if(Targets().begin(), Targets().end(), named);
    Require(found != Targets().end(), "this program was compiled for instructions this CPU lacks");
    body(**found);
    calls[op].fetch_add(1, std::memory_order_relaxed);
  });
}

// Operands: x, the runs' sizes if ragged, and for each result a weight and its first columns.
ffi::Error MatmulHandler(ffi::BufferR3<ffi::F32> x, ffi::RemainingArgs args,
                         ffi::RemainingRets results, std::string_view target, int32_t rounding,
                         bool ragged, ffi::Span<const int32_t> formats,
                         ffi::Span<const float> tables) {
  return Handle(kMatmul, target, [&](const Kernels& kernels) {
    Require(0 <= rounding && rounding <= int(Rounding::kWhole), "unknown rounding");
    const auto dims = x.dimensions();
    Activations in{x.typed_data(), dims[0] * dims[1], dims[2],
                   dims[0],        nullptr,           Rounding(rounding)};
    Operands operands(args);
    if (ragged) {
      const AnyBuffer sizes = operands.Next();
      Require(sizes.element_type() == DataType::S32, "sizes must be int32");
      in.batch = sizes.element_count();
      in.sizes = Data<int32_t>(sizes);
    }
    std::vector<Span> spans(results.size());
    for (size_t i = 0; i < spans.size(); ++i) {
      Span& span = spans[i];
      span.weight = ReadWeight(operands, formats, tables, i, in.depth);
      span.first = operands.Next<int32_t>(DataType::S32, {in.batch}, "first must be int32 [batch]");
      auto result = results.get<AnyBuffer>(i);
      Require(result.has_value() && (*result)->dimensions().size() == 3, "a result must be 3-D");
      span.count = (*result)->dimensions()[2];
      span.y = Data<float>(**result);
      Require(HasShape(**result, DataType::F32, {dims[0], dims[1], span.count}) &&
                  span.count <= span.weight.tiles * kTile,
              "a result does not fit the activations and the weight");
    }
    Require(operands.left() == 0, "too many operands");
    Matmul(kernels, in, spans);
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

void ReadMask(const AnyBuffer& mask, Attention& a) {
  const auto dims = mask.dimensions();
  Require(mask.element_type() == DataType::PRED && dims.size() == 4 && dims[3] == a.keys,
          "a mask must be boolean [batch, heads, queries, keys]");
  int64_t stride = a.keys;
  const auto step = [&](int64_t dim, int64_t whole) {
    Require(dim == 1 || dim == whole, "the mask does not broadcast");
    const int64_t before = stride;
    stride *= dim;
    return dim == 1 ? 0 : before;
  };
  a.mask = Data<uint8_t>(mask);
  a.mask_query = step(dims[2], a.queries);
  a.mask_head = step(dims[1], a.heads);
  a.mask_batch = step(dims[0], a.batch);
}

// Operands after k: v, the key ranges, perhaps a mask, and the scales of an int8 cache.
ffi::Error AttentionHandler(ffi::BufferR4<ffi::F32> q, AnyBuffer k, ffi::RemainingArgs args,
                            ffi::ResultBufferR4<ffi::F32> out, std::string_view target,
                            float scale) {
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
    a.scale = scale;
    Operands operands(args);
    a.v = operands.Next<void>(k.element_type(), {a.batch, a.keys, a.key_heads, a.size},
                              "values must be shaped and typed as keys");
    a.key_range = operands.Next<int32_t>(DataType::S32, {a.batch, a.queries, 2},
                                         "key ranges must be int32 [batch, queries, 2]");
    if (operands.left() % 2) ReadMask(operands.Next(), a);
    if (a.type == CacheType::kInt8) {
      for (const float** scales : {&a.key_scale, &a.value_scale}) {
        *scales = operands.Next<float>(DataType::F32, {a.batch, a.keys, a.key_heads},
                                       "scales must be float32 [batch, keys, key heads]");
      }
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
                                  .Attr<ffi::Span<const float>>("tables"));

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
                                  .Attr<float>("scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_nearest, NearestHandler,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<std::string_view>("target")
                                  .Attr<bool>("dot"));

extern "C" const char* bitfold_targets() {
  static const std::string names = [] {
    std::string joined;
    for (const Kernels* kernels : Targets()) joined += std::string(kernels->name) + " ";
    return joined;
  }();
  return names.c_str();
}

extern "C" int bitfold_threads() { return Threads(); }
extern "C" void bitfold_set_threads(int count) { SetThreads(count); }
extern "C" int64_t bitfold_calls(int op) { return 0 <= op && op < kOps ? calls[op].load() : 0; }

#pragma GCC visibility pop

}  // namespace bitfold

// Checks the operands of paged attention, on any device.
#pragma once

#include "operands.h"
#include "paged_attention.h"

namespace bitfold {

inline CacheType ToCacheType(DataType type) {
  if (type == DataType::F16) return CacheType::kF16;
  if (type == DataType::BF16) return CacheType::kBf16;
  if (type == DataType::S8) return CacheType::kInt8;
  Require(type == DataType::F32, "keys must be float32, float16, bfloat16 or int8");
  return CacheType::kF32;
}

// Reads the pool, and any arrays that codes need. If the step writes, they become the `results`.
template <typename Copy>
void ReadPool(const AnyBuffer& pool, Operands& operands, ffi::RemainingRets results,
              const Copy& copy, PagedAttention& step) {
  const auto writable = [&](size_t index, const AnyBuffer& old) {
    if (results.size() == 0) return old.untyped_data();
    auto result = results.get<AnyBuffer>(index);
    Require(result.has_value() && (*result)->size_bytes() == old.size_bytes(),
            "the new pool must be shaped as the old");
    void* data = (*result)->untyped_data();
    if (data != old.untyped_data()) copy(data, old.untyped_data(), old.size_bytes());
    return data;
  };
  const bool is_int4 = pool.element_type() == DataType::U8;
  step.type = is_int4 ? CacheType::kInt4 : ToCacheType(pool.element_type());
  Require(is_int4 ? pool.dimensions()[4] * 2 == step.size && step.size % 8 == 0
                  : pool.dimensions()[4] == step.size,
          "the pool's heads do not fit");
  step.pool = writable(0, pool);
  if (step.type != CacheType::kInt8 && !is_int4) return;
  const auto next = [&](size_t index, DataType type, int64_t length) {
    const AnyBuffer array = operands.Next();
    Require(array.element_type() == type &&
                int64_t(array.element_count()) == step.pages * step.key_heads * 2 * length,
            "the scales, shares or centres do not fit the pool");
    return writable(index, array);
  };
  step.scales = static_cast<float*>(next(1, DataType::F32, kPage));
  step.shares = static_cast<float*>(next(2, DataType::F32, kPage));
  step.centres = static_cast<uint16_t*>(next(3, DataType::U16, step.size));
}

// Operands after the pool: any scales, shares and centres, the sequences, the prompts' lengths, the
// positions, and then those that `optional` marks: k, v, cosines, sines, the two norms, sinks
// and a bias. `copy(to, from, bytes)` is called if the caller has not aliased the new pool with the
// old.
template <typename Copy>
PagedAttention ReadPagedAttention(ffi::BufferR3<ffi::F32> q, ffi::BufferR2<ffi::S32> table,
                                  AnyBuffer pool, ffi::RemainingArgs args,
                                  ffi::BufferR3<ffi::F32> out, ffi::RemainingRets new_pool,
                                  float scale, float epsilon, int32_t window, int32_t rotated_pairs,
                                  ffi::Span<const int32_t> optional, const Copy& copy) {
  const char* otherwise = "paged attention's operands do not fit";
  const auto dims = q.dimensions(), pool_dims = pool.dimensions();
  Require(pool_dims.size() == 5 && pool_dims[1] > 0 && dims[1] % pool_dims[1] == 0 &&
              pool_dims[2] == 2 && pool_dims[3] == kPage && out.dimensions() == dims &&
              optional.size() == 8,
          otherwise);
  PagedAttention step{};
  step.tokens = dims[0], step.heads = dims[1], step.size = dims[2];
  step.pages = pool_dims[0], step.key_heads = pool_dims[1];
  step.sequence_count = table.dimensions()[0], step.table_width = table.dimensions()[1];
  step.q = q.typed_data(), step.table = table.typed_data(), step.out = out.typed_data();
  step.scale = scale, step.epsilon = epsilon, step.window = window, step.pairs = rotated_pairs;
  Require(step.size <= kMaxHead && step.table_width <= INT32_MAX / kPage,
          "heads or the page table are too large");
  Require(window > 0 && 0 <= step.pairs && 2 * step.pairs <= step.size,
          "the window or the rotation is not valid");

  Operands operands(args);
  ReadPool(pool, operands, new_pool, copy, step);
  step.sequences = operands.Next<int32_t>(DataType::S32, {step.tokens}, otherwise);
  step.prompt_lengths = operands.Next<int32_t>(DataType::S32, {step.sequence_count}, otherwise);
  step.positions = operands.Next<int32_t>(DataType::S32, {step.tokens}, otherwise);
  const int32_t* is_given = optional.begin();
  const auto next = [&](std::initializer_list<int64_t> shape) {
    return *is_given++ ? operands.Next<float>(DataType::F32, shape, otherwise) : nullptr;
  };
  for (auto* x : {&step.k, &step.v}) *x = next({step.tokens, step.key_heads, step.size});
  for (auto* x : {&step.cos, &step.sin}) *x = next({step.tokens, step.pairs});
  for (auto* x : {&step.query_norm, &step.key_norm}) *x = next({step.size});
  step.sinks = next({step.heads});
  step.bias = next({step.tokens, step.heads, step.table_width * kPage});
  const bool writes = new_pool.size() > 0;
  Require(operands.left() == 0 && writes == bool(step.k) && writes == bool(step.v) &&
              (step.pairs == 0 || (step.cos && step.sin)),
          otherwise);
  return step;
}

}  // namespace bitfold

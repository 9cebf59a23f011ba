// What XLA's handlers share. Each checks its operands, and then launches kernels.
#pragma once

#include <atomic>

#include "../../operands.h"
#include "../ops.h"

namespace bitfold::cuda {

enum Op {
  kMatmul,
  kPrepare,
  kUnpack,
  kNearest,
  kLookup,
  kSample,
  kChooseExperts,
  kGroupPicks,
  kFeedback,
  kPagedAttention,
  kOps,
};
inline std::atomic<int64_t> calls[kOps];

template <typename Body>
ffi::Error Handle(Op op, const Body& body) {
  return Guard([&] { body(), ++calls[op]; });
}

// The kernels copy 16 bytes at a time. XLA aligns buffers, but could pass a slice of one.
inline bool AreAligned(std::initializer_list<const void*> pointers) {
  const auto is_aligned = [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; };
  return std::all_of(pointers.begin(), pointers.end(), is_aligned);
}

inline Float FloatOf(const AnyBuffer& x) {
  const DataType type = x.element_type();
  Require(type == DataType::BF16 || type == DataType::F16 || type == DataType::F32,
          "activations and results must be bfloat16, float16 or float32");
  return type == DataType::BF16  ? Float::kBfloat16
         : type == DataType::F16 ? Float::kFloat16
                                 : Float::kFloat32;
}

inline auto OnStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>(); }

}  // namespace bitfold::cuda

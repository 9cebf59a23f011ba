// Gives a handler's buffers an allocation each. XLA pads them, or carves them from one, which would
// hide from AddressSanitizer an access past their ends.
#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "device.h"
#include "xla/ffi/api/ffi.h"

namespace bitfold::cuda {

// A result starts as NaN, unless it takes over an operand's memory. Other operands must not change.
class Isolation {
 public:
  explicit Isolation(const XLA_FFI_CallFrame& frame) {
    if (frame.extension_start) return;  // XLA only asks for the handler's traits.
    for (int i = 0; i < frame.args.size; ++i) Redirect(frame.args.args[i], /*is_result=*/false);
    for (int i = 0; i < frame.rets.size; ++i) Redirect(frame.rets.rets[i], /*is_result=*/true);
  }

  ~Isolation() {
    for (const auto& [buffer, data] : redirected_) buffer->data = data;
    for (const auto& [original, copy] : copies_) {
      const auto [data, bytes] = original;
      if (copy.is_result) std::copy(copy.bytes.begin(), copy.bytes.end(), data);
      Expect(std::equal(data, data + bytes, copy.bytes.begin()), "a kernel has changed an operand");
    }
  }

 private:
  struct Copy {
    std::vector<uint8_t> bytes;
    bool is_result;
  };

  void Redirect(void* opaque, bool is_result) {
    auto* buffer = static_cast<XLA_FFI_Buffer*>(opaque);
    auto* data = static_cast<uint8_t*>(buffer->data);
    const size_t bytes = xla::ffi::AnyBuffer(buffer).size_bytes();
    if (!bytes) return;
    Copy& copy = copies_[{data, bytes}];
    if (!is_result && copy.bytes.empty()) copy.bytes.assign(data, data + bytes);
    copy.bytes.resize(bytes, 0xFF);
    copy.is_result = is_result;
    redirected_.emplace_back(buffer, data);
    buffer->data = copy.bytes.data();
  }

  std::map<std::pair<uint8_t*, size_t>, Copy> copies_;
  std::vector<std::pair<XLA_FFI_Buffer*, void*>> redirected_;
};

}  // namespace bitfold::cuda

#undef XLA_FFI_DEFINE_HANDLER_SYMBOL
#define XLA_FFI_DEFINE_HANDLER_SYMBOL(name, ...)             \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \
    XLA_FFI_DEFINE_HANDLER(handler, __VA_ARGS__);            \
    const bitfold::cuda::Isolation isolation(*frame);        \
    return (*handler)(frame);                                \
  }                                                          \
  static_assert(true, "A semicolon follows.")

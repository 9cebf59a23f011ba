// A handler whose kernel makes a chosen mistake, to show that the sanitizers would see one.
#pragma once

#include <string_view>

#include "handlers/handle.h"
#include "vectors.h"

namespace bitfold::cuda {

inline ffi::Error Misbehave(ffi::BufferR1<ffi::F32> input, ffi::ResultBufferR1<ffi::F32> output,
                            std::string_view fault) {
  const float* x = input.typed_data();
  float* y = output->typed_data();
  const int count = input.element_count();
  RunGrid({1, kWarp, 4 * count}, [&] {
    auto* shared = reinterpret_cast<float*>(Shared());
    Barrier();  // So that each thread has left its stack and come back.
    if (fault == "operand") y[0] = x[count];
    if (fault == "result") y[count] = x[0];
    if (fault == "shared") y[0] = shared[count];
    if (fault == "alignment") y[0] = Load<float, 4>(x + 1).at[0];
    if (fault == "change") const_cast<float*>(x)[0] = -1;
  });
  return ffi::Error::Success();
}

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_fault_cuda, Misbehave,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<ffi::BufferR1<ffi::F32>>()
                                  .Attr<std::string_view>("fault"));

#pragma GCC visibility pop

}  // namespace bitfold::cuda

// The handler of embedding lookups.
#pragma once

#include "../lookup.h"
#include "handle.h"

namespace bitfold::cuda {
namespace {

ffi::Error LookupHandler(Stream stream, ffi::Buffer<ffi::S32> ids, ffi::RemainingArgs args,
                         ffi::ResultBuffer<ffi::F32> out, ffi::Span<const int32_t> formats,
                         ffi::Span<const float> tables) {
  return Handle(kLookup, [&] {
    const Weight weight = ReadTable(ids, args, *out, formats, tables);
    Run(Lookup{weight, ids.typed_data(), out->typed_data(), int64_t(ids.element_count()),
               out->dimensions().back()},
        stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bitfold_lookup_cuda, LookupHandler,
                              OnStream()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const float>>("tables"),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace bitfold::cuda

// Fetches memory that will be needed next, at a pace that hides it behind the work at hand.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

constexpr int kCacheLine = 64;
constexpr int kIntoL2 = 2, kIntoL1 = 3;

// Holds an integer, not a pointer: it runs past the end of an array, which a prefetch may do.
class Prefetcher {
 public:
  Prefetcher(const void* base, int64_t offset, int64_t bytes_each_step)
      : at_(reinterpret_cast<uintptr_t>(base) + offset), step_(bytes_each_step) {}

  // Fetches the next bytes, which must number no more than `kMostBytes`.
  template <int kMostBytes, int kInto = kIntoL2>
  BITFOLD_INLINE void Step() {
    BITFOLD_UNROLL
    for (int i = 0; i < kMostBytes; i += kCacheLine) {
      if (i > 0 && i >= step_) break;
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + i), 0, kInto);
    }
    at_ += step_;
  }

  // Fetches the next bytes, which must number exactly `kBytes`.
  template <int kBytes, int kInto>
  BITFOLD_INLINE void StepExactly() {
    step_ = kBytes;
    Step<kBytes, kInto>();
  }

  // Fetches the next bytes, however many.
  BITFOLD_INLINE void Step() {
    int64_t i = 0;
    do __builtin_prefetch(reinterpret_cast<const void*>(at_ + i), 0, kIntoL2);
    while (__builtin_expect((i += kCacheLine) < step_, 0));
    at_ += step_;
  }

 private:
  uintptr_t at_;
  int64_t step_;
};

}  // namespace
}  // namespace bitfold

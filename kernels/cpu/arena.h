// Memory for the lists and rows of one call. A call of a few microseconds has no time for malloc.
#pragma once

#include <memory>
#include <vector>

#include "pool.h"

namespace bitfold {

// Hands out memory from the stack while that lasts, and then from the heap. All is freed at once.
class Arena {
 public:
  // The memory starts on a cache line.
  char* Take(int64_t bytes) {
    bytes = WholeLines(bytes);
    if (bytes > kBytes - used_) return overflow_.emplace_back(bytes).data();
    used_ += bytes;
    return memory_ + used_ - bytes;
  }

  template <typename T>
  struct Allocator {
    using value_type = T;
    Arena* arena;

    Allocator(Arena& from) : arena(&from) {}
    template <typename U>
    Allocator(const Allocator<U>& other) : arena(other.arena) {}

    T* allocate(size_t count) { return reinterpret_cast<T*>(arena->Take(count * sizeof(T))); }
    void deallocate(T*, size_t) {}
    bool operator==(const Allocator& other) const { return arena == other.arena; }
    bool operator!=(const Allocator& other) const { return arena != other.arena; }
  };

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr int64_t kBytes = 64;  // The sanitizer sees only overruns of whole allocations.
#else
  static constexpr int64_t kBytes = 32 << 10;
#endif
  int64_t used_ = 0;
  std::vector<Buffer> overflow_;
  alignas(64) char memory_[kBytes];
};

template <typename T>
using ArenaVector = std::vector<T, Arena::Allocator<T>>;

}  // namespace bitfold

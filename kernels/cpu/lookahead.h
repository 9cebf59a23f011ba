// Puts a worker's idle time to use. Between two matmuls the caller runs XLA's small operations
// alone, and memory, which bounds decoding, would sit idle. A model meets its weights in the same
// order every step, so the worker fetches what followed the last weight the time before, and
// then what followed that.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace bitfold {

// Starts to fetch memory that is needed soon, so that its cache misses overlap. The hardware finds
// the rest of a long array by itself. GCC drops a call that only prefetches, unless it is inlined.
[[gnu::always_inline]] inline void Prefetch(const void* start, int64_t bytes) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(start);
  const uintptr_t end = begin + std::min<int64_t>(bytes, 2048);
  for (uintptr_t line = begin & -64; line < end; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

class Lookahead {
 public:
  // The calling thread's, or null if it is not a worker.
  static thread_local Lookahead* current;

  // Announces work on `weight`. If that is news, the caller then lists what it will read.
  bool Begin(const void* weight);
  void WillRead(const void* base, int64_t offset, int64_t bytes);

  // Fetches a few cache lines, and returns whether there were any left.
  bool Step();

 private:
  // Integers, since the memory may have been freed. Prefetching it is harmless even then.
  struct Region {
    uintptr_t begin, end;
  };
  struct Reads {
    const void* weight = nullptr;
    std::array<Region, 8> regions;
    size_t count = 0, fetched = 0;  // Regions.
    int64_t bytes = 0;

    bool FetchSome();
  };

  const void* previous_ = nullptr;
  bool unfiled_ = false;
  Reads latest_, next_, after_next_;
  int64_t spare_bytes_ = 0;  // Of the cache, for `after_next_`.
  std::unordered_map<const void*, Reads> reads_after_;
};

}  // namespace bitfold

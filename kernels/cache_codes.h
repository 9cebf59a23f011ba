// The 8- and 4-bit KV caches, as bitfold/ops/backends/cache_codes.py defines them. Plain data only:
// see cpu/kernels.h.
#pragma once

#include <cstdint>

namespace bitfold {

// A byte for each size of level, from the smallest on. Code 8 + i has size i, and 7 - i its
// negative.
constexpr uint64_t kNibbleSizes = 0x7f604b3a2c1f1206;
constexpr int kNibbleSizeCount = 8;
// A byte for each level that is tried for a vector's root mean square.
constexpr uint64_t kNibbleDeviations = 0x262a2f3439;
constexpr int kNibbleTrials = 5;

}  // namespace bitfold

// Intel's tile instructions. GCC 12's own intrinsics do not tell it what memory they read, so it
// drops stores that they need.
#pragma once

#include "amx_config.h"
#include "vectors.h"

namespace bitfold {
namespace {

BITFOLD_INLINE void ConfigureTiles(const TileConfig& config) {
  asm volatile("ldtilecfg %0" : : "m"(config));
}

BITFOLD_INLINE void ReleaseTiles() { asm volatile("tilerelease"); }

template <int kTo>
BITFOLD_INLINE void ZeroTile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

template <int kTo>
BITFOLD_INLINE void LoadTile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kFrom>
BITFOLD_INLINE void StoreTile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kFrom) : "memory");
}

// sums [m, n] += rows [m, 4 * k] times columns [k, n, 4], both of signed bytes.
template <int kSums, int kRows, int kColumns>
BITFOLD_INLINE void AddTileProduct() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kRows), "i"(kColumns));
}

}  // namespace
}  // namespace bitfold

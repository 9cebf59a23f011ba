// Finds the largest of many numbers, one after another. Ties go to the lowest index.
#pragma once

#include <cmath>
#include <cstdint>

#include "ranked.h"
#include "vectors.h"

namespace bitfold::cuda {

BITFOLD_DEVICE Ranked BeforeAll() { return {INFINITY, -1}; }
BITFOLD_DEVICE Ranked AfterAll() { return {-INFINITY, INT32_MAX}; }

BITFOLD_DEVICE bool Precedes(Ranked a, Ranked b) {
  return a.value > b.value || (a.value == b.value && a.index < b.index);
}

BITFOLD_DEVICE Ranked FirstOf(Ranked a, Ranked b) { return Precedes(b, a) ? b : a; }

// Needs every lane of the warp, and gives each the result.
BITFOLD_DEVICE Ranked WarpFirst(Ranked own) {
  BITFOLD_UNROLL
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    const int partner = Lane() ^ mask;
    own = FirstOf(own, {FromPartner(own.value, mask), FromLane(own.index, partner)});
  }
  return own;
}

}  // namespace bitfold::cuda

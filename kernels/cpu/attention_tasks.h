// How plain and paged attention cut their work into tasks.
#pragma once

#include <algorithm>

#include "ops.h"

namespace bitfold {

constexpr double kSerialWork = 30'000;  // Multiply-adds that are not worth sharing.

// Under a causal mask late tiles cost the most, so they alternate with early ones.
constexpr int64_t TileInTurn(int64_t turn, int64_t tiles) {
  return turn % 2 ? turn / 2 : tiles - 1 - turn / 2;
}

// Cuts the keys of one query where pages end. The parts depend on those keys alone, so the query's
// result is the same in any batch and with any number of threads.
class KeyParts {
 public:
  explicit KeyParts(Interval keys)
      : keys_(keys),
        origin_(keys.begin / kPage * kPage),
        step_(std::max(kMinPages, CeilDiv(keys.end - origin_, kMaxParts * kPage)) * kPage) {}

  int64_t count() const { return CeilDiv(keys_.end - origin_, step_); }

  Interval operator[](int64_t part) const {
    const int64_t begin = origin_ + part * step_;
    return {std::max(begin, keys_.begin), std::min(begin + step_, keys_.end)};
  }

 private:
  static constexpr int64_t kMinPages = 2;

  Interval keys_;
  int64_t origin_, step_;
};

}  // namespace bitfold

// How plain and paged attention cut their work into tasks.
#pragma once

#include <algorithm>

#include "ops.h"
#include "pool.h"

namespace bitfold {

constexpr double kSerialWork = 30'000;  // Multiply-adds that are not worth sharing.

// Cuts into blocks the tiles of (query, head) pairs that share a key head. A block converts keys
// and values once, so blocks are as large as L2 and an even share for each thread allow.
class TileBlocks {
 public:
  // There are `key_heads` such sets of tiles, in all sequences.
  TileBlocks(const Kernels& kernels, int64_t pairs, int64_t size, int64_t key_heads)
      : tiles_(CeilDiv(pairs, kernels.query_tile)) {
    const int64_t threads = Threads(), most = CeilDiv(kMaxNumbers, size * kernels.query_tile);
    count_ = std::max(CeilDiv(tiles_, most), CeilDiv(2 * threads - 1, key_heads));
    while (count_ * key_heads < kManyTasks * threads && count_ * key_heads % threads) ++count_;
    count_ = std::min(count_, tiles_);
  }

  int64_t count() const { return count_; }
  int64_t most_tiles() const { return CeilDiv(tiles_, count_); }

  // Under a causal mask late blocks cost the most, so they alternate with early ones.
  Interval operator[](int64_t turn) const {
    const int64_t block = turn % 2 ? turn / 2 : count_ - 1 - turn / 2;
    return {tiles_ * block / count_, tiles_ * (block + 1) / count_};
  }

 private:
  static constexpr int64_t kMaxNumbers = 1 << 15;  // In a block's queries.
  static constexpr int64_t kManyTasks = 8;         // For a thread. One more then hardly matters.

  int64_t tiles_, count_;
};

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

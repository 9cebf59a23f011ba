// Finds a run of keys, and fetches what attention for many queries will need next. The rows lie too
// far apart for the hardware to foresee, and a burst of prefetches would stall the products.
#pragma once

#include "cache.h"
#include "prefetch.h"

namespace bitfold {
namespace {

// A bit for each of the first keys of a run.
BITFOLD_INLINE uint64_t Ones(int count) { return count < 64 ? (uint64_t(1) << count) - 1 : ~0ull; }

// Where the keys of a run lie. It has one page or two.
class RunSlots {
 public:
  RunSlots(const Attention& a, int64_t batch, int64_t key_head, int64_t key, int count)
      : step_(SlotStep(a)) {
    const uint64_t keys = Ones(Max<int64_t>(0, Min<int64_t>(count, a.keys - key)));
    for (int i = 0; i < count; i += kPage) {
      of_page_[i / kPage] = SlotOf(a, batch, key + i, key_head);
      if (of_page_[i / kPage] >= 0) present_ |= keys & Ones(kPage) << i;
    }
  }

  int64_t operator[](unsigned key) const { return of_page_[key / kPage] + key % kPage * step_; }
  int64_t step() const { return step_; }
  uint64_t present() const { return present_; }  // A bit for each key that exists.

 private:
  int64_t step_, of_page_[2];
  uint64_t present_ = 0;
};

// While some tiles fold in the run from `key` on, fetches the next run. During the first run it
// also fetches where their results will go, and during the last the next key head's operands.
class Ahead {
 public:
  // All runs together cover `keys`. Each tile takes about so many `steps`.
  Ahead(const Attention& a, int64_t batch, int64_t key_head, Interval keys, int64_t key, int run,
        int tiles, int steps)
      : a_(a),
        is_first_(key == keys.begin),
        head_follows_(key + run >= keys.end && !a.table && key_head + 1 < a.key_heads),
        next_(a, batch, key_head + head_follows_, head_follows_ ? keys.begin : key + run, run),
        keys_(next_.present()),
        steps_(steps),
        keys_each_(Share(__builtin_popcountll(keys_), tiles * steps)) {
    WithCacheType(a.type, [&](auto element) { key_bytes_ = a.size * sizeof element; });
    if (a.type == CacheType::kInt4) key_bytes_ /= 2;
  }

  // Takes the offset of each pair's query and result.
  void StartTile(const int64_t* offsets, int pairs) {
    if (!is_first_ && !head_follows_) return;
    offsets_ = offsets, pairs_ = pairs, pairs_each_ = Share(pairs, steps_);
    next_head_ = a_.heads / a_.key_heads * a_.size;
  }

  BITFOLD_INLINE void Step() {
    for (int n = keys_each_; keys_ && n > 0; --n, keys_ &= keys_ - 1) {
      const int64_t offset = next_[__builtin_ctzll(keys_)] * key_bytes_;
      Prefetcher(a_.k, offset, key_bytes_).Step(), Prefetcher(a_.v, offset, key_bytes_).Step();
    }
    for (int n = pairs_each_; pairs_ && n > 0; --n, --pairs_, ++offsets_) {
      const int64_t bytes = a_.size * sizeof(float);
      if (is_first_) Prefetcher(a_.out + *offsets_, 0, bytes).Step();
      if (head_follows_) Prefetcher(a_.q + *offsets_ + next_head_, 0, bytes).Step();
    }
  }

 private:
  static int Share(int count, int steps) { return (count + steps - 1) / steps; }

  const Attention& a_;
  const bool is_first_, head_follows_;
  const RunSlots next_;
  uint64_t keys_;  // A bit for each that is still to fetch.
  const int steps_, keys_each_;
  int pairs_ = 0, pairs_each_ = 0;
  const int64_t* offsets_ = nullptr;
  int64_t key_bytes_ = 0, next_head_ = 0;
};

}  // namespace
}  // namespace bitfold

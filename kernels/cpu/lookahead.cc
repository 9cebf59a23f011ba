#include "lookahead.h"

#include <algorithm>

namespace bitfold {
namespace {

constexpr int64_t kMostBytes = 512 << 10;  // What an L2 cache can hold until it is wanted.
constexpr size_t kMostWeights = 8192;
constexpr int kCacheLine = 64, kLinesInStep = 16, kIntoL2 = 2;

}  // namespace

thread_local Lookahead* Lookahead::current = nullptr;

bool Lookahead::Begin(const void* weight) {
  if (weight == latest_) return false;
  previous_ = latest_, latest_ = weight;
  latest_reads_.count = latest_reads_.bytes = 0;
  return unfiled_ = true;
}

void Lookahead::WillRead(const void* base, int64_t offset, int64_t bytes) {
  Reads& reads = latest_reads_;
  bytes = std::min(bytes, kMostBytes - reads.bytes);
  if (bytes <= 0 || reads.count == reads.regions.size()) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(base) + offset;
  reads.regions[reads.count++] = {begin, begin + bytes};
  reads.bytes += bytes;
}

bool Lookahead::Step() {
  if (unfiled_) {  // Only now, so as not to delay the work itself.
    if (reads_after_.size() > kMostWeights) reads_after_.clear();
    reads_after_[previous_] = latest_reads_;
    upcoming_ = reads_after_[latest_];
    next_region_ = 0, unfiled_ = false;
  }
  if (next_region_ == upcoming_.count) return false;
  Region& region = upcoming_.regions[next_region_];
  for (int line = 0; line < kLinesInStep; ++line, region.begin += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(region.begin), 0, kIntoL2);
  }
  next_region_ += region.begin >= region.end;
  return true;
}

}  // namespace bitfold

#include "lookahead.h"

#include <algorithm>

namespace bitfold {
namespace {

constexpr int64_t kMostBytes = 512 << 10;  // What an L2 cache can hold until it is wanted.
constexpr size_t kMostWeights = 8192;
constexpr int kCacheLine = 64, kLinesInStep = 24, kIntoL2 = 2;

}  // namespace

thread_local Lookahead* Lookahead::current = nullptr;

bool Lookahead::Begin(const void* weight) {
  if (weight == latest_.weight) return false;
  previous_ = latest_.weight, latest_.weight = weight;
  latest_.count = latest_.bytes = 0;
  return unfiled_ = true;
}

void Lookahead::WillRead(const void* base, int64_t offset, int64_t bytes) {
  Reads& reads = latest_;
  bytes = std::min(bytes, kMostBytes - reads.bytes);
  if (bytes <= 0 || reads.count == reads.regions.size()) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(base) + offset;
  reads.regions[reads.count++] = {begin, begin + bytes};
  reads.bytes += bytes;
}

bool Lookahead::Step() {
  if (unfiled_) {  // Only now, so as not to delay the work itself.
    if (reads_after_.size() > kMostWeights) reads_after_.clear();
    reads_after_[previous_] = latest_;
    next_ = next_.weight == latest_.weight ? after_next_ : reads_after_[latest_.weight];
    after_next_ = next_.weight ? reads_after_[next_.weight] : Reads{};
    spare_bytes_ = kMostBytes - next_.bytes, unfiled_ = false;
  }
  if (next_.FetchSome()) return true;
  spare_bytes_ -= kLinesInStep * kCacheLine;
  return spare_bytes_ > 0 && after_next_.FetchSome();
}

bool Lookahead::Reads::FetchSome() {
  if (fetched == count) return false;
  Region& region = regions[fetched];
  for (int line = 0; line < kLinesInStep; ++line, region.begin += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(region.begin), 0, kIntoL2);
  }
  fetched += region.begin >= region.end;
  return true;
}

}  // namespace bitfold

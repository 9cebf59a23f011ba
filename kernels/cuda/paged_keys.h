// Where a warp finds one key head's part of a page: in the pool, or in a copy in shared memory.
#pragma once

#include "flash.h"

namespace bitfold::cuda {

struct KeyRange {
  int first, last;  // Positions. Both are in the range.
};

// A slot that no row sees may hold NaN, which a weight of 0 would not cancel. So it reads as the
// nearest one that some row does see. Likewise, features past a head's end repeat its last.
template <CacheType kType>
class PoolPage {
  static constexpr int kBytes = Cached<kType>::kBytes;

 public:
  // The slice of the values starts at feature `slice_start`.
  BITFOLD_DEVICE PoolPage(const PagedStep& s, int page, int key_head, KeyRange seen,
                          int slice_start)
      : seen_(seen), size_(s.size), slice_start_(slice_start) {
    const int64_t slot = (page * s.key_heads + key_head) * 2 * kPage;
    keys_ = static_cast<const uint8_t*>(s.pool) + slot * size_ * kBytes;
    scales_ = Cached<kType>::kHasScales ? s.scales + slot : nullptr;
  }

  // The address of `count` features.
  BITFOLD_DEVICE const uint8_t* Key(int position, int feature, int count = kLaneFeatures) const {
    return keys_ + (Slot(position) * size_ + Least(feature, size_ - count)) * kBytes;
  }

  BITFOLD_DEVICE const uint8_t* Value(int position, int feature, int count = kLaneFeatures) const {
    return Key(position, slice_start_ + feature, count) + kPage * size_ * kBytes;
  }

  // The key's scale. The value's is `kPage` further.
  BITFOLD_DEVICE const float* Scales(int position) const { return scales_ + Slot(position); }

 private:
  BITFOLD_DEVICE int Slot(int position) const {
    return uint32_t(position < seen_.first ? seen_.first : Least(position, seen_.last)) % kPage;
  }

  const uint8_t* keys_;
  const float* scales_;
  KeyRange seen_;
  int size_, slice_start_;
};

// Whole keys, and one slice of the values. The gaps between rows keep loads from sharing banks.
template <CacheType kType, int kSlice>
class StagedPage {
  static constexpr int kBytes = Cached<kType>::kBytes;
  static constexpr int kKeyGap = kBytes == 4 ? 16 : 32 * kBytes;
  static constexpr int kValueStride = kSlice * kBytes + 16;

 public:
  // Keys have `slices * kSlice` features.
  static int Bytes(int slices) {
    return kPage * (slices * kSlice * kBytes + kKeyGap + kValueStride);
  }

  // `source` is the page that starts at position `first`.
  BITFOLD_DEVICE StagedPage(const PoolPage<kType>& source, int first, uint8_t* memory, int slices)
      : source_(source), first_(first), features_(slices * kSlice), memory_(memory) {}

  // The thread block, of `kThreads`, starts to copy the page. Rows that are not aligned to 16
  // bytes are copied at once, by elements.
  template <int kThreads>
  BITFOLD_DEVICE void Fill(bool is_aligned) const {
    if (is_aligned) {
      CopyRows<kThreads, 16 / kBytes>(
          [](uint8_t* to, const uint8_t* from) { StartCopy(to, from); });
    } else {
      CopyRows<kThreads, 1>([](uint8_t* to, const uint8_t* from) {
        *reinterpret_cast<Vector<uint8_t, kBytes>*>(to) = Load<uint8_t, kBytes>(from);
      });
    }
  }

  BITFOLD_DEVICE uint8_t* Key(int position, int feature) const {
    return memory_ + (position - first_) * (features_ * kBytes + kKeyGap) + feature * kBytes;
  }

  BITFOLD_DEVICE uint8_t* Value(int position, int feature) const {
    return Key(first_ + kPage, feature) + (position - first_) * kValueStride;
  }

  BITFOLD_DEVICE const float* Scales(int position) const { return source_.Scales(position); }

 private:
  template <int kThreads, int kCount, typename Copy>
  BITFOLD_DEVICE void CopyRows(const Copy& copy) const {
    constexpr int kRowThreads = kThreads / kPage, kStride = kRowThreads * kCount;
    const int position = first_ + ThreadIndex() / kRowThreads;
    const int start = ThreadIndex() % kRowThreads * kCount;
    BITFOLD_NO_UNROLL
    for (int feature = start; feature < features_; feature += kStride) {
      copy(Key(position, feature), source_.Key(position, feature, kCount));
      if (feature >= kSlice) continue;
      copy(Value(position, feature), source_.Value(position, feature, kCount));
    }
  }

  const PoolPage<kType> source_;
  const int first_, features_;
  uint8_t* const memory_;
};

}  // namespace bitfold::cuda

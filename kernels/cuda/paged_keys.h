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
  static constexpr int kBits = Cached<kType>::kBits;

 public:
  // The slice of the values starts at feature `slice_start`.
  BITFOLD_DEVICE PoolPage(const PagedStep& s, int page, int key_head, KeyRange seen,
                          int slice_start)
      : seen_(seen), size_(s.size), slice_start_(slice_start) {
    const int64_t slot = (page * s.key_heads + key_head) * 2 * kPage;
    keys_ = static_cast<const uint8_t*>(s.pool) + slot * size_ * kBits / 8;
    if (Cached<kType>::kHasCodes) {
      scales_ = s.scales + slot, shares_ = s.shares + slot;
      centres_ = s.centres + slot / kPage * size_;
    }
  }

  // The address of `count` features.
  BITFOLD_DEVICE const uint8_t* Key(int position, int feature, int count = kLaneFeatures) const {
    return keys_ + (Slot(position) * size_ + Least(feature, size_ - count)) * kBits / 8;
  }

  BITFOLD_DEVICE const uint8_t* Value(int position, int feature, int count = kLaneFeatures) const {
    return Key(position, slice_start_ + feature, count) + kPage * size_ * kBits / 8;
  }

  BITFOLD_DEVICE const PoolPage& InPool() const { return *this; }

  // The key's scale and share. The value's are `kPage` further.
  BITFOLD_DEVICE const float* Scales(int position) const { return scales_ + Slot(position); }
  BITFOLD_DEVICE const float* Shares(int position) const { return shares_ + Slot(position); }

  // Each gives a lane's features, as pairs of bfloat16.
  BITFOLD_DEVICE Vector<uint32_t, 4> KeyCentre(int feature) const { return Centre(0, feature); }
  BITFOLD_DEVICE Vector<uint32_t, 4> ValueCentre(int feature) const {
    return Centre(size_, slice_start_ + feature);
  }

 private:
  BITFOLD_DEVICE Vector<uint32_t, 4> Centre(int start, int feature) const {
    const uint16_t* from = centres_ + start;
    if (size_ % kLaneFeatures == 0)
      return Load<uint32_t, 4>(from + Least(feature, size_ - kLaneFeatures));
    Vector<uint32_t, 4> pairs = {};
    BITFOLD_UNROLL
    for (int i = 0; i < kLaneFeatures; ++i) {
      pairs.at[i / 2] |= uint32_t(from[Least(feature + i, size_ - 1)]) << i % 2 * 16;
    }
    return pairs;
  }

  BITFOLD_DEVICE int Slot(int position) const {
    return uint32_t(position < seen_.first ? seen_.first : Least(position, seen_.last)) % kPage;
  }

  const uint8_t* keys_;
  const float *scales_ = nullptr, *shares_ = nullptr;
  const uint16_t* centres_ = nullptr;
  KeyRange seen_;
  int size_, slice_start_;
};

// Whole keys, and one slice of the values. The gaps between rows keep loads from sharing banks.
template <CacheType kType, int kSlice>
class StagedPage {
  static constexpr int kBits = Cached<kType>::kBits;
  static constexpr int kKeyGap = kBits == 32 ? 16 : 4 * kBits;
  static constexpr int kValueStride = kSlice * kBits / 8 + 16;

 public:
  // Keys have `slices * kSlice` features.
  static int Bytes(int slices) {
    return kPage * (slices * kSlice * kBits / 8 + kKeyGap + kValueStride);
  }

  // `source` is the page that starts at position `first`.
  BITFOLD_DEVICE StagedPage(const PoolPage<kType>& source, int first, uint8_t* memory, int slices)
      : source_(source), first_(first), features_(slices * kSlice), memory_(memory) {}

  // The thread block, of `kThreads`, starts to copy the page. Rows that are not aligned to 16
  // bytes are copied at once, by elements.
  template <int kThreads>
  BITFOLD_DEVICE void Fill(bool is_aligned) const {
    if (is_aligned) {
      CopyRows<kThreads, 128 / kBits>(
          [](uint8_t* to, const uint8_t* from) { StartCopy(to, from); });
    } else {
      constexpr int kBytes = (kBits + 7) / 8;
      CopyRows<kThreads, 8 * kBytes / kBits>([](uint8_t* to, const uint8_t* from) {
        *reinterpret_cast<Vector<uint8_t, kBytes>*>(to) = Load<uint8_t, kBytes>(from);
      });
    }
  }

  BITFOLD_DEVICE uint8_t* Key(int position, int feature) const {
    return memory_ + (position - first_) * (features_ * kBits / 8 + kKeyGap) + feature * kBits / 8;
  }

  BITFOLD_DEVICE uint8_t* Value(int position, int feature) const {
    return Key(first_ + kPage, feature) + (position - first_) * kValueStride;
  }

  BITFOLD_DEVICE const PoolPage<kType>& InPool() const { return source_; }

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

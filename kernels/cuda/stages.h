// Fills a stage of shared memory with the weights and activations of one of a matmul's steps.
//
// What is left unfilled reaches only sums that are never stored.
#pragma once

#include "plan.h"
#include "rotation.h"

namespace bitfold::cuda {

// A warp's places in a stage: its slots, and its split's activations in the first row.
struct Stage {
  uint8_t *slots, *x;
};

template <Codes kCodes>
BITFOLD_DEVICE Stage StageAt(const Plan& plan, const Part& part, int index) {
  const int stage_bytes = kAllSlotBytes<kCodes> + plan.rows * plan.row_bytes;
  uint8_t* start = Shared() + kTableBytes + index * stage_bytes;
  return {start + part.warp * kStepBlocks * kSlotBytes<kCodes>,
          start + kAllSlotBytes<kCodes> + part.split * kStepBlocks * kBlockBytes};
}

// Follows a warp through its blocks, and says where its share of a group ends.
class GroupCounter {
 public:
  BITFOLD_DEVICE GroupCounter(const Weight& w, const Part& part)
      : size_(Least(w.group_blocks, w.blocks)),
        blocks_left_(part.blocks),
        group_left_(size_ - part.first_block % size_) {}

  BITFOLD_DEVICE bool IsDone() const { return blocks_left_ == 0; }

  // Passes a block, and returns whether it was the last of a group.
  BITFOLD_DEVICE bool Pass() {
    --blocks_left_, --group_left_;
    if (blocks_left_ && group_left_) return false;
    group_left_ = size_;
    return true;
  }

 private:
  int size_, blocks_left_, group_left_;
};

// Copies a warp's strip of a weight, a step at a time. Tiles past its end repeat its last one.
template <Codes kCodes>
class WeightCopier {
 public:
  BITFOLD_DEVICE WeightCopier(const Weight& w, const Part& part)
      : counter_(w, part), bits_(BitsOf<kCodes>(w)), has_zeros_(w.zeros) {
    const int lane = ThreadIndex() % kWarp, g = lane / 4;
    const auto tile = [&](int which) {
      return Least(part.tile + 2 * part.strip + which, w.tiles - 1);
    };
    const int64_t word = (tile(g / 4) * w.blocks + part.first_block) * bits_ + lane % 4;
    codes_ = w.codes + word * kTile + 4 * (g % 4);

    // The first lanes bring the scales, and the next the zero points: [group][tile][column].
    const bool has_scales = lane < kScaleBytes / 16;
    const auto* array = has_scales ? static_cast<const uint8_t*>(w.scales) : w.zeros;
    const int chunk = has_scales ? lane : lane - kScaleBytes / 16;
    const int width = has_scales ? w.scale_bytes : 1 + w.float_zeros;
    const int groups_at_once = 1 + w.half_groups, later = chunk / width / 2;
    offset_ = (part.first_block / int(w.group_blocks) * groups_at_once + later) * width * kTile;
    stride_ = groups_at_once * width * kTile, last_offset_ = (w.groups - 1) * width * kTile;
    if (array && later < groups_at_once) {
      extras_ = array + (tile(chunk / width % 2) * w.groups * width + chunk % width) * kTile;
    }
  }

  BITFOLD_DEVICE void StartNext(const Stage& stage) {
    const int lane = ThreadIndex() % kWarp;
    BITFOLD_UNROLL
    for (int i = 0; i < kStepBlocks; ++i, codes_ += bits_ * kTile) {
      if (counter_.IsDone()) break;
      uint8_t* slot = stage.slots + i * kSlotBytes<kCodes> + 16 * lane;
      if (lane % 4 < bits_) StartCopy(slot, codes_);
      if (lane % 4 + 4 < bits_) StartCopy(slot + kQuadBytes, codes_ + 4 * kTile);
      const bool ends_group = counter_.Pass();
      if (extras_ && (has_zeros_ || ends_group)) {
        StartCopy(slot + kCodeBytes<kCodes>, extras_ + Least(offset_, last_offset_));
      }
      if (ends_group) offset_ += stride_;
    }
  }

 private:
  GroupCounter counter_;
  const uint32_t* codes_;
  const uint8_t* extras_ = nullptr;
  int bits_, offset_, stride_, last_offset_;
  bool has_zeros_;
};

// Copies activations that are ready for the tensor cores. The warps of a split share the rows.
template <int kRows>
class ActivationCopier {
 public:
  BITFOLD_DEVICE ActivationCopier(const Product& p, const Plan& plan, const Part& part) {
    const int lane = ThreadIndex() % kWarp, chunk = lane % kChunks;
    const int row = kRowsAtOnce * part.strip + lane / kChunks;
    const int rows_apart = kRowsAtOnce * kWarps / plan.splits;
    x_ = static_cast<const uint16_t*>(p.x) + (part.row + row) * p.width +
         part.first_block * kBlock + 8 * chunk;
    copies_ = (part.rows - row + rows_apart - 1) / rows_apart;
    channels_left_ = part.blocks * kBlock - 8 * chunk;
    offset_ = row * plan.row_bytes + 16 * chunk;
    from_stride_ = rows_apart * p.width, to_stride_ = rows_apart * plan.row_bytes;
  }

  BITFOLD_DEVICE void StartNext(const Stage& stage) {
    BITFOLD_UNROLL
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      if (i >= copies_ || channels_left_ <= 0) break;
      StartCopy(stage.x + offset_ + i * to_stride_, x_ + i * from_stride_);
    }
    x_ += kStepBlocks * kBlock, channels_left_ -= kStepBlocks * kBlock;
  }

 private:
  static constexpr int kChunks = kStepBlocks * kBlockBytes / 16, kRowsAtOnce = kWarp / kChunks;
  const uint16_t* x_;
  int copies_, channels_left_, offset_, from_stride_, to_stride_;
};

// Scales, rotates and rounds a few rows of raw activations on their way. Other work can go between
// `Read` and `Write`, while the loads are under way.
class RawActivations {
 public:
  BITFOLD_DEVICE RawActivations(const Weight& w, const Plan& plan, const Part& part)
      : matrix_(w.gains ? part.first / kTile / w.matrix_tiles : 0), stride_(kWarps / plan.splits) {}

  BITFOLD_DEVICE void Read(const Product& p, const Part& part, int step) {
    const int block = part.first_block + step * kStepBlocks;
    rows_ = step * kStepBlocks < part.blocks ? part.rows : 0;
    rotated_ = p.weight.rotated && block * kBlock + kRotatedBlock <= p.width;
    BITFOLD_UNROLL
    for (int i = 0; i < kMostRawRows; ++i) {
      const int row = part.strip + i * stride_;
      if (row >= rows_) break;
      if (i == 0) gains_ = ReadGains(p.weight.gains, matrix_, block * kBlock, p.width);
      x_[i] = ReadPiece(p.x, p.x_type, part.row + row, block * kBlock, p.width);
    }
  }

  BITFOLD_DEVICE void Write(const Product& p, const Plan& plan, const Part& part,
                            const Stage& stage) const {
    BITFOLD_UNROLL
    for (int i = 0; i < kMostRawRows; ++i) {
      const int row = part.strip + i * stride_;
      if (row >= rows_) break;
      const Piece y = InStoredBasis(x_[i], p.x_type, gains_, rotated_);
      auto* to = reinterpret_cast<uint16_t*>(stage.x + row * plan.row_bytes);
      to[ThreadIndex() % kWarp] = y.bits[0], to[kWarp + ThreadIndex() % kWarp] = y.bits[1];
    }
  }

 private:
  int matrix_, stride_, rows_ = 0;
  bool rotated_ = false;
  Piece gains_ = {}, x_[kMostRawRows] = {};
};

}  // namespace bitfold::cuda

// Divides a matmul among thread blocks and warps, and lays out their shared memory.
//
// A thread block serves one of the siblings, and each of its warps a strip of 32 columns. Where
// there are too few strips to fill the GPU, several warps split one strip's depth.
#pragma once

#include <algorithm>

#include "unpack.h"

namespace bitfold::cuda {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kStrip = 2 * kTile;
constexpr int kStepBlocks = kRotatedBlock / kBlock;  // That a warp multiplies between two barriers.
constexpr int kFewRows = 16, kMostRows = 64;
constexpr int kBlockBytes = 2 * kBlock;  // Of one row of activations.
constexpr int kTableBytes = 2 * kTableLevels;
constexpr int kSumPitch = kStrip + 4;  // In floats. The padding avoids bank conflicts.

// Shared memory holds a table of levels, and then stages: each has its slots, and then its rows.
// The stages fit in the least that a GPU has, 99 KiB.
template <Codes kCodes>
constexpr int kStages = kCodes == Codes::kNibbles ? 4 : 3;
template <Codes kCodes>
constexpr int kCodeBytes = kCodes == Codes::kNibbles ? kQuadBytes : 2 * kQuadBytes;
template <Codes kCodes>
constexpr int kSlotBytes = kCodeBytes<kCodes> + kScaleBytes + kZeroBytes;
template <Codes kCodes>
constexpr int kAllSlotBytes = kWarps * kStepBlocks * kSlotBytes<kCodes>;

struct Plan {
  int rows;    // For a thread block, a multiple of 8.
  int splits;  // 1, 2, 4 or 8.
  int steps;   // That each split takes.
  int row_parts, column_parts, row_bytes;
  int first_parts[kMostSiblings];  // Where each sibling's columns start.
  Codes codes[kMostSiblings];
};

// The share of one thread block, and within it of one warp.
struct Part {
  int64_t row, first;  // The first of x and y, and the entry's first column.
  int64_t tile;        // The thread block's first.
  int sibling, rows, warp, strip, split;
  int first_block, blocks;
};

BITFOLD_DEVICE Part Locate(const Matmul& m, const Plan& plan) {
  // Neighbouring thread blocks take the same columns, and so find them in the L2 cache.
  const int row_part = BlockIndex() % plan.row_parts, rest = BlockIndex() / plan.row_parts;
  const int column_part = rest % plan.column_parts, entry = rest / plan.column_parts;
  const int64_t begin = m.bounds ? Clamp(m.bounds[entry], 0, m.rows) : entry * m.rows;
  const int64_t end = m.bounds ? Clamp(m.bounds[entry + 1], 0, m.rows) : begin + m.rows;
  // From one lane, so that the compiler knows that a warp's branches do not diverge.
  const int warp = FromLane(ThreadIndex() / kWarp, 0), strips = kWarps / plan.splits;
  Part part;
  part.sibling = m.siblings - 1;
  while (column_part < plan.first_parts[part.sibling]) --part.sibling;
  const Product& p = m.products[part.sibling];
  part.row = begin + int64_t(row_part) * plan.rows;
  part.rows = Clamp(end - part.row, 0, plan.rows);
  part.first = Clamp(p.first[entry], 0, p.weight.tiles * kTile - p.count);
  part.tile =
      part.first / kTile + int64_t(column_part - plan.first_parts[part.sibling]) * strips * 2;
  part.warp = warp;
  part.strip = warp / plan.splits;
  part.split = warp % plan.splits;
  part.first_block = part.split * plan.steps * kStepBlocks;
  part.blocks = Clamp(p.weight.blocks - part.first_block, 0, plan.steps * kStepBlocks);
  return part;
}

inline Plan WithSplits(const Matmul& m, Plan plan, int splits) {
  plan.splits = splits;
  plan.steps = CeilDiv(m.depth, splits * kStepBlocks * kBlock);
  plan.column_parts = 0;
  for (int i = 0; i < m.siblings; ++i) {
    plan.first_parts[i] = plan.column_parts;
    // A span that starts inside a tile reaches further.
    plan.column_parts += CeilDiv(m.products[i].count + kTile - 1, kWarps / splits * kStrip);
  }
  plan.row_bytes = splits * kStepBlocks * kBlockBytes + 32;  // Four rows then cover the banks.
  return plan;
}

template <Codes kCodes>
int SharedBytes(const Plan& plan) {
  return kTableBytes + kStages<kCodes> * (kAllSlotBytes<kCodes> + plan.rows * plan.row_bytes);
}

inline Grid GridOf(const Matmul& m, const Plan& plan) {
  int shared_bytes = kWarps * plan.rows * kSumPitch * sizeof(float);  // For the sums, at the end.
  for (int i = 0; i < m.siblings; ++i) {
    const bool is_narrow = plan.codes[i] == Codes::kNibbles;
    shared_bytes = std::max(shared_bytes, is_narrow ? SharedBytes<Codes::kNibbles>(plan)
                                                    : SharedBytes<Codes::kBytes>(plan));
  }
  return {m.entries * plan.row_parts * plan.column_parts, kThreads, shared_bytes};
}

inline Plan MakePlan(const Matmul& m, const Limits& limits) {
  Plan plan{};
  for (int i = 0; i < m.siblings; ++i) plan.codes[i] = CodesOf(m.products[i].weight);
  plan.rows = std::min<int64_t>(kMostRows, CeilDiv(m.rows, 8) * 8);
  plan.row_parts = CeilDiv(m.rows, plan.rows);
  plan = WithSplits(m, plan, 1);
  while (plan.splits < kWarps && plan.steps > 1 &&
         2 * GridOf(m, plan).blocks < 3 * limits.processors) {
    const Plan finer = WithSplits(m, plan, 2 * plan.splits);
    if (GridOf(m, finer).shared_bytes > limits.shared_bytes) break;
    plan = finer;
  }
  return plan;
}

}  // namespace bitfold::cuda

// Multiplies half-precision activations by packed weights, on the tensor cores.
//
// The weights are the tensor cores' tall operand, so that 8 rows fill an instruction. Levels are
// exact in half precision, and each block's sum is scaled in float32. A warp takes a strip of 32
// columns. Where there are too few strips to fill the GPU, several warps split one strip's depth.
#include <algorithm>

#include "unpack.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kStrip = 2 * kTile;
constexpr int kStepBlocks = 2;  // That a warp multiplies between two barriers.
constexpr int kFewRows = 16, kMostRows = 64;
constexpr int kBlockBytes = 2 * kBlock;  // Of one row of activations.
constexpr int kSumPitch = kStrip + 4;    // In floats. The padding avoids bank conflicts.

struct Plan {
  int rows;    // For a thread block, a multiple of 8.
  int splits;  // 1, 2, 4 or 8.
  int row_parts, column_parts;
  int stages, code_bytes, slot_bytes, row_bytes, stage_bytes;
  uint64_t group_ratio;  // block * group_ratio >> 32 is its group, with no division.
  Table table;
  float unit;
};

// The share of one thread block, and within it of one warp.
struct Part {
  int64_t row, first;  // The first of x and y, and the entry's first column.
  int64_t tile;        // The block's first.
  int rows, strip, split;
};

BITFOLD_DEVICE Part Locate(const Matmul& m, const Plan& plan) {
  // Neighbouring blocks take the same columns, and so find them in the L2 cache.
  const int row_part = BlockIndex() % plan.row_parts, rest = BlockIndex() / plan.row_parts;
  const int column_part = rest % plan.column_parts, entry = rest / plan.column_parts;
  const int64_t begin = m.bounds ? Clamp(m.bounds[entry], 0, m.rows) : entry * m.rows;
  const int64_t end = m.bounds ? Clamp(m.bounds[entry + 1], 0, m.rows) : begin + m.rows;
  const int warp = ThreadIndex() / kWarp, strips = kWarps / plan.splits;
  Part part;
  part.row = begin + int64_t(row_part) * plan.rows;
  part.rows = Clamp(end - part.row, 0, plan.rows);
  part.first = Clamp(m.first[entry], 0, m.weight.tiles * kTile - m.count);
  part.tile = part.first / kTile + int64_t(column_part) * strips * 2;
  part.strip = warp / plan.splits;
  part.split = warp % plan.splits;
  return part;
}

// Copies a step's weights and activations into a stage of shared memory. Tiles past the weight's
// end repeat its last one, and what is not copied reaches only sums that are never stored.
class Loader {
 public:
  BITFOLD_DEVICE Loader(const Matmul& m, const Plan& plan, const Part& part) {
    const Weight& w = m.weight;
    const int lane = ThreadIndex() % kWarp, g = lane / 4;
    const auto tile = [&](int which) {
      return Least(part.tile + 2 * part.strip + which, w.tiles - 1);
    };
    codes_ = w.codes + (tile(g / 4) * w.blocks * w.bits + lane % 4) * kTile + 4 * (g % 4);
    // The first four lanes bring the scales, and the next two the zero points.
    const auto* scales = static_cast<const uint8_t*>(w.scales);
    if (lane < 4 && w.scale_type == Scales::kFloat16) {
      extra_pitch_ = 2 * kTile;
      extras_ = scales + tile(lane / 2) * w.groups * extra_pitch_ + lane % 2 * kTile;
    } else if (lane < (w.scale_type == Scales::kE4M3 ? 4 : 2)) {
      extras_ = scales + tile(lane % 2) * w.groups * kTile;
      later_groups_ = lane / 2;
    } else if (w.zeros && lane / 2 == 2) {
      extras_ = w.zeros + tile(lane % 2) * w.groups * kTile;
    }
  }

  BITFOLD_DEVICE void Start(const Matmul& m, const Plan& plan, const Part& part, int step,
                            uint8_t* stage) const {
    const Weight& w = m.weight;
    const int lane = ThreadIndex() % kWarp, warp = ThreadIndex() / kWarp, blocks = w.blocks;
    const int step_blocks = plan.splits * kStepBlocks, start = step * step_blocks;
    BITFOLD_UNROLL
    for (int i = 0; i < kStepBlocks; ++i) {
      const int block = start + part.split * kStepBlocks + i;
      if (block >= blocks) break;
      uint8_t* slot = stage + (warp * kStepBlocks + i) * plan.slot_bytes + 16 * lane;
      const uint32_t* words = codes_ + block * w.bits * kTile;
      if (lane % 4 < w.bits) StartCopy(slot, words);
      if (lane % 4 + 4 < w.bits) StartCopy(slot + kQuadBytes, words + 4 * kTile);
      const int group =
          Least(int(block * plan.group_ratio >> 32) + later_groups_, int(w.groups) - 1);
      if (extras_) StartCopy(slot + plan.code_bytes, extras_ + group * extra_pitch_);
    }

    const int chunks = step_blocks * kBlockBytes / 16, shift = LowestBit(chunks);
    const int chunk = ThreadIndex() & (chunks - 1);
    if (start + chunk * 16 / kBlockBytes < blocks) {
      uint8_t* to = stage + kWarps * kStepBlocks * plan.slot_bytes + 16 * chunk;
      const uint16_t* from = m.x + start * kBlock + 8 * chunk;
      for (int row = ThreadIndex() >> shift; row < part.rows; row += kThreads >> shift) {
        StartCopy(to + row * plan.row_bytes, from + (part.row + row) * blocks * kBlock);
      }
    }
    EndCopyGroup();
  }

 private:
  const uint32_t* codes_;
  const uint8_t* extras_ = nullptr;
  int extra_pitch_ = kTile, later_groups_ = 0;
};

// For each 8 rows and pair of the lane's columns, the sums of the rows 2t and 2t + 1.
template <int kRows>
using Sums = float[kRows / 8][2][4];

// Adds the halves `kFrom` to `kTo` of a block, whose activations start at `x` for this lane.
template <Half kType, int kRows, int kFrom, int kTo>
BITFOLD_DEVICE void Accumulate(const Fragments& a, const float (&scales)[4], const uint8_t* x,
                               int row_bytes, int rows, Sums<kRows>& sums) {
  BITFOLD_UNROLL
  for (int tile = 0; tile < kRows / 8; ++tile) {
    if (8 * tile >= rows) break;
    float partial[2][4] = {};
    BITFOLD_UNROLL
    for (int half = kFrom; half <= kTo; ++half) {
      const auto b = Load<uint32_t, 2>(x + 8 * tile * row_bytes + half * kBlockBytes / 2);
      MultiplyTiles<kType>(partial[0], a[half][0], b.at[0], b.at[1]);
      MultiplyTiles<kType>(partial[1], a[half][1], b.at[0], b.at[1]);
    }
    BITFOLD_UNROLL
    for (int i = 0; i < 8; ++i) sums[tile][i / 4][i % 4] += scales[i / 2] * partial[i / 4][i % 4];
  }
}

template <Half kType, Codes kCodes, int kRows>
BITFOLD_DEVICE void MultiplyBlock(const Weight& w, const Plan& plan, const uint8_t* slot,
                                  const uint8_t* x, int rows, Sums<kRows>& sums) {
  const int lane = ThreadIndex() % kWarp, g = lane / 4;
  const uint8_t* extras = slot + plan.code_bytes;
  Fragments a;
  float scales[4];
  if constexpr (kCodes == Codes::kTable) {
    UnpackLevels(slot, lane, plan.table, a);
    UnpackScales(extras, g, w.scale_type, 0, scales);
    if (w.scale_type == Scales::kE4M3) {
      Accumulate<kType, kRows, 0, 0>(a, scales, x, plan.row_bytes, rows, sums);
      UnpackScales(extras, g, Scales::kE4M3, 1, scales);
      return Accumulate<kType, kRows, 1, 1>(a, scales, x, plan.row_bytes, rows, sums);
    }
  } else {
    const uint32_t middle = 0x01010101u << (w.bits - 1);
    const uint32_t zeros = w.zeros ? Load<uint32_t, 1>(extras + kScaleBytes + 4 * g).at[0] : middle;
    UnpackIntegers<kType, kCodes>(slot, lane, w.bits, zeros, a);
    UnpackScales(extras, g, Scales::kFloat16, 0, scales);
  }
  Accumulate<kType, kRows, 0, 1>(a, scales, x, plan.row_bytes, rows, sums);
}

// Adds up the warps that split a strip, always in the same order, and writes whole rows.
template <int kRows>
BITFOLD_DEVICE void Store(const Matmul& m, const Plan& plan, const Part& part,
                          const Sums<kRows>& sums) {
  const int lane = ThreadIndex() % kWarp, warp_floats = plan.rows * kSumPitch;
  float* all = reinterpret_cast<float*>(Shared());
  float* own = all + ThreadIndex() / kWarp * warp_floats + 4 * (lane / 4);
  BITFOLD_UNROLL
  for (int i = 0; i < kRows / 4; ++i) {
    const int tile = i / 2, odd = i % 2, row = 8 * tile + 2 * (lane % 4) + odd;
    if (row >= part.rows) continue;
    *reinterpret_cast<Vector<float, 4>*>(own + row * kSumPitch) = {
        sums[tile][0][odd], sums[tile][0][2 + odd], sums[tile][1][odd], sums[tile][1][2 + odd]};
  }
  Barrier();

  const int64_t column = part.tile * kTile + part.strip * kStrip + lane;
  if (column < part.first || column >= part.first + m.count) return;
  const Weight& w = m.weight;
  const float scale = w.matrix_scales ? w.matrix_scales[column / kTile / w.matrix_tiles] : 1;
  const float* strip = all + part.strip * plan.splits * warp_floats + lane;
  for (int row = part.split; row < part.rows; row += plan.splits) {
    float total = 0;
    for (int i = 0; i < plan.splits; ++i) total += strip[i * warp_floats + row * kSumPitch];
    m.y[(part.row + row) * m.count + column - part.first] = total * (plan.unit * scale);
  }
}

template <Half kType, Codes kCodes, int kRows>
BITFOLD_KERNEL(kThreads, 2)
Multiply(Matmul m, Plan plan) {
  const Part part = Locate(m, plan);
  if (part.rows == 0 || part.tile * kTile >= part.first + m.count) return;
  const Loader loader(m, plan, part);
  const int lane = ThreadIndex() % kWarp, warp = ThreadIndex() / kWarp, blocks = m.weight.blocks;
  const int slot_offset = warp * kStepBlocks * plan.slot_bytes;
  const int x_offset = kWarps * kStepBlocks * plan.slot_bytes + lane / 4 * plan.row_bytes +
                       part.split * kStepBlocks * kBlockBytes + 8 * (lane % 4);

  int filling = 0, reading = 0;  // Stages.
  for (; filling < plan.stages - 1; ++filling) {
    loader.Start(m, plan, part, filling, Shared() + filling * plan.stage_bytes);
  }
  Sums<kRows> sums = {};
  for (int step = 0; step * plan.splits * kStepBlocks < blocks; ++step) {
    plan.stages == 4 ? WaitForCopies<2>() : WaitForCopies<1>();
    Barrier();  // This step's copies have all arrived, and nobody reads the last one's stage.
    loader.Start(m, plan, part, step + plan.stages - 1, Shared() + filling * plan.stage_bytes);
    const uint8_t* stage = Shared() + reading * plan.stage_bytes;
    BITFOLD_UNROLL
    for (int i = 0; i < kStepBlocks; ++i) {
      if ((step * plan.splits + part.split) * kStepBlocks + i >= blocks) break;
      const uint8_t* slot = stage + slot_offset + i * plan.slot_bytes;
      const uint8_t* x = stage + x_offset + i * kBlockBytes;
      MultiplyBlock<kType, kCodes, kRows>(m.weight, plan, slot, x, part.rows, sums);
    }
    filling = reading;
    reading = reading + 1 == plan.stages ? 0 : reading + 1;
  }
  Barrier();  // The sums take the place of the stages.
  Store<kRows>(m, plan, part, sums);
}

Plan WithSplits(const Matmul& m, Plan plan, int splits) {
  plan.splits = splits;
  // A span that starts inside a tile reaches further.
  plan.column_parts = CeilDiv(m.count + kTile - 1, kWarps / splits * kStrip);
  plan.row_bytes = splits * kStepBlocks * kBlockBytes + 32;  // Four rows then cover the banks.
  plan.stage_bytes = kWarps * kStepBlocks * plan.slot_bytes + plan.rows * plan.row_bytes;
  return plan;
}

Grid GridOf(const Matmul& m, const Plan& plan) {
  const int sum_bytes = kWarps * plan.rows * kSumPitch * sizeof(float);
  const int shared_bytes = std::max(plan.stages * plan.stage_bytes, sum_bytes);
  return {m.entries * plan.row_parts * plan.column_parts, kThreads, shared_bytes};
}

Plan MakePlan(const Matmul& m, const Limits& limits) {
  const Weight& w = m.weight;
  Plan plan{};
  plan.rows = std::min<int64_t>(kMostRows, CeilDiv(m.rows, 8) * 8);
  plan.row_parts = CeilDiv(m.rows, plan.rows);
  plan.stages = w.bits > 4 ? 3 : 4;  // So that the least shared memory, 99 KiB, holds them.
  plan.code_bytes = CeilDiv(w.bits, 4) * kQuadBytes;
  plan.slot_bytes = plan.code_bytes + kScaleBytes + kZeroBytes;
  const int64_t groups_per_block = w.scale_type == Scales::kE4M3 ? 2 : 1;
  plan.group_ratio = CeilDiv(groups_per_block << 32, std::min(w.group_blocks, w.blocks));
  plan.unit = m.whole_levels ? w.unit : 1;
  for (int code = 0; code < 16; ++code) {
    const uint32_t level = ToHalf(m.type, m.whole_levels ? w.level_bytes[code] : w.levels[code]);
    plan.table.low[code / 4] |= (level & 0xFF) << 8 * (code % 4);
    plan.table.high[code / 4] |= (level >> 8) << 8 * (code % 4);
  }

  plan = WithSplits(m, plan, 1);
  while (plan.splits < kWarps && 2 * GridOf(m, plan).blocks < 3 * limits.processors) {
    const Plan finer = WithSplits(m, plan, 2 * plan.splits);
    const bool has_work = finer.splits * kStepBlocks <= w.blocks;
    if (!has_work || GridOf(m, finer).shared_bytes > limits.shared_bytes) break;
    plan = finer;
  }
  return plan;
}

template <Half kType, int kRows>
auto KernelFor(const Weight& w) {
  if (w.level_type == Levels::kTable) return Multiply<kType, Codes::kTable, kRows>;
  if (w.bits == 4) return Multiply<kType, Codes::kNibbles, kRows>;
  if (w.bits == 8) return Multiply<kType, Codes::kBytes, kRows>;
  return Multiply<kType, Codes::kPlanes, kRows>;
}

template <Half kType>
auto KernelFor(const Weight& w, int rows) {
  return rows <= kFewRows ? KernelFor<kType, kFewRows>(w) : KernelFor<kType, kMostRows>(w);
}

}  // namespace

void Run(const Matmul& m, Stream stream) {
  if (m.entries == 0 || m.rows == 0 || m.count == 0) return;
  const Plan plan = MakePlan(m, DeviceLimits());
  const auto kernel = m.type == Half::kFloat16 ? KernelFor<Half::kFloat16>(m.weight, plan.rows)
                                               : KernelFor<Half::kBfloat16>(m.weight, plan.rows);
  Launch(kernel, GridOf(m, plan), stream, m, plan);
}

}  // namespace bitfold::cuda

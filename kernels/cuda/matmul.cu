// Multiplies activations by a few packed weights in one launch, on the tensor cores.
//
// The weights are the tensor cores' tall operand, so that 8 rows fill an instruction. They are
// multiplied as bare levels in half precision, and each group's sum is scaled in float32.
#include "stages.h"

namespace bitfold::cuda {
namespace {

// For each 8 rows and pair of the lane's columns, the sums of the rows 2t and 2t + 1.
template <int kRows>
struct Sums {
  float group[kRows / 8][2][4];  // Of levels, since the last rescaling.
  float total[kRows / 8][2][4];
};

template <int kRows>
BITFOLD_DEVICE void Rescale(const float (&scales)[4], int rows, Sums<kRows>& sums) {
  BITFOLD_UNROLL
  for (int tile = 0; tile < kRows / 8; ++tile) {
    if (tile > 0 && 8 * tile >= rows) break;
    BITFOLD_UNROLL
    for (int i = 0; i < 8; ++i) {
      sums.total[tile][i / 4][i % 4] += scales[i / 2] * sums.group[tile][i / 4][i % 4];
      sums.group[tile][i / 4][i % 4] = 0;
    }
  }
}

// Adds the products of the `i`th block in a stage.
template <Float kType, Codes kCodes, int kRows>
BITFOLD_DEVICE void MultiplyBlock(const Weight& w, const Plan& plan, const Part& part,
                                  const Stage& stage, int i, bool ends_group, Sums<kRows>& sums) {
  const int lane = ThreadIndex() % kWarp;
  const uint8_t* slot = stage.slots + i * kSlotBytes<kCodes>;
  const uint8_t* stored_scales = slot + kCodeBytes<kCodes>;
  const uint8_t* x = stage.x + lane / 4 * plan.row_bytes + i * kBlockBytes;
  Fragments a;
  if constexpr (kCodes == Codes::kLookup) {
    LookUpLevels(w, slot, reinterpret_cast<const uint16_t*>(Shared()), a);
  } else {
    UnpackIntegers<kType, kCodes>(w, slot, stored_scales + kScaleBytes, a);
  }
  const bool half_groups = kCodes != Codes::kNibbles && kCodes != Codes::kBytes && w.half_groups;
  BITFOLD_UNROLL
  for (int half = 0; half < 2; ++half) {
    BITFOLD_UNROLL
    for (int tile = 0; tile < kRows / 8; ++tile) {
      if (tile > 0 && 8 * tile >= part.rows) break;
      const int offset = 8 * tile * plan.row_bytes + half * kBlockBytes / 2 + 8 * (lane % 4);
      const auto b = Load<uint32_t, 2>(x + offset);
      MultiplyTiles<kType>(sums.group[tile][0], a[half][0], b.at[0], b.at[1]);
      MultiplyTiles<kType>(sums.group[tile][1], a[half][1], b.at[0], b.at[1]);
    }
    if (half == 0 ? half_groups : ends_group) {
      float scales[4];
      UnpackScales(stored_scales, kCodes == Codes::kLookup ? w.scale_type : Scales::kFloat16,
                   half_groups ? half : 0, scales);
      Rescale(scales, part.rows, sums);
    }
  }
}

// Runs all steps, with the next ones' operands on their way.
template <Float kType, Codes kCodes, int kRows>
BITFOLD_DEVICE void MultiplyStrip(const Matmul& m, const Plan& plan, const Part& part,
                                  Sums<kRows>& sums) {
  const Product& p = m.products[part.sibling];
  constexpr bool kRaw = kRows == kMostRawRows;  // That size serves nothing else.
  constexpr int kAhead = kStages<kCodes> - 1;
  WeightCopier<kCodes> weights(p.weight, part);
  ActivationCopier<kRows> activations(p, plan, part);
  RawActivations raw(p.weight, plan, part);
  const auto start_copies = [&](const Stage& stage) {
    weights.StartNext(stage);
    if (!kRaw) activations.StartNext(stage);
    EndCopyGroup();
  };

  for (int step = 0; step < kAhead; ++step) start_copies(StageAt<kCodes>(plan, part, step));
  for (int step = 0; kRaw && step < kAhead; ++step) {
    raw.Read(p, part, step);
    raw.Write(p, plan, part, StageAt<kCodes>(plan, part, step));
  }
  if constexpr (kCodes == Codes::kLookup) {
    static_assert(kTableLevels == kThreads);
    const float level = LevelAt(p.weight, ThreadIndex(), m.whole_levels);
    reinterpret_cast<uint16_t*>(Shared())[ThreadIndex()] = ToHalf(kType, level);
  }

  GroupCounter counter(p.weight, part);
  Stage filling = StageAt<kCodes>(plan, part, kAhead);
  for (int step = 0, index = 0; step < plan.steps;
       ++step, index = index == kAhead ? 0 : index + 1) {
    WaitForCopies<kAhead - 1>();
    Barrier();  // This step's operands have all arrived, and nobody reads the last one's stage.
    start_copies(filling);
    if (kRaw) raw.Read(p, part, step + kAhead);
    const Stage reading = StageAt<kCodes>(plan, part, index);
    BITFOLD_UNROLL
    for (int i = 0; i < kStepBlocks; ++i) {
      if (counter.IsDone()) break;
      MultiplyBlock<kType, kCodes>(p.weight, plan, part, reading, i, counter.Pass(), sums);
    }
    if (kRaw) raw.Write(p, plan, part, filling);
    filling = reading;
  }
}

// Adds up the warps that split a strip, always in the same order, and writes whole rows.
template <int kRows>
BITFOLD_DEVICE void Store(const Matmul& m, const Plan& plan, const Part& part,
                          const Sums<kRows>& sums) {
  const int lane = ThreadIndex() % kWarp, warp_floats = plan.rows * kSumPitch;
  float* all = reinterpret_cast<float*>(Shared());
  float* own = all + part.warp * warp_floats + 4 * (lane / 4);
  BITFOLD_UNROLL
  for (int i = 0; i < kRows / 4; ++i) {
    const int odd = i % 2, row = i / 2 * 8 + 2 * (lane % 4) + odd;
    if (row >= part.rows) continue;
    const auto& pairs = sums.total[i / 2];
    *reinterpret_cast<Vector<float, 4>*>(own + row * kSumPitch) = {
        pairs[0][odd], pairs[0][2 + odd], pairs[1][odd], pairs[1][2 + odd]};
  }
  Barrier();

  const Product& p = m.products[part.sibling];
  const Weight& w = p.weight;
  const int64_t column = part.tile * kTile + part.strip * kStrip + lane;
  if (column < part.first || column >= part.first + p.count) return;
  const float scale = (m.whole_levels ? w.unit : 1) *
                      (w.matrix_scales ? w.matrix_scales[column / kTile / w.matrix_tiles] : 1);
  const float* strip = all + part.strip * plan.splits * warp_floats + lane;
  for (int row = part.split; row < part.rows; row += plan.splits) {
    float total = 0;
    for (int i = 0; i < plan.splits; ++i) total += strip[i * warp_floats + row * kSumPitch];
    const int64_t at = (part.row + row) * p.count + column - part.first;
    if (p.y_type == Float::kFloat32) {
      static_cast<float*>(p.y)[at] = total * scale;
    } else {
      static_cast<uint16_t*>(p.y)[at] = ToHalf(p.y_type, total * scale);
    }
  }
}

// With many rows, the sums take the registers that a second thread block would need.
template <Float kType, int kRows>
BITFOLD_KERNEL(kThreads, kRows <= kFewRows ? 2 : 1)
Multiply(BITFOLD_ARGUMENT Matmul m, BITFOLD_ARGUMENT Plan plan) {
  const Part part = Locate(m, plan);
  const Product& p = m.products[part.sibling];
  if (part.rows == 0 || part.tile * kTile >= part.first + p.count) return;
  Sums<kRows> sums = {};
  const Codes codes = plan.codes[part.sibling];
  if (codes == Codes::kNibbles) {
    MultiplyStrip<kType, Codes::kNibbles>(m, plan, part, sums);
  } else if (codes == Codes::kBytes) {
    MultiplyStrip<kType, Codes::kBytes>(m, plan, part, sums);
  } else if (codes == Codes::kPlanes) {
    MultiplyStrip<kType, Codes::kPlanes>(m, plan, part, sums);
  } else {
    MultiplyStrip<kType, Codes::kLookup>(m, plan, part, sums);
  }
  Barrier();  // The sums take the place of the stages.
  Store(m, plan, part, sums);
}

template <Float kType>
auto KernelFor(int rows) {
  return rows <= kFewRows ? Multiply<kType, kFewRows> : Multiply<kType, kMostRows>;
}

}  // namespace

void Run(const Matmul& m, Stream stream) {
  if (m.entries == 0 || m.rows == 0) return;
  const Plan plan = MakePlan(m, DeviceLimits());
  const auto kernel = m.is_raw                    ? Multiply<Float::kBfloat16, kMostRawRows>
                      : m.type == Float::kFloat16 ? KernelFor<Float::kFloat16>(plan.rows)
                                                  : KernelFor<Float::kBfloat16>(plan.rows);
  Launch(kernel, GridOf(m, plan), stream, m, plan);
}

}  // namespace bitfold::cuda

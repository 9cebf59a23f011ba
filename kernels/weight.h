// A packed weight, as the kernels of every device read it. Plain data only: see cpu/kernels.h.
#pragma once

#include <cstdint>

namespace bitfold {

constexpr int kBlock = 32;  // Codes that are packed, and activations that are rounded, together.
constexpr int kTile = 16;   // Columns that are interleaved in memory.
constexpr int kRotatedBlock = 64;  // Channels that a rotation mixes.
constexpr int kNarrowTableBits = 6;
constexpr int kMaxLevels = 64;

// A trellis's levels are integers of this width.
template <int kCodeBits>
constexpr int kTrellisLevelBits = kCodeBits < 5 ? 6 : 7;

enum class Levels { kIntegers, kTable, kE4M3, kTrellis };  // A table's codes are 4 bits wide.
enum class Scales { kFloat16, kE8M0, kE4M3 };

// A stack of packed matrices, seen as one run of tiles. bitfold/formats/layout.py has the layout.
struct Weight {
  const uint32_t* codes;       // [tiles, blocks, bits, kTile]
  const void* scales;          // [tiles, groups, kTile]
  const uint8_t* zeros;        // [tiles, groups, kTile], or null.
  const uint16_t* gains;       // float16 [matrices, depth], or null.
  const float* matrix_scales;  // [matrices], with E4M3 scales only.
  int64_t tiles, matrix_tiles, blocks, groups, group_blocks;
  int bits, scale_bytes;
  bool rotated;
  bool float_zeros;  // The zero points are float16, not bytes.
  bool half_groups;  // A group is half a block, as in nvfp4 and int6/g16.
  Levels level_type;
  Scales scale_type;
  float levels[16];        // A table's levels...
  int8_t level_bytes[16];  // ...and round(level / unit).
  bool narrow_table;       // Those all fit in kNarrowTableBits.
  float unit;
  // Indexed by the code, with its path bit XORed with that of two columns earlier. If the previous
  // column's path bit is set, the level has an odd place, and its index is `odd_levels` further on.
  int8_t trellis_levels[kMaxLevels];
  int odd_levels;
};

}  // namespace bitfold

// Chooses a weight's codec, and fills its table. This runs on the host.
#include <algorithm>
#include <cstring>

#include "levels.h"

namespace bitfold::cuda {
namespace {

Codec CodecOf(const Weight& w) {
  switch (w.level_type) {
    case Levels::kIntegers:
      if (w.half_groups) return Codec::kInt6Halves;
      return Codec(int(w.zeros ? Codec::kInt2Zeros : Codec::kInt2) + w.bits - 2);
    case Levels::kTrellis:
      return Codec(int(Codec::kTrellis2) + w.bits - 2);
    case Levels::kTable:
      return Codec(int(Codec::kTable) + int(w.scale_type));
    default:
      throw std::invalid_argument("the int8 tensor cores cannot multiply 8-bit floats");
  }
}

Table TableOf(const Weight& w) {
  int8_t bytes[sizeof(Table::words)] = {};
  if (w.level_type == Levels::kTable) std::copy_n(w.level_bytes, 16, bytes);
  if (w.level_type == Levels::kTrellis) {
    std::copy_n(w.trellis_levels, sizeof bytes, bytes);
    if (w.bits == 2) std::copy_n(w.trellis_levels + w.odd_levels, 4, bytes + 4);
    for (int8_t& level : bytes) level = w.bits >= 4 ? ~level & 127 : level;
  }
  Table table;
  std::memcpy(table.words, bytes, sizeof bytes);
  return table;
}

}  // namespace

Matrix MatrixOf(const Weight& w) {
  Matrix m{};
  m.codes = reinterpret_cast<const uint8_t*>(w.codes);
  m.scales = static_cast<const uint8_t*>(w.scales), m.zeros = w.zeros;
  m.gains = w.gains, m.matrix_scales = w.matrix_scales;
  m.tiles = w.tiles, m.matrix_tiles = w.matrix_tiles, m.groups = w.groups;
  m.blocks = w.blocks, m.chunks = CeilDiv(w.blocks, kChunkBlocks);
  m.group_reciprocal = CeilDiv(int64_t(1) << 31, std::min(w.group_blocks, w.blocks));
  m.has_long_groups = !w.half_groups && (w.groups == 1 || w.group_blocks % (kChunkBlocks / 2) == 0);
  m.codec = CodecOf(w), m.table = TableOf(w);
  m.rotated = w.rotated, m.float_zeros = w.float_zeros;
  m.is_interleaved = w.level_type != Levels::kIntegers;
  m.unit = w.unit / (1 << ShiftOf(w.level_type, w.bits));
  return m;
}

}  // namespace bitfold::cuda

// The operand of LDTILECFG, which gives the shapes of AMX's eight tile registers.
#pragma once

#include <cstdint>

namespace bitfold {

struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(TileConfig) == 64);

}  // namespace bitfold

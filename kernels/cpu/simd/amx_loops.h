// Plain loops that stand in for amx_instructions.h, so that the AMX path is tested on any CPU. They
// trap where Intel's manual has an instruction fault.
#pragma once

#include "amx_config.h"

namespace bitfold {
namespace {

struct TileRegister {
  int rows, row_bytes;  // Are 0 unless it is configured.
  int8_t bytes[16][64];
};
thread_local TileRegister tile_registers[8];

inline void TrapUnless(bool is_valid) {
  if (!is_valid) __builtin_trap();
}

inline TileRegister& Configured(int number) {
  TrapUnless(tile_registers[number].rows > 0 && tile_registers[number].row_bytes % 4 == 0);
  return tile_registers[number];
}

inline void ConfigureTiles(const TileConfig& config) {
  TrapUnless(config.palette == 1 && config.start_row == 0);
  for (const uint8_t byte : config.reserved) TrapUnless(byte == 0);
  for (int i = 0; i < 16; ++i) {
    const int rows = config.rows[i], row_bytes = config.row_bytes[i];
    TrapUnless(rows <= (i < 8 ? 16 : 0) && row_bytes <= 64 && !rows == !row_bytes);
    if (i < 8) tile_registers[i] = {rows, row_bytes, {}};
  }
}

inline void ReleaseTiles() { ConfigureTiles({}); }

inline void Zero(TileRegister& to) { to = {to.rows, to.row_bytes, {}}; }

inline void LoadRows(TileRegister& to, const char* from, int64_t stride) {
  for (int r = 0; r < to.rows; ++r) __builtin_memcpy(to.bytes[r], from + r * stride, to.row_bytes);
}

inline void StoreRows(const TileRegister& from, char* to, int64_t stride) {
  for (int r = 0; r < from.rows; ++r)
    __builtin_memcpy(to + r * stride, from.bytes[r], from.row_bytes);
}

__attribute__((noinline)) void AddProduct(TileRegister& sums, const TileRegister& rows,
                                          const TileRegister& columns) {
  TrapUnless(sums.rows == rows.rows && sums.row_bytes == columns.row_bytes &&
             rows.row_bytes == 4 * columns.rows);
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.row_bytes; n += 4) {
      uint32_t sum;
      __builtin_memcpy(&sum, sums.bytes[m] + n, 4);
      for (int k = 0; k < rows.row_bytes; ++k)
        sum += rows.bytes[m][k] * columns.bytes[k / 4][n + k % 4];
      __builtin_memcpy(sums.bytes[m] + n, &sum, 4);
    }
  }
}

template <int kTo>
void ZeroTile() {
  Zero(Configured(kTo));
}

template <int kTo>
void LoadTile(const void* from, int64_t stride) {
  LoadRows(Configured(kTo), static_cast<const char*>(from), stride);
}

template <int kFrom>
void StoreTile(void* to, int64_t stride) {
  StoreRows(Configured(kFrom), static_cast<char*>(to), stride);
}

template <int kSums, int kRows, int kColumns>
void AddTileProduct() {
  static_assert(kSums != kRows && kSums != kColumns && kRows != kColumns);
  AddProduct(Configured(kSums), Configured(kRows), Configured(kColumns));
}

}  // namespace
}  // namespace bitfold

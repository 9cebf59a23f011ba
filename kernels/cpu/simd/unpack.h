// Reads codes and scales out of a packed weight.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

// Returns codes 4 * quad to 4 * quad + 3 of one block, a byte each. `word_at(i)` gives the block's
// word `i`: a vector of columns, or a uint32_t for one.
template <int kBits, typename WordAt>
BITFOLD_INLINE auto UnpackQuad(WordAt word_at, int quad) {
  decltype(word_at(0)) codes{};
  int low = 0;
  BITFOLD_UNROLL
  for (int width = 8; width > 0; width /= 2) {
    if (!(kBits & width)) continue;
    const auto word = word_at(low + quad % width);
    const int shift = quad / width * width - low;
    const uint32_t mask = ((1u << width) - 1) * 0x01010101u << low;
    codes |= (shift >= 0 ? word >> shift : word << -shift) & mask;
    low += width;
  }
  return codes;
}

// The scales of a vector of columns, from entry `index` of the weight's scales.
BITFOLD_INLINE F32 LoadScales(const Weight& w, int64_t index, Scales type) {
  if (type == Scales::kFloat16) return LoadHalves(static_cast<const uint16_t*>(w.scales) + index);
  const U32 bytes = U32(LoadWidened(static_cast<const uint8_t*>(w.scales) + index));
  return type == Scales::kE8M0 ? F32(bytes << 23) : FromE4M3(bytes);
}

// The zero points that go with those scales.
BITFOLD_INLINE F32 LoadZeros(const Weight& w, int64_t index) {
  if (w.float_zeros) return LoadHalves(reinterpret_cast<const uint16_t*>(w.zeros) + index);
  return ToFloat(LoadWidened(w.zeros + index));
}

BITFOLD_INLINE float MatrixScale(const Weight& w, int64_t column) {
  return w.matrix_scales ? w.matrix_scales[column / kTile / w.matrix_tiles] : 1;
}

BITFOLD_INLINE F32 Decode(const Weight& w, Levels type, I32 codes, F32 origins) {
  if (type == Levels::kTable) return LookUpFloats(w.levels, codes);
  return type == Levels::kE4M3 ? FromE4M3(U32(codes)) : ToFloat(codes) - origins;
}

// Calls `f` with the weight's width as a type whose `value` is a constant.
template <typename F>
void WithBits(int bits, F f) {
  switch (bits) {
    case 2:
      return f(std::integral_constant<int, 2>{});
    case 3:
      return f(std::integral_constant<int, 3>{});
    case 4:
      return f(std::integral_constant<int, 4>{});
    case 5:
      return f(std::integral_constant<int, 5>{});
    case 6:
      return f(std::integral_constant<int, 6>{});
    case 7:
      return f(std::integral_constant<int, 7>{});
    default:
      return f(std::integral_constant<int, 8>{});
  }
}

inline void UnpackColumn(const Weight& w, int64_t column, int64_t depth, float* out) {
  const int64_t tile = column / kTile, lane = column % kTile;
  const float matrix_scale = MatrixScale(w, column);
  const bool is_trellis = w.level_type == Levels::kTrellis;
  WithBits(w.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    for (int64_t block = 0; block < w.blocks; ++block) {
      const int64_t own = w.half_groups ? 2 * block : block / w.group_blocks;
      const int64_t group = (tile * w.groups + own) * kTile + lane;
      const auto scale = [&](int64_t at) {
        return LoadScales(w, at - lane % kLanes, w.scale_type)[lane % kLanes] * matrix_scale;
      };
      const float first = scale(group);
      const float second = w.half_groups && own + 1 < w.groups ? scale(group + kTile) : first;
      const float origin = w.zeros      ? LoadZeros(w, group - lane % kLanes)[lane % kLanes]
                           : is_trellis ? 128
                                        : 1 << (kBits - 1);
      const uint32_t* words = w.codes + (tile * w.blocks + block) * kBits * kTile;
      const auto unpack = [&](int64_t column, uint8_t* codes) {
        const auto word_at = [&](int i) { return words[i * kTile + column % kTile]; };
        BITFOLD_UNROLL
        for (int quad = 0; quad < 8; ++quad)
          Store(codes + 4 * quad, UnpackQuad<kBits>(word_at, quad));
      };
      uint8_t codes[kBlock];
      unpack(lane, codes);
      if (is_trellis) {
        uint8_t previous[kBlock], before_that[kBlock];
        unpack(lane + kTile - 1, previous), unpack(lane + kTile - 2, before_that);
        for (int i = 0; i < kBlock; ++i) {
          constexpr int kPathBit = 1 << (kBits - 1);
          const int start = (previous[i] >> (kBits - 1)) * w.odd_levels;
          codes[i] = w.trellis_levels[start + (codes[i] ^ (before_that[i] & kPathBit))] + 128;
        }
      }
      float values[kBlock];
      for (int i = 0; i < kBlock; i += kLanes) {
        const F32 levels = Decode(w, w.level_type, LoadWidened(codes + i), Splat(origin));
        Store(values + i, levels * (i < kBlock / 2 ? first : second));
      }
      const int64_t count = Min<int64_t>(kBlock, depth - block * kBlock);
      __builtin_memcpy(out + block * kBlock, values, count * sizeof(float));
    }
  });
}

}  // namespace
}  // namespace bitfold

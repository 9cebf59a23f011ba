// Attention for many queries, as in prefill. Some tiles of them pass over the keys together, so
// that each run of keys and values is converted once for them all.
#pragma once

#include <new>

#include "attend_tile.h"

namespace bitfold {
namespace {

// Elsewhere int16 is no faster than float32.
#if defined(__AVX2__)
using RoundedProducts = Int16Products;
#else
using RoundedProducts = FloatProducts;
#endif

// Gives the products those of a run's keys and values that are `wanted`, and zeros for the others.
template <typename T, typename Products>
__attribute__((noinline)) void ReadRun(const Attention& a, const RunSlots& slots, uint64_t wanted,
                                       Products& products) {
  alignas(64) static constexpr T kZeros[kMaxHead] = {};
  alignas(64) T padded[kOutputsAtOnce][kMaxHead];
  const int64_t size = a.size, step = slots.step(), bytes = size * sizeof(T);
  const auto find = [&](int first, const void* cache,
                        const float* scales) __attribute__((always_inline)) {
    const int64_t slot = slots[first];
    Rows<T> rows;
    BITFOLD_UNROLL
    for (int i = 0; i < kOutputsAtOnce; ++i) {
      const bool is_wanted = wanted >> first >> i & 1;
      rows.of[i] = is_wanted ? static_cast<const T*>(cache) + (slot + i * step) * size : kZeros;
      if (sizeof(T) == 1) rows.scales[i] = is_wanted ? scales[slot + i * step] : 0;
    }
    for (int i = 0; size % kLanes && i < kOutputsAtOnce; ++i) {
      __builtin_memset(padded[i] + WholeVectors(size) - kLanes, 0, kLanes * sizeof(T));
      rows.of[i] = static_cast<const T*>(__builtin_memcpy(padded[i], rows.of[i], bytes));
    }
    return rows;
  };
  const Keys keys = Spanned(wanted);
  for (int first = keys.begin; first < keys.end; first += kOutputsAtOnce) {
    products.SetKeys(first, find(first, a.k, a.key_scale));
    products.SetValues(first, find(first, a.v, a.value_scale));
  }
}

// As `ReadRun`, for a pool of codes.
template <typename T, typename Products>
__attribute__((noinline)) void DecodeRun(const Attention& a, const RunSlots& slots, uint64_t wanted,
                                         Products& products) {
  alignas(64) float decoded[kOutputsAtOnce][kMaxHead];
  const int64_t size = a.size;
  const auto decode = [&](int first, int64_t slot) __attribute__((always_inline)) {
    Rows<float> rows;
    const int own = wanted >> first & Ones(kOutputsAtOnce);
    for (int64_t at = 0; at < size; at += kLanes) {
      const F32 centre = own ? LoadFirstCached(CentreOf(a, slot) + at, size - at) : F32{};
      BITFOLD_UNROLL
      for (int i = 0; i < kOutputsAtOnce; ++i) {
        Store(decoded[i] + at, F32{});
        if (!(own >> i & 1)) continue;
        const T* codes = After(static_cast<const T*>(a.k), (slot + i) * size + at);
        const F32 levels = LoadFirstCached(codes, size - at);
        StoreFirst(decoded[i] + at, size - at,
                   a.key_scale[slot + i] * levels + a.shares[slot + i] * centre);
      }
    }
    for (int i = 0; i < kOutputsAtOnce; ++i) rows.of[i] = decoded[i];
    return rows;
  };
  const Keys keys = Spanned(wanted);
  for (int first = keys.begin; first < keys.end; first += kOutputsAtOnce) {
    products.SetKeys(first, decode(first, slots[first]));
    products.SetValues(first, decode(first, slots[first] + kPage));
  }
}

template <typename Products>
constexpr int64_t TileBytes(int64_t size) {
  return sizeof(QueryTile<Products>) + 2 * WholeVectors(size) * sizeof(Across);
}

template <typename Products>
void AttendTilesWith(const Attention& a, int64_t batch, int64_t key_head, Interval range,
                     char* scratch) {
  constexpr int kRun = Products::kRun;
  const int64_t count = range.end - range.begin;
  Products products(a.size, scratch);
  auto* const tiles = reinterpret_cast<QueryTile<Products>*>(scratch + Products::Bytes(a.size));
  Interval keys{INT32_MAX, 0};
  for (int64_t i = 0; i < count; ++i) {
    Across* memory = reinterpret_cast<Across*>(tiles + count) + 2 * i * WholeVectors(a.size);
    new (tiles + i) QueryTile(a, batch, key_head, (range.begin + i) * kQueryTile, products, memory);
    keys = {Min(keys.begin, tiles[i].keys().begin), Max(keys.end, tiles[i].keys().end)};
  }
  // Runs begin at fixed keys, so the order of a pair's sums does not depend on the other pairs.
  keys.begin -= keys.begin % kRun;
  for (bool is_done = false; !is_done;) {
    for (int64_t key = keys.begin; key < keys.end; key += kRun) {
      const RunSlots slots(a, batch, key_head, key, kRun);
      uint64_t needed = 0;
      for (int64_t i = 0; i < count; ++i) needed |= tiles[i].Look(key, slots.present());
      if (!needed) continue;
      // A key that no pair sees is not read, since a weight of 0 would not cancel a NaN.
      if (a.type == CacheType::kInt4) {
        DecodeRun<Nibbles>(a, slots, needed, products);
      } else if (a.centres) {
        DecodeRun<int8_t>(a, slots, needed, products);
      } else {
        WithCacheType(
            a.type, [&](auto element) { ReadRun<decltype(element)>(a, slots, needed, products); });
      }
      const int steps = (Spanned(needed).end + a.size + kOutputsAtOnce - 1) / kOutputsAtOnce;
      Ahead ahead(a, batch, key_head, keys, key, kRun, count, steps);
      for (int64_t i = 0; i < count; ++i) tiles[i].Fold(key, ahead);
    }
    is_done = true;
    for (int64_t i = 0; i < count; ++i) is_done &= tiles[i].Finish();
  }
}

int64_t AttentionBytes(int64_t size, int64_t tiles) {
  return Max(FloatProducts::Bytes(size) + tiles * TileBytes<FloatProducts>(size),
             RoundedProducts::Bytes(size) + tiles * TileBytes<RoundedProducts>(size));
}

void AttendTiles(const Attention& a, int64_t batch, int64_t key_head, Interval tiles,
                 char* scratch) {
  const auto attend = a.rounds ? AttendTilesWith<RoundedProducts> : AttendTilesWith<FloatProducts>;
  attend(a, batch, key_head, tiles, scratch);
}

}  // namespace
}  // namespace bitfold

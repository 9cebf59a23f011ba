// Finds a thread block's share of a matmul: its sibling, its rows and their entry.
#pragma once

#include "products.h"
#include "vectors.h"

namespace bitfold::cuda {

// Consecutive rows of one entry. There are none past the last run.
struct Part {
  int entry, row, rows;
};

// Returns the sibling that an index belongs to, and counts the index from that sibling's start.
BITFOLD_DEVICE int TakeSibling(const int (&starts)[kMostSiblings + 1], int& index) {
  int sibling = 0;
  while (index >= starts[sibling + 1]) ++sibling;
  index -= starts[sibling];
  return sibling;
}

// The sum over this lane and those before it.
BITFOLD_DEVICE int SumSoFar(int value) {
  BITFOLD_UNROLL
  for (int back = 1; back < kWarp; back *= 2) {
    const int earlier = FromLane(value, (Lane() - back) & (kWarp - 1));
    value += Lane() >= back ? earlier : 0;
  }
  return value;
}

// Cuts each run into parts of up to `height` rows, and returns one. It needs the whole warp.
BITFOLD_DEVICE Part FindPart(const Rows& rows, int height, int index) {
  if (!rows.sizes && rows.entries == 1) {  // Saves divisions, which delay the first load.
    return {0, index * height, Least(height, rows.count - index * height)};
  }
  if (!rows.sizes) {
    const int size = rows.count / rows.entries, parts = (size - 1) / height + 1;
    const int entry = index / parts, start = index % parts * height;
    return {entry, entry * size + start, Least(height, size - start)};
  }
  for (int first = 0, row = 0; first < rows.entries; first += kWarp) {
    const int entry = first + Lane();
    const int size = entry < rows.entries ? Clamp(rows.sizes[entry], 0, rows.count) : 0;
    const int reach = row + SumSoFar(size);
    const int begin = Least(reach - size, rows.count), end = Least(reach, rows.count);
    const int parts = (end - begin + height - 1) / height, parts_so_far = SumSoFar(parts);
    if (const uint32_t later = Ballot(index < parts_so_far)) {
      const int lane = LowestBit(later), start = begin + (index - parts_so_far + parts) * height;
      return {first + lane, FromLane(start, lane), FromLane(Least(height, end - start), lane)};
    }
    index -= FromLane(parts_so_far, kWarp - 1), row = FromLane(end, kWarp - 1);
  }
  return {};
}

// As many parts as `FindPart` could find, whatever the runs' sizes.
inline int64_t MostParts(const Rows& rows, int height) {
  if (!rows.sizes) return rows.entries * CeilDiv(rows.count / rows.entries, height);
  const int64_t runs = rows.entries < rows.count ? rows.entries : rows.count;
  return runs + (rows.count - runs) / height;
}

}  // namespace bitfold::cuda

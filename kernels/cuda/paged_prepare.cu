// What paged attention does before it attends. A warp takes one head of one token through its norm
// and RoPE, and into the cache or the rounded queries. The first thread block makes the tiles.
#include <cmath>

#include "paged_step.h"
#include "vectors.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

// A lane holds every 32nd feature of a head. Those past the head's size are 0.
template <int kCount>
struct Head {
  float at[kCount];
};

BITFOLD_DEVICE int Feature(int index) { return index * kWarp + Lane(); }

BITFOLD_DEVICE bool IsPlaced(const PagedStep& s, int sequence, int position) {
  return 0 <= sequence && sequence < s.sequence_count && 0 <= position &&
         position < s.table_width * kPage;
}

// Whether a token is in the tile of the one before it.
BITFOLD_DEVICE bool JoinsTile(const PagedStep& s, int token) {
  if (token == s.tokens || token % s.tile_tokens == 0) return false;
  const int sequence = s.sequences[token], position = s.positions[token];
  const int last_sequence = s.sequences[token - 1], last_position = s.positions[token - 1];
  return IsPlaced(s, sequence, position) && position > 0 && last_sequence == sequence &&
         last_position == position - 1;
}

// Lists the tiles from last to first, so that those with the most keys start soonest.
BITFOLD_DEVICE void MakeTiles(const PagedStep& s) {
  int* ends_by_warp = reinterpret_cast<int*>(Shared());
  const int warp = Warp(), lane = Lane(), tokens = s.tokens;
  int count = 0;
  for (int left = tokens; left > 0; left -= kThreads) {
    const int token = left - 1 - ThreadIndex();
    const int sequence = token < 0 ? -1 : s.sequences[token];
    const int position = token < 0 ? -1 : s.positions[token];
    const bool is_placed = IsPlaced(s, sequence, position);
    const bool ends = is_placed && !JoinsTile(s, token + 1);
    const uint32_t votes = Ballot(ends);
    if (lane == 0) ends_by_warp[warp] = CountBits(votes);
    Barrier();
    int index = count + CountBits(votes << (kWarp - 1 - lane)) - 1;
    for (int other = 0; other < kWarps; ++other) {
      index += other < warp ? ends_by_warp[other] : 0;
      count += ends_by_warp[other];
    }
    if (ends) s.tiles[index].end = token + 1;
    if (is_placed && !JoinsTile(s, token)) {
      TokenTile& tile = s.tiles[index];
      tile.begin = token, tile.sequence = sequence, tile.position = position;
    }
    Barrier();
  }
  for (int index = count + ThreadIndex(); index < tokens; index += kThreads) s.tiles[index] = {};
}

// Applies the norm, if there are `weights`, and then rotates the first `pairs`.
template <int kCount>
BITFOLD_DEVICE Head<kCount> ReadHead(const PagedStep& s, int token, const float* x,
                                     const float* weights, int pairs) {
  const int size = s.size;
  const float *cosines = s.cos + int64_t(token) * pairs, *sines = s.sin + int64_t(token) * pairs;
  Head<kCount> head;
  float squares = 0;
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int own = Feature(i), pair = own < pairs ? own : own - pairs;
    const int partner = own < pairs ? own + pairs : pair;
    const bool exists = own < size, turns = own < 2 * pairs;
    const float a = exists ? x[own] : 0, b = turns ? x[partner] : 0;
    const float a_weight = exists && weights ? s.norm_offset + weights[own] : 1;
    const float b_weight = turns && weights ? s.norm_offset + weights[partner] : 1;
    const float cos = turns ? cosines[pair] : 1, sin = turns ? sines[pair] : 0;
    head.at[i] = a * a_weight * cos + b * b_weight * (own < pairs ? -sin : sin);
    squares += a * a;
  }
  if (!weights) return head;
  // Squares that overflow would give zeros, which later steps could not tell from a result.
  const float power = WarpSum(squares) / size;
  const float factor = power < INFINITY ? 1 / sqrtf(power + s.epsilon) : NAN;
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) head.at[i] *= factor;
  return head;
}

// The step of int8 codes for a head, or NaN if the head is not finite.
template <int kCount>
BITFOLD_DEVICE float ScaleOfCodes(const Head<kCount>& head) {
  float largest = 0, zeros = 0;
  BITFOLD_UNROLL
  for (float value : head.at) largest = fmaxf(largest, fabsf(value)), zeros += value * 0;
  BITFOLD_UNROLL
  for (int mask = 1; mask < kWarp; mask *= 2) largest = fmaxf(largest, FromPartner(largest, mask));
  return largest / 127 + WarpSum(zeros);
}

BITFOLD_DEVICE Float HalfOf(CacheType type) {
  return type == CacheType::kF16 ? Float::kFloat16 : Float::kBfloat16;
}

template <int kCount>
BITFOLD_DEVICE void WriteToCache(const PagedStep& s, const Head<kCount>& head, int64_t slot) {
  float scale = 0;
  if (s.type == CacheType::kInt8) {
    scale = ScaleOfCodes(head);
    if (Lane() == 0) s.scales[slot] = scale;
  }
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (Feature(i) >= s.size) break;
    const int64_t at = slot * s.size + Feature(i);
    if (s.type == CacheType::kF32) {
      static_cast<float*>(s.pool)[at] = head.at[i];
    } else if (s.type == CacheType::kInt8) {
      const float code = scale > 0 ? rintf(head.at[i] / scale) : 0;
      static_cast<int8_t*>(s.pool)[at] = int(fminf(fmaxf(code, -127), 127));
    } else {
      static_cast<uint16_t*>(s.pool)[at] = ToHalf(HalfOf(s.type), head.at[i]);
    }
  }
}

template <int kCount>
BITFOLD_DEVICE void WriteQuery(const PagedStep& s, const Head<kCount>& head, int64_t row) {
  const int terms = s.type == CacheType::kF32 ? kFloat32Terms : 1, slices = s.padded / kMinSlice;
  if (Lane() < slices) s.arrivals[row * slices + Lane()] = 0;
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (Feature(i) >= s.padded) break;
    float rest = head.at[i] * (s.scale * kLog2E);
    for (int term = 0; term < terms; ++term) {
      const uint16_t bits = ToHalf(HalfOf(s.type), rest);
      s.queries[(row * terms + term) * s.padded + Feature(i)] = bits;
      rest -= FromBits(uint32_t(bits) << 16);
    }
  }
}

// A token's `parts` are its query heads, and then any keys and values as a page orders them.
template <int kCount>
BITFOLD_KERNEL(kThreads, 1)
PrepareHeads(BITFOLD_ARGUMENT PagedStep s, int parts) {
  if (BlockIndex() == 0) return MakeTiles(s);
  const int warp = (BlockIndex() - 1) * kWarps + Warp();
  const int token = warp / parts, part = warp % parts, cached = part - s.heads;
  if (token >= s.tokens) return;
  const bool is_query = cached < 0, is_key = !is_query && cached % 2 == 0;
  const int64_t row = is_query ? token * s.heads + part : token * s.key_heads + cached / 2;
  const int sequence = s.sequences[token], position = s.positions[token];
  const float* x = (is_query ? s.q : is_key ? s.k : s.v) + row * s.size;
  const float* weights = is_query ? s.query_norm : is_key ? s.key_norm : nullptr;
  const auto head = ReadHead<kCount>(s, token, x, weights, is_query || is_key ? s.pairs : 0);
  if (!IsPlaced(s, sequence, position)) {
    for (int i = 0; is_query && Feature(i) < s.size; ++i) s.out[row * s.size + Feature(i)] = 0;
  } else if (is_query) {
    WriteQuery(s, head, row);
  } else {
    const int page = s.table[sequence * s.table_width + position / kPage];
    if (page < 0 || page >= s.pages) return;
    WriteToCache(s, head, (page * s.key_heads * 2 + cached) * kPage + position % kPage);
  }
}

}  // namespace

void Prepare(const PagedStep& s, Stream stream) {
  const int parts = s.heads + (s.k ? 2 * s.key_heads : 0);
  const Grid grid{1 + CeilDiv(s.tokens * parts, kWarps), kThreads, kWarps * sizeof(int)};
  const auto kernel =
      s.padded <= kMaxSlice ? PrepareHeads<kMaxSlice / kWarp> : PrepareHeads<kMaxHead / kWarp>;
  Launch(kernel, grid, stream, s, parts);
}

}  // namespace bitfold::cuda

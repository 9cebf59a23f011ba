// What paged attention does before it attends. A warp takes one head of one token through its norm
// and RoPE, and into the cache or the rounded queries. The first thread block makes the tiles.
#include <cmath>

#include "heads.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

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

template <int kCount>
BITFOLD_DEVICE Head<kCount> ForPool(const PagedStep& s, Head<kCount> head) {
  if (s.centres) FlipSigns(head), MixBlocks(head, s.size);
  return head;
}

// Applies the norm, if there are `weights`, RoPE to the first `pairs`, and any pool's rotation.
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
  if (!weights) return ForPool(s, head);
  // Squares that overflow would give zeros, which later steps could not tell from a result.
  const float power = WarpSum(squares) / size;
  const float factor = power < INFINITY ? 1 / sqrtf(power + s.epsilon) : NAN;
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) head.at[i] *= factor;
  return ForPool(s, head);
}

BITFOLD_DEVICE Float HalfOf(CacheType type) {
  return type == CacheType::kF16 ? Float::kFloat16 : Float::kBfloat16;
}

template <int kCount>
BITFOLD_DEVICE void WriteFloats(const PagedStep& s, const Head<kCount>& head, int64_t slot) {
  const Float type = s.type == CacheType::kF32 ? Float::kFloat32 : HalfOf(s.type);
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (Feature(i) < s.size) StoreFloat(s.pool, type, slot * s.size + Feature(i), head.at[i]);
  }
}

// Returns the centre of a slot's page. If this step has the page's first token, its warp may not
// have stored that yet, so `read(token)` gives it.
template <int kCount, typename Read>
BITFOLD_DEVICE Head<kCount> CentreOf(const PagedStep& s, int token, int64_t slot,
                                     const Read& read) {
  const int first = token - slot % kPage;
  const bool is_new = first >= 0 && s.sequences[first] == s.sequences[token] &&
                      s.positions[first] == s.positions[token] - slot % kPage;
  uint16_t* stored = s.centres + slot / kPage * s.size;
  Head<kCount> centre = is_new ? read(first) : Head<kCount>{};
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (Feature(i) >= s.size) continue;
    uint16_t bits = is_new ? ToHalf(Float::kBfloat16, centre.at[i]) : stored[Feature(i)];
    bits = (bits & 0x7F80) == 0x7F80 ? 0 : bits;  // What is not finite.
    if (first == token) stored[Feature(i)] = bits;
    centre.at[i] = ToFloat(Float::kBfloat16, bits);
  }
  return centre;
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
  const auto read = [&](int other) {
    const float* own = x + int64_t(other - token) * s.key_heads * s.size;
    return ReadHead<kCount>(s, other, own, weights, is_query || is_key ? s.pairs : 0);
  };
  const auto head = read(token);
  if (!IsPlaced(s, sequence, position)) {
    for (int i = 0; is_query && Feature(i) < s.size; ++i) s.out[row * s.size + Feature(i)] = 0;
  } else if (is_query) {
    WriteQuery(s, head, row);
  } else {
    const int page = s.table[sequence * s.table_width + position / kPage];
    if (page < 0 || page >= s.pages) return;
    const int64_t slot = (page * s.key_heads * 2 + cached) * kPage + position % kPage;
    if (!s.centres) return WriteFloats(s, head, slot);
    WriteCodes(s, head, CentreOf<kCount>(s, token, slot, read), slot);
  }
}

template <int kCount>
BITFOLD_KERNEL(kThreads, 1)
UnrotateHeads(BITFOLD_ARGUMENT PagedStep s) {
  const int64_t row = int64_t(BlockIndex()) * kWarps + Warp();
  if (row >= s.tokens * s.heads) return;
  float* out = s.out + row * s.size;
  Head<kCount> head;
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) head.at[i] = Feature(i) < s.size ? out[Feature(i)] : 0;
  MixBlocks(head, s.size), FlipSigns(head);
  BITFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (Feature(i) < s.size) out[Feature(i)] = head.at[i];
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

void Unrotate(const PagedStep& s, Stream stream) {
  const auto kernel =
      s.padded <= kMaxSlice ? UnrotateHeads<kMaxSlice / kWarp> : UnrotateHeads<kMaxHead / kWarp>;
  Launch(kernel, {CeilDiv(s.tokens * s.heads, kWarps), kThreads, 0}, stream, s);
}

}  // namespace bitfold::cuda

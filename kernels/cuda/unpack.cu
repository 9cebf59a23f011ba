// Makes the operands of XLA's own product, which is the fastest for many rows.
#include "rows.h"

namespace bitfold::cuda {
namespace {

constexpr int kWarps = 4;

BITFOLD_DEVICE void StoreHalves(void* to, Float type, float a, float b, float c, float d) {
  const auto pair = [&](float x, float y) {
    return type == Float::kFloat16 ? ToPair<Float::kFloat16>(x, y) : ToPair<Float::kBfloat16>(x, y);
  };
  Store<uint32_t, 2>(to, {{pair(a, b), pair(c, d)}});
}

// A thread block mostly waits for its one row, so two are to be resident.
BITFOLD_KERNEL(kMostWarps* kWarp, 2)
PrepareRows(BITFOLD_ARGUMENT Rows rows, BITFOLD_ARGUMENT Span span, Operand out, WholeRows teams) {
  const int row = BlockIndex(), width = span.weight.blocks * kBlock;
  RowReader activations = teams.Measured(rows, row, span, 0);
  const int64_t start = int64_t(row) * width;
  activations.ForEachChunk([&](int chunk, Channels x) {
    const bool is_inside = RowReader::ChannelOf(chunk, 0) < width;
    if (out.scales) {
      float scale;
      const Bytes codes = activations.Round(x, scale);
      uint8_t* to = static_cast<uint8_t*>(out.data) + start + chunk * kChunk + 8 * Lane();
      if (is_inside) Store<uint32_t, 2>(to, {{codes.low, codes.high}});
      if (chunk == 0 && Lane() == 0) out.scales[row] = scale;
      return;
    }
    if (rows.rounding != Rounding::kNone) {  // So that a few rows are as accurate as many.
      float scale;
      const auto codes = activations.CodesOf(x, scale);
      BITFOLD_UNROLL
      for (int i = 0; i < 8; ++i) x.at[i] = codes.at[i] * scale;
    }
    BITFOLD_UNROLL
    for (int i = 0; is_inside && i < 8; i += 4) {
      uint16_t* to = static_cast<uint16_t*>(out.data) + start + RowReader::ChannelOf(chunk, i);
      StoreHalves(to, out.type, x.at[i], x.at[i + 1], x.at[i + 2], x.at[i + 3]);
    }
  });
}

// Gives each lane the scales of its own columns in one of the chunk's blocks.
BITFOLD_DEVICE Stored OfBlock(const Stored (&held)[2], int block) {
  const Stored own = block % 2 ? held[1] : held[0];
  return {{FromLaneOfFour(own.at[0], block / 2), FromLaneOfFour(own.at[1], block / 2)}};
}

// A warp unpacks one chunk of a strip. Each of its stores fills whole sectors of 32 bytes.
template <typename Codec>
BITFOLD_DEVICE void UnpackChunk(const Matrix& w, Place place, int column, int64_t window,
                                const Operand& out) {
  Ring ring = {};
  StripReader<Codec> reader(w, ring);
  StoredScales stored = {};
  reader.Start(place), reader.RequestScales(place, stored);
  const float unit = UnitOf(w, place.tile);
  if (out.scales && place.chunk == 0 && Lane() % 4 == 0) {
    Four scales = reader.ScalesOf(stored.scales[0]);
    BITFOLD_UNROLL
    for (float& scale : scales.at) scale *= unit;
    Store<float, 4>(out.scales + column, scales);
  }
  BITFOLD_UNROLL
  for (int block = 0; block < kChunkBlocks; ++block) {
    const int channel = place.chunk * kChunk + block * kBlock, width = w.blocks * kBlock;
    if (channel >= width) return;
    Levels4 levels;
    reader.TakeLevels(w.table, place, {place.tile, w.chunks}, block, levels);
    if (out.scales) {
      BITFOLD_UNROLL
      for (int c = 0; c < 4; ++c) {
        uint8_t* to = static_cast<uint8_t*>(out.data) + int64_t(column + c) * width + channel;
        Store<uint32_t, 2>(to + 8 * (Lane() % 4), {{levels[c].low, levels[c].high}});
      }
      continue;
    }
    BITFOLD_UNROLL
    for (Bytes& own : levels) own = Codec::kInterleaved ? Deinterleaved(own) : own;
    const Stored first = OfBlock(stored.scales, block);
    const Stored other = OfBlock(stored.others, block);
    const Four offsets = Codec::kZeros ? reader.OffsetsOf(other) : Four{};
    BITFOLD_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Four scales = reader.ScalesOf(Codec::kHalves && half ? other : first);
      uint16_t* to = static_cast<uint16_t*>(out.data) +
                     (channel + 16 * half + 4 * (Lane() % 4)) * window + column;
      BITFOLD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto value = [&](int c) {
          // The level plus 128 becomes the last byte of the origin, which is cheaper than a cast.
          const uint32_t bytes = (half ? levels[c].high : levels[c].low) ^ kSigns;
          const float level = FromBits(Permute(bytes, kOriginBits, 0x7650 + i)) - (kOrigin + 128);
          return (level + offsets.at[c]) * (scales.at[c] * unit);
        };
        StoreHalves(to + i * window, out.type, value(0), value(1), value(2), value(3));
      }
    }
  }
}

BITFOLD_KERNEL(kWarps* kWarp, 4)
UnpackStrips(BITFOLD_ARGUMENT Span span, Operand out, int window) {
  const Matrix& w = span.weight;
  const int strips = window / kStrip;
  const int64_t warp = int64_t(BlockIndex()) * kWarps + Warp();
  const int strip = warp % strips, chunk = warp / strips;
  if (chunk >= w.chunks) return;
  const Place place{OwnTile(w, FirstColumn(span, 0) / kTile + 2 * strip), chunk};
  WithCodec(w.codec, [&](auto codec) {
    UnpackChunk<decltype(codec)>(w, place, strip * kStrip + Lane() / 4 * 4, window, out);
  });
}

}  // namespace

void Prepare(const Rows& rows, const Span& span, const Operand& prepared, Stream stream) {
  const WholeRows teams(rows, span.weight.chunks);
  Launch(PrepareRows, teams.GridOf(rows.count), stream, rows, span, prepared, teams);
}

void Unpack(const Span& span, const Operand& unpacked, Stream stream) {
  const int window = WindowOf(span);
  const int64_t warps = int64_t(window / kStrip) * span.weight.chunks;
  if (warps == 0) return;
  Launch(UnpackStrips, {CeilDiv(warps, kWarps), kWarps * kWarp, 0}, stream, span, unpacked, window);
}

}  // namespace bitfold::cuda

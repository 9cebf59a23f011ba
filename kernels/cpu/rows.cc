#include "rows.h"

#include <algorithm>
#include <numeric>

#include "pool.h"

namespace bitfold {

constexpr int64_t kMostAtOnce = 16;  // Rows that are rounded together.

namespace {

// As `rounds_pixels` in bitfold/ops/activations.py. Fixed steps give the same codes either way.
bool RoundsPixels(const Activations& in, const Weight& w) {
  if (!in.windows) return false;
  double step = 1;  // With fewer taps than this, no patch reads some of the pixels.
  for (const Window& axis : in.windows->axes) step *= axis.stride;
  const bool has_blocks = in.windows->channels % kBlock == 0 && !in.channels_first;
  return in.windows->taps() >= std::max(2.0, step) && has_blocks &&
         in.rounding != Rounding::kNone && w.level_type != Levels::kE4M3 && !w.gains;
}

bool ListsPixels(const Kernels& kernels, const Activations& in, const Weight& w) {
  const bool has_bytes = w.bits == 8 && w.groups == 1 && !w.zeros;
  return kernels.lists_pixels && !kernels.matrix_unit && RoundsPixels(in, w) && has_bytes &&
         in.rounding != Rounding::kByBlock && in.windows->channels <= kWholeStretch;
}

// The longest stretch over which neither side's scale changes, or 0 for float arithmetic.
int Stretch(const Kernels& kernels, const Activations& in, const Weight& w) {
  if (in.rounding == Rounding::kNone || w.level_type == Levels::kE4M3) return 0;
  if (w.half_groups) return kBlock / 2;
  if (in.rounding == Rounding::kByBlock || w.zeros) return kBlock;
  if (ListsPixels(kernels, in, w)) return in.windows->channels;
  const int pixel = RoundsPixels(in, w) ? in.windows->channels : 0;
  const int group = w.groups == 1 ? 0 : w.group_blocks * kBlock, longest = kernels.longest_stretch;
  if (!pixel && !group && w.blocks * kBlock <= longest) return longest;
  return std::gcd(std::gcd(pixel, group), std::min(longest, kUnpackedStretch));
}

}  // namespace

Rows::Rows(const Kernels& kernels, const Activations& in, const Weight& w)
    : kernels_(kernels),
      in_(in),
      w_(w),
      blocks_(CeilDiv(in.depth, kBlock)),
      batch_(std::clamp<int64_t>(std::min(in.rows, 128 / blocks_), 1, kMostAtOnce)),
      stretch_(Stretch(kernels, in, w)),
      is_listed_(ListsPixels(kernels, in, w)),
      unit_(stretch_ ? kernels.matrix_unit : nullptr) {
  if (!RoundsPixels(in, w)) return;
  const int64_t blocks = in.windows->channels / kBlock;
  pixel_count_ = in.rows / in.windows->places() * in.windows->pixels();
  pixels_.reset(new RoundedBlock[(pixel_count_ + 1) * blocks]);
  std::fill_n(&pixels_[pixel_count_ * blocks], blocks, RoundedBlock{});
}

bool Rows::AlsoSuit(const Weight& other) const {
  const bool has_one_matrix = w_.tiles == w_.matrix_tiles && other.tiles == other.matrix_tiles;
  const bool is_scaled_alike =
      w_.gains == other.gains && (!w_.gains || (has_one_matrix && w_.rotated == other.rotated));
  return is_scaled_alike && stretch_ == Stretch(kernels_, in_, other) &&
         is_listed_ == ListsPixels(kernels_, in_, other);
}

int64_t Rows::row_bytes() const {
  if (is_listed_) return in_.windows->taps() * sizeof(RoundedBlock*);
  return blocks_ * (stretch_ ? sizeof(RoundedBlock) : sizeof(float[kBlock]));
}

int64_t Rows::ChunkBytes(int64_t count) const {
  if (!UnitFor(count)) return WholeLines(count * row_bytes());
  const int64_t arranged =
      CeilDiv(count, unit_->group_rows) * unit_->group_bytes(blocks_, stretch_);
  return WholeLines(std::max(arranged, count * row_bytes()));
}

// Rows wait here, as floats, if they are gathered, normalized or rescaled before they are rounded.
int64_t Rows::StagingBytes() const {
  const bool is_direct = pixels_ || (stretch_ && !in_.windows && !in_.norm && !w_.gains);
  return is_direct ? 0 : (batch_ + 1) * blocks_ * sizeof(float[kBlock]);
}

int64_t Rows::ScratchBytes() const {
  if (!UnitFor(in_.rows)) return StagingBytes();
  return WholeLines(std::max(StagingBytes() + unit_->group_rows * row_bytes(),
                             unit_->scratch_bytes(blocks_, stretch_)));
}

void Rows::RoundPixels(const float* x, Interval pixels) const {
  const int64_t channels = in_.windows->channels;
  kernels_.round_rows(x, pixels.end - pixels.begin, channels, in_.rounding, stretch_,
                      &pixels_[pixels.begin * channels / kBlock]);
}

void Rows::RoundImages() const {
  constexpr int64_t kTaskValues = 8192;
  const int64_t channels = in_.windows->channels, step = CeilDiv(kTaskValues, channels);
  ParallelFor(CeilDiv(pixel_count_, step), [&](int64_t begin, int64_t end) {
    RoundPixels(in_.x + begin * step * channels,
                {begin * step, std::min(end * step, pixel_count_)});
  });
}

void Rows::Write(const Chunk& chunk, Interval part, int64_t column, char* out,
                 char* scratch) const {
  if (is_listed_) return ListPixels(chunk, part, reinterpret_cast<const RoundedBlock**>(out));
  if (!UnitFor(chunk.count)) {
    return WriteInOrder(chunk, part, column, out + part.begin * row_bytes(), scratch);
  }
  const int64_t group_rows = unit_->group_rows, group_bytes = unit_->group_bytes(blocks_, stretch_);
  char* in_order = scratch + StagingBytes();
  for (int64_t row = part.begin; row < part.end; row += group_rows) {
    const int64_t count = std::min(group_rows, part.end - row);
    WriteInOrder(chunk, {row, row + count}, column, in_order, scratch);
    unit_->arrange(reinterpret_cast<RoundedBlock*>(in_order), count, blocks_, stretch_,
                   out + row / group_rows * group_bytes);
  }
}

void Rows::WriteInOrder(const Chunk& chunk, Interval part, int64_t column, char* out,
                        char* scratch) const {
  auto [begin, end] = part;
  static const Windows kNoWindows{};
  const Windows& windows = in_.windows ? *in_.windows : kNoWindows;
  const int64_t depth = in_.depth, padded = blocks_ * kBlock;
  float *spare = reinterpret_cast<float*>(scratch),
        *moved = StagingBytes() ? spare + padded : nullptr;
  const uint16_t* gains = w_.gains ? GainsOf(w_, column, depth) : nullptr;
  const auto rescale = w_.rotated ? kernels_.scale_and_rotate_row : kernels_.scale_row;
  auto* rounded = reinterpret_cast<RoundedBlock*>(out);
  auto* floats = reinterpret_cast<float*>(out);
  Place place(windows, in_.windows ? chunk.row + begin : 0);
  if (pixels_) {
    for (; begin < end; ++begin, place.Advance()) {
      rounded = place.CopyPatch(pixels_.get(), windows.channels / kBlock, rounded);
    }
    return;
  }
  const float* rows = chunk.x || in_.windows ? chunk.x : in_.x + chunk.row * depth;
  const bool is_moved = in_.windows || in_.norm || gains;
  for (int64_t count; begin < end; begin += count) {
    count = is_moved ? std::min(batch_, end - begin) : end - begin;
    const float* x = in_.windows ? moved : rows + begin * depth;
    if (in_.windows) CopyPatches(place, count, moved, spare);
    if (in_.norm) {
      Norm norm = *in_.norm;
      norm.x = x, x = norm.y = moved;
      kernels_.normalize_rows(norm, 0, count);
    }
    for (int64_t i = 0; gains && i < count; ++i)
      rescale(x + i * depth, gains, depth, moved + i * depth);
    if (gains) x = moved;
    if (stretch_) {
      kernels_.round_rows(x, count, depth, in_.rounding, stretch_, rounded);
      rounded += count * blocks_;
      continue;
    }
    for (int64_t i = 0; i < count; ++i, floats += padded)
      WriteFloats(x + i * depth, floats, scratch);
  }
}

void Rows::ListPixels(const Chunk& chunk, Interval part, const RoundedBlock** out) const {
  const Windows& windows = *in_.windows;
  const int64_t blocks = windows.channels / kBlock;
  const int64_t step = windows.axes[Windows::kAxes - 1].stride * blocks;
  const RoundedBlock *pixels = pixels_.get(), *padding = pixels + pixel_count_ * blocks;
  Place place(windows, chunk.row + part.begin);
  for (int64_t row = part.begin, alike; row < part.end; row += alike, place.Advance(alike)) {
    alike = std::min(part.end - row, place.AlikeAhead());
    const RoundedBlock** to = out + row;
    place.ForRuns(
        [&](int64_t pixel, int64_t taps) {
          for (; taps > 0; --taps, ++pixel, to += chunk.count) {
            for (int64_t i = 0; i < alike; ++i) to[i] = pixels + pixel * blocks + i * step;
          }
        },
        [&](int64_t taps) {
          for (; taps > 0; --taps, to += chunk.count) std::fill_n(to, alike, padding);
        });
  }
}

void Rows::CopyPatches(Place& place, int64_t count, float* out, float* spare) const {
  const Windows& windows = *in_.windows;
  const int64_t channels = windows.channels, depth = in_.depth;
  const int64_t step = windows.axes[Windows::kAxes - 1].stride * channels;
  for (int64_t alike; count > 0; count -= alike, out += alike * depth) {
    alike = in_.channels_first ? 1 : std::min(count, place.AlikeAhead());
    float* to = in_.channels_first ? spare : out;
    place.ForRuns(
        [&](int64_t pixel, int64_t taps) {
          kernels_.copy_runs(in_.x + pixel * channels, step, to, depth, alike, taps * channels);
          to += taps * channels;
        },
        [&](int64_t taps) {
          for (int64_t i = 0; i < alike; ++i) std::fill_n(to + i * depth, taps * channels, 0.0f);
          to += taps * channels;
        });
    if (in_.channels_first) kernels_.transpose(spare, windows.taps(), channels, out);
    place.Advance(alike);
  }
}

void Rows::WriteFloats(const float* x, float* out, char* scratch) const {
  if (in_.rounding == Rounding::kNone) {
    std::fill(std::copy_n(x, in_.depth, out), out + blocks_ * kBlock, 0.0f);
    return;
  }
  auto* rounded = reinterpret_cast<RoundedBlock*>(scratch);
  kernels_.round_rows(x, 1, in_.depth, in_.rounding, kBlock, rounded);
  for (const RoundedBlock* block = rounded; block < rounded + blocks_; ++block) {
    for (const int8_t code : block->codes) *out++ = code * block->scale;
  }
}

}  // namespace bitfold

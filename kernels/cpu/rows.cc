#include "rows.h"

#include <algorithm>
#include <numeric>

#include "pool.h"

namespace bitfold {

constexpr int64_t kMostAtOnce = 16;  // Rows that are rounded together.

int Stretch(const Kernels& kernels, const Weight& w, Rounding rounding) {
  if (rounding == Rounding::kNone || w.level_type == Levels::kE4M3) return 0;
  if (w.half_groups) return kBlock / 2;
  if (rounding == Rounding::kByBlock || w.zeros) return kBlock;
  if (w.groups == 1 && w.blocks * kBlock <= kernels.longest_stretch) return kernels.longest_stretch;
  const int longest = std::min(kernels.longest_stretch, kUnpackedStretch);
  return std::gcd(w.groups == 1 ? 0 : w.group_blocks * kBlock, longest);
}

Rows::Rows(const Kernels& kernels, const Activations& in, const Weight& w)
    : kernels_(kernels),
      in_(in),
      w_(w),
      blocks_(CeilDiv(in.depth, kBlock)),
      batch_(std::clamp<int64_t>(std::min(in.rows, 128 / blocks_), 1, kMostAtOnce)),
      stretch_(Stretch(kernels, w, in.rounding)),
      unit_(stretch_ ? kernels.matrix_unit : nullptr) {
  const Windows* windows = in.windows;
  if (!windows || windows->channels % kBlock || in.channels_first || w.gains || !stretch_) return;
  if (in.rounding != Rounding::kByBlock) {
    padding_.resize(windows->channels);
  } else if (windows->places() * windows->taps() > windows->pixels()) {
    RoundPixels();
  }
}

bool Rows::AlsoSuit(const Weight& other) const {
  const bool has_one_matrix = w_.tiles == w_.matrix_tiles && other.tiles == other.matrix_tiles;
  const bool is_scaled_alike =
      w_.gains == other.gains && (!w_.gains || (has_one_matrix && w_.rotated == other.rotated));
  return is_scaled_alike && stretch_ == Stretch(kernels_, other, in_.rounding);
}

int64_t Rows::ChunkBytes(int64_t count) const {
  if (!UnitFor(count)) return WholeLines(count * row_bytes());
  const int64_t arranged =
      CeilDiv(count, unit_->group_rows) * unit_->group_bytes(blocks_, stretch_);
  return WholeLines(std::max(arranged, count * row_bytes()));
}

// Rows wait here, as floats, if they are gathered, normalized or rescaled before they are rounded.
int64_t Rows::StagingBytes() const {
  const bool is_direct = stretch_ && !in_.windows && !in_.norm && !w_.gains;
  return is_direct ? 0 : (batch_ + 1) * blocks_ * sizeof(float[kBlock]);
}

int64_t Rows::ScratchBytes() const {
  if (!UnitFor(in_.rows)) return StagingBytes();
  return WholeLines(std::max(StagingBytes() + unit_->group_rows * row_bytes(),
                             unit_->scratch_bytes(blocks_, stretch_)));
}

void Rows::RoundPixels() {
  constexpr int64_t kTaskBlocks = 256;
  const Windows& windows = *in_.windows;
  const int64_t blocks = in_.rows / windows.places() * windows.pixels() * windows.channels / kBlock;
  pixels_.reset(new RoundedBlock[blocks]);
  ParallelFor(CeilDiv(blocks, kTaskBlocks), [&](int64_t begin, int64_t end) {
    begin *= kTaskBlocks, end = std::min(end * kTaskBlocks, blocks);
    kernels_.round_rows(in_.x + begin * kBlock, end - begin, kBlock, in_.rounding, stretch_,
                        &pixels_[begin]);
  });
}

void Rows::Write(const Chunk& chunk, Interval part, int64_t column, char* out,
                 char* scratch) const {
  if (!UnitFor(chunk.count)) {
    return WriteInOrder(chunk.row + part.begin, chunk.row + part.end, column,
                        out + part.begin * row_bytes(), scratch);
  }
  const int64_t group_rows = unit_->group_rows, group_bytes = unit_->group_bytes(blocks_, stretch_);
  char* in_order = scratch + StagingBytes();
  for (int64_t row = part.begin; row < part.end; row += group_rows) {
    const int64_t count = std::min(group_rows, part.end - row);
    WriteInOrder(chunk.row + row, chunk.row + row + count, column, in_order, scratch);
    unit_->arrange(reinterpret_cast<RoundedBlock*>(in_order), count, blocks_, stretch_,
                   out + row / group_rows * group_bytes);
  }
}

void Rows::WriteInOrder(int64_t begin, int64_t end, int64_t column, char* out,
                        char* scratch) const {
  static const Windows kNoWindows{};
  const Windows& windows = in_.windows ? *in_.windows : kNoWindows;
  const int64_t depth = in_.depth, padded = blocks_ * kBlock;
  float *spare = reinterpret_cast<float*>(scratch),
        *moved = StagingBytes() ? spare + padded : nullptr;
  const uint16_t* gains = w_.gains ? GainsOf(w_, column, depth) : nullptr;
  const auto rescale = w_.rotated ? kernels_.scale_and_rotate_row : kernels_.scale_row;
  auto* rounded = reinterpret_cast<RoundedBlock*>(out);
  auto* floats = reinterpret_cast<float*>(out);
  Place place(windows, in_.windows ? begin : 0);
  if (pixels_) {
    for (; begin < end; ++begin, place.Advance()) {
      rounded = place.CopyPatch(pixels_.get(), windows.channels / kBlock, rounded);
    }
    return;
  }
  if (!padding_.empty()) {
    const auto pixels = reinterpret_cast<const float**>(scratch);
    for (int64_t count; begin < end; begin += count, rounded += count * blocks_) {
      count = std::min(kMostAtOnce, end - begin);
      const float** next = pixels;
      for (int64_t i = 0; i < count; ++i, place.Advance()) {
        next = place.ListPixels(in_.x, windows.channels, padding_.data(), next);
      }
      kernels_.round_patches(pixels, count, windows.taps(), windows.channels, in_.rounding,
                             stretch_, rounded);
    }
    return;
  }
  const bool is_moved = in_.windows || in_.norm || gains;
  for (int64_t count; begin < end; begin += count) {
    count = is_moved ? std::min(batch_, end - begin) : end - begin;
    const float* x = in_.windows ? moved : in_.x + begin * depth;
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
    for (int64_t i = 0; i < alike; ++i) place.Advance();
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

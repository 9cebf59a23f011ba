// Puts activations, or the patches of images, into the form that matmul's inner loops read.
#pragma once

#include <memory>

#include "ops.h"

namespace bitfold {

// Consecutive rows of one batch entry, which are written, and multiplied, together.
struct Chunk {
  int64_t entry, row, count;
  const float* x = nullptr;  // The rows themselves, if they are not among the activations.
};

// Rows, each padded to whole blocks, as they suit one weight.
class Rows {
 public:
  Rows(const Kernels& kernels, const Activations& in, const Weight& w);

  bool AlsoSuit(const Weight& other) const;
  int stretch() const { return stretch_; }
  bool is_listed() const { return is_listed_; }
  // The matrix unit that multiplies a chunk of so many rows, if one does.
  const MatrixUnit* UnitFor(int64_t count) const {
    return unit_ && count >= unit_->fewest_rows ? unit_ : nullptr;
  }
  int64_t row_bytes() const;
  // The most that a chunk of up to `count` rows takes.
  int64_t ChunkBytes(int64_t count) const;
  // What a thread needs to write rows, or to multiply them.
  int64_t ScratchBytes() const;

  // If patches consist of rounded pixels, all of those must be rounded before any row is written:
  // some at a time, from `x`, or at once from the activations.
  bool has_pixels() const { return bool(pixels_); }
  void RoundPixels(const float* x, Interval pixels) const;
  void RoundImages() const;

  // Writes some rows of a chunk into its memory `out`, for the matrix that has this column.
  // A matrix unit's groups must not be cut.
  void Write(const Chunk& chunk, Interval part, int64_t column, char* out, char* scratch) const;

 private:
  int64_t StagingBytes() const;
  void WriteInOrder(const Chunk& chunk, Interval part, int64_t column, char* out,
                    char* scratch) const;
  void ListPixels(const Chunk& chunk, Interval part, const RoundedBlock** out) const;
  void CopyPatches(Place& place, int64_t count, float* out, float* spare) const;
  void WriteFloats(const float* x, float* out, char* scratch) const;

  const Kernels& kernels_;
  const Activations& in_;
  const Weight& w_;
  const int64_t blocks_, batch_;  // The second counts the rows that are rounded together.
  const int stretch_;
  const bool is_listed_;
  const MatrixUnit* const unit_;
  int64_t pixel_count_ = 0;
  std::unique_ptr<RoundedBlock[]> pixels_;  // One more, of zeros, stands for padding.
};

}  // namespace bitfold

// Puts activations, or the patches of images, into the form that matmul's inner loops read.
#pragma once

#include <memory>

#include "ops.h"

namespace bitfold {

// The longest stretch over which neither side's scale changes, or 0 for float arithmetic.
int Stretch(const Kernels& kernels, const Weight& w, Rounding rounding);

// Consecutive rows of one batch entry, which are written, and multiplied, together.
struct Chunk {
  int64_t entry, row, count;
};

// Rows, each padded to whole blocks, as they suit one weight.
class Rows {
 public:
  Rows(const Kernels& kernels, const Activations& in, const Weight& w);

  bool AlsoSuit(const Weight& other) const;
  int stretch() const { return stretch_; }
  // The matrix unit that multiplies a chunk of so many rows, if one does.
  const MatrixUnit* UnitFor(int64_t count) const {
    return unit_ && count >= unit_->fewest_rows ? unit_ : nullptr;
  }
  int64_t row_bytes() const {
    return blocks_ * (stretch_ ? sizeof(RoundedBlock) : sizeof(float[kBlock]));
  }
  // The most that a chunk of up to `count` rows takes.
  int64_t ChunkBytes(int64_t count) const;
  // What a thread needs to write rows, or to multiply them.
  int64_t ScratchBytes() const;

  // Writes some rows of a chunk into its memory `out`, for the matrix that has this column.
  // A matrix unit's groups must not be cut.
  void Write(const Chunk& chunk, Interval part, int64_t column, char* out, char* scratch) const;

 private:
  int64_t StagingBytes() const;
  void RoundPixels();
  void WriteInOrder(int64_t begin, int64_t end, int64_t column, char* out, char* scratch) const;
  void CopyPatches(Place& place, int64_t count, float* out, float* spare) const;
  void WriteFloats(const float* x, float* out, char* scratch) const;

  const Kernels& kernels_;
  const Activations& in_;
  const Weight& w_;
  const int64_t blocks_, batch_;  // The second counts the rows that are rounded together.
  const int stretch_;
  const MatrixUnit* const unit_;
  std::unique_ptr<RoundedBlock[]> pixels_;  // If a pixel is rounded alike in all its patches.
  std::vector<float> padding_;              // A pixel of zeros, if patches are rounded in place.
};

}  // namespace bitfold

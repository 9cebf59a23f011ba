// Puts activations, or the patches of images, into the form that matmul's inner loops read.
#pragma once

#include <memory>

#include "ops.h"

namespace bitfold {

// The longest stretch over which neither side's scale changes, or 0 for float arithmetic.
int Stretch(const Kernels& kernels, const Weight& w, Rounding rounding);

// Rows, each padded to whole blocks. They suit the weight `w`, and if that has no gains, any other
// with none and the same stretch.
class Rows {
 public:
  Rows(const Kernels& kernels, const Activations& in, const Weight& w);

  int stretch() const { return stretch_; }
  int64_t row_bytes() const {
    return blocks_ * (stretch_ ? sizeof(RoundedBlock) : sizeof(float[kBlock]));
  }
  int64_t scratch_bytes() const {
    const bool is_direct = stretch_ && !in_.windows && !w_.gains;
    return is_direct ? 0 : (batch_ + 1) * blocks_ * sizeof(float[kBlock]);
  }

  // Writes rows [begin, end) to `out`, for the matrix that has this column.
  void Write(int64_t begin, int64_t end, int64_t column, char* out, char* scratch) const;

 private:
  void RoundPixels();
  void WriteFloats(const float* x, float* out, char* scratch) const;

  const Kernels& kernels_;
  const Activations& in_;
  const Weight& w_;
  const int64_t blocks_, batch_;  // The second counts the rows that are rounded together.
  const int stretch_;
  std::unique_ptr<RoundedBlock[]> pixels_;  // If a pixel is rounded alike in all its patches.
};

}  // namespace bitfold

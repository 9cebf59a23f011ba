#include <algorithm>

#include "ops.h"
#include "pool.h"

namespace bitfold {

void Lookup(const Kernels& kernels, const Weight& weight, const int32_t* ids, int64_t count,
            int64_t depth, float* out) {
  ParallelIf(count * depth > 8192, count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* row = out + i * depth;
      if (ids[i] < 0 || ids[i] >= weight.tiles * kTile) {
        std::fill_n(row, depth, 0.0f);
        continue;
      }
      kernels.unpack_column(weight, ids[i], depth, row);
      if (weight.rotated) kernels.rotate_row(row, depth);
      if (weight.gains) kernels.scale_row(row, GainsOf(weight, ids[i], depth), depth, row);
    }
  });
}

}  // namespace bitfold

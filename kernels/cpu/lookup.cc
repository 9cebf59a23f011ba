#include <algorithm>

#include "ops.h"
#include "pool.h"

namespace bitfold {

void Lookup(const Kernels& kernels, const Weight& weight, const int32_t* ids, int64_t count,
            int64_t depth, float* out) {
  ParallelIf(count * depth > 8192, count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (0 <= ids[i] && ids[i] < weight.tiles * kTile) {
        kernels.unpack_column(weight, ids[i], depth, out + i * depth);
      } else {
        std::fill_n(out + i * depth, depth, 0.0f);
      }
    }
  });
}

}  // namespace bitfold

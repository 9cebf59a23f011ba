// Embedding lookups, as `lookup` in bitfold/ops/backends/reference.py defines them.
#pragma once

#include "ops.h"

namespace bitfold::cuda {

struct Lookup {
  Weight weight;
  const int32_t* ids;  // [count]: flat columns. One that is out of range gives zeros.
  float* rows;         // [count, depth]
  int64_t count, depth;
};

void Run(const Lookup& lookup, Stream stream);

}  // namespace bitfold::cuda

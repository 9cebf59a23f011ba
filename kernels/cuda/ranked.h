// A number and where it is from. Handlers see this, but not the device code of ranking.h.
#pragma once

#include <cstdint>

namespace bitfold::cuda {

struct Ranked {
  float value;  // Never NaN.
  int32_t index;
};

}  // namespace bitfold::cuda

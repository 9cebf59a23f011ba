#pragma once

#include <vector>

#include "kernels.h"

namespace bitfold {

// The instruction sets that this CPU runs, fastest first.
const std::vector<const Kernels*>& Targets();

}  // namespace bitfold

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels.h"

namespace bitfold {

// The instruction sets that this CPU runs, fastest first.
struct Targets {
  std::vector<Kernels> usable;
  std::string notice;  // Why a faster one is missing that the CPU has, if one is.

  // Puts first a matrix unit that works with the first set so far, unless their products differ.
  void AddIfRight(const char* name, const MatrixUnit& unit);
};

const Targets& FoundTargets();

// Gives null for a name that is not usable. It also knows "amx-loops", which is for tests.
const Kernels* TargetNamed(std::string_view name);

}  // namespace bitfold

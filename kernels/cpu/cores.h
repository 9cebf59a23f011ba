// Chooses how many threads the kernels use, unless the user says.
#pragma once

#include <string>
#include <vector>

namespace bitfold {

int DefaultThreads();

// The choice for a Linux process that may run on `cpus`. `root` goes before /proc and /sys.
int ThreadsOnLinux(const std::vector<int>& cpus, const std::string& root = "");

}  // namespace bitfold

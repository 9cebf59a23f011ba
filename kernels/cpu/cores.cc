#include "cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>
#include <thread>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace bitfold {
namespace {

// Far fewer already saturate memory in decoding, and every thread adds to a job's fixed cost.
constexpr int kMostThreads = 32;
// A core's second hardware thread hides some latency, which pays only while threads are few.
constexpr size_t kFewThreads = 4;

// The least CPU quota of this process's cgroup and its parents, in cores.
double CgroupQuota(const std::string& root) {
  const std::string base = root + "/sys/fs/cgroup";
  double cores = HUGE_VAL, quota, period;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (line.rfind("0::/", 0) != 0) continue;
    for (std::string path = line.substr(3);; path.erase(path.rfind('/'))) {
      if (std::ifstream(base + path + "/cpu.max") >> quota >> period) {
        cores = std::min(cores, quota / period);
      }
      if (path.empty()) break;
    }
  }
  if (std::ifstream(base + "/cpu/cpu.cfs_quota_us") >> quota && quota > 0 &&
      std::ifstream(base + "/cpu/cpu.cfs_period_us") >> period) {  // Version 1.
    cores = std::min(cores, quota / period);
  }
  return cores;
}

// What the system does not tell leaves each CPU a core of its own, as fast as the others.
struct Cpu {
  int capacity = 1;
  std::string core;  // Names the CPUs that share it.

  Cpu(int number, const std::string& root) : core(std::to_string(number)) {
    const std::string folder = root + "/sys/devices/system/cpu/cpu" + core;
    std::ifstream(folder + "/cpu_capacity") >> capacity;
    std::ifstream(folder + "/topology/thread_siblings_list") >> core;
  }
};

}  // namespace

int ThreadsOnLinux(const std::vector<int>& numbers, const std::string& root) {
  std::vector<Cpu> cpus;
  int fastest = 0;
  for (const int number : numbers)
    fastest = std::max(fastest, cpus.emplace_back(number, root).capacity);
  // Others take over most of a slow core's share, but every job waits for its last task.
  std::multiset<std::string> threads;
  for (const Cpu& cpu : cpus) {
    if (2 * cpu.capacity >= fastest) threads.insert(cpu.core);
  }
  const std::set<std::string> cores(threads.begin(), threads.end());
  const double count = std::max(cores.size(), std::min(threads.size(), kFewThreads));
  return std::clamp<int>(std::min(count, std::round(CgroupQuota(root))), 1, kMostThreads);
}

int DefaultThreads() {
  int cores = std::thread::hardware_concurrency();
#if defined(__linux__)
  cpu_set_t mask;
  const bool is_known = sched_getaffinity(0, sizeof mask, &mask) == 0;
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (is_known ? CPU_ISSET(cpu, &mask) : cpu < cores) cpus.push_back(cpu);
  }
  cores = ThreadsOnLinux(cpus);
#elif defined(__APPLE__)
  size_t size = sizeof cores;  // Level 0 is the performance cores.
  sysctlbyname("hw.perflevel0.physicalcpu", &cores, &size, nullptr, 0);
#endif
  return std::clamp(cores, 1, kMostThreads);
}

}  // namespace bitfold

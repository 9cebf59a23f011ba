#include "cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>
#include <thread>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace bitfold {
namespace {

// Far fewer already saturate memory in decoding, and every thread adds to a job's fixed cost.
constexpr int kMaxThreads = 32;
// A core's second hardware thread hides some latency, which pays only while threads are few.
constexpr size_t kFewThreads = 4;

// A file system that shows the cgroup `top`, and those below it, at the folder `point`.
struct Mount {
  std::string type, top, point;
};

// The kernel writes a space or a backslash in a mount's paths as three octal digits.
std::string Unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) < path.size(); ++at)
    path.replace(at, 4, 1, std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8));
  return path;
}

// See proc_pid_mountinfo(5). Without that file, these are the usual places.
std::vector<Mount> Mounts(const std::string& root) {
  std::ifstream file(root + "/proc/self/mountinfo");
  if (!file) {
    return {{"cgroup2", "", "/sys/fs/cgroup"},
            {"cgroup", "", "/sys/fs/cgroup/cpu"},
            {"cgroup", "", "/sys/fs/cgroup/cpu,cpuacct"}};
  }
  std::vector<Mount> mounts;
  for (std::string line, field, top, point, type; std::getline(file, line);) {
    std::istringstream fields(line);
    fields >> field >> field >> field >> top >> point;
    while (fields >> field && field != "-") continue;
    if (fields >> type)
      mounts.push_back({type, top == "/" ? "" : Unescaped(top), Unescaped(point)});
  }
  return mounts;
}

// One cgroup's CPU quota, in cores. Version 2 writes "max" for none, and version 1 writes -1.
double Quota(const std::string& folder) {
  double quota, period;
  const bool is_set = std::ifstream(folder + "/cpu.max") >> quota >> period ||
                      (std::ifstream(folder + "/cpu.cfs_quota_us") >> quota &&
                       std::ifstream(folder + "/cpu.cfs_period_us") >> period);
  return is_set && quota > 0 ? quota / period : HUGE_VAL;
}

// The smallest quota of this process's cgroup and its ancestors, since each of them throttles it.
double CgroupQuota(const std::string& root) {
  const std::vector<Mount> mounts = Mounts(root);
  double cores = HUGE_VAL;
  std::ifstream groups(root + "/proc/self/cgroup");  // See cgroups(7).
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    for (const auto& [type, top, point] : mounts) {
      if (type != (is_v2 ? "cgroup2" : "cgroup") || (group + "/").rfind(top + "/", 0) != 0)
        continue;
      for (std::string path = group.substr(top.size());; path.erase(path.rfind('/'))) {
        cores = std::min(cores, Quota(root + point + path));
        if (path.empty()) break;
      }
    }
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
  return std::clamp<int>(std::min(count, std::round(CgroupQuota(root))), 1, kMaxThreads);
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
  return std::clamp(cores, 1, kMaxThreads);
}

}  // namespace bitfold

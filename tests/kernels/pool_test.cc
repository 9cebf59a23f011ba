// Checks the thread pool. Run as `pool_test CHECK THREADS`; it exits with 0 if the check holds.
// `pool_test default CPUS ROOT` exits with the default count of threads on a pretended machine.
#include "pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <map>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "cores.h"

namespace {

using bitfold::ParallelFor;
using namespace std::chrono_literals;

// The counts are plain integers, so ThreadSanitizer sees any missing synchronization.
bool EachTaskRunsOnce() {
  for (int job = 0; job < 3000; ++job) {
    std::vector<int> runs(job % 7 ? job % 11 : job);
    ParallelFor(runs.size(), [&](int64_t begin, int64_t end) {
      while (begin < end) ++runs[begin++];
    });
    if (!std::all_of(runs.begin(), runs.end(), [](int n) { return n == 1; })) return false;
    if (job % 500 == 0) std::this_thread::sleep_for(5ms);  // The workers fall asleep.
  }
  return true;
}

bool CallersMayOverlap() {
  std::atomic<int> passed{0};
  std::vector<std::thread> callers;
  for (int i = 0; i < 4; ++i) callers.emplace_back([&] { passed += EachTaskRunsOnce(); });
  for (std::thread& caller : callers) caller.join();
  return passed == 4;
}

// Returns only if a worker takes part, and after the caller has had to sleep for it. Returns the
// file that shows the worker's state.
std::string MeetWorker() {
  const auto caller = std::this_thread::get_id();
  std::atomic<int> arrived{0};
  std::string worker;
  ParallelFor(2, [&](int64_t, int64_t) {
    for (++arrived; arrived < 2;) std::this_thread::yield();
    if (std::this_thread::get_id() == caller) return;
    worker = "/proc/self/task/" + std::to_string(gettid()) + "/stat";
    std::this_thread::sleep_for(20ms);
  });
  return worker;
}

bool IdleWorkersSleep() {
  const std::string worker = MeetWorker();
  for (std::string id, name, state; state != "S"; std::this_thread::sleep_for(1ms)) {
    if (!(std::ifstream(worker) >> id >> name >> state)) return false;
  }
  return !MeetWorker().empty();
}

// Returns only if every worker wakes, which most do through another.
bool AllThreadsTakePart() {
  for (int job = 0; job < 3; ++job) {
    std::atomic<int> arrived{0};
    ParallelFor(bitfold::Threads(), [&](int64_t, int64_t) {
      for (++arrived; arrived < bitfold::Threads();) std::this_thread::yield();
    });
    std::this_thread::sleep_for(100ms);
  }
  return true;
}

bool AForkedChildGetsWorkers() {
  MeetWorker();
  if (fork() == 0) alarm(60), _exit(MeetWorker().empty() || !EachTaskRunsOnce());
  int status;
  return wait(&status) > 0 && status == 0 && EachTaskRunsOnce();
}

}  // namespace

int main(int, char** argv) {
  alarm(120);
  if (argv[1] == std::string("default")) {
    std::vector<int> cpus(std::stoi(argv[2]));
    std::iota(cpus.begin(), cpus.end(), 0);
    return bitfold::ThreadsOnLinux(cpus, argv[3]);
  }
  bitfold::SetThreads(std::stoi(argv[2]));
  const std::map<std::string, bool (*)()> checks = {{"once", EachTaskRunsOnce},
                                                    {"overlap", CallersMayOverlap},
                                                    {"sleep", IdleWorkersSleep},
                                                    {"all", AllThreadsTakePart},
                                                    {"fork", AForkedChildGetsWorkers}};
  return !checks.at(argv[1])();
}

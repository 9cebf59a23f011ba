// A thread pool for jobs of a few microseconds.
#pragma once

#include <cstdint>

namespace bitfold {

// Threads that a job uses, the caller's included: by default, as many as the affinity mask and
// the cgroup's quota allow. Setting it has no effect once a job has started the workers.
int Threads();
void SetThreads(int count);

using TaskRange = void (*)(const void* context, int64_t begin, int64_t end);
void RunTasks(int64_t tasks, TaskRange run, const void* context);

// Calls `run(begin, end)` on ranges that cover [0, tasks) once, and returns when all are done.
// Any thread may call it; while the pool serves another, the caller does the work alone.
template <typename Run>
void ParallelFor(int64_t tasks, const Run& run) {
  RunTasks(
      tasks,
      [](const void* context, int64_t begin, int64_t end) {
        (*static_cast<const Run*>(context))(begin, end);
      },
      &run);
}

// As above, but stays on this thread unless the job is `large` enough to repay a handover.
template <typename Run>
void ParallelIf(bool large, int64_t tasks, const Run& run) {
  large ? ParallelFor(tasks, run) : run(0, tasks);
}

}  // namespace bitfold

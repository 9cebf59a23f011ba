// A thread pool for jobs of a few microseconds.
#pragma once

#include <cstdint>
#include <memory>

namespace bitfold {

// Threads that a job uses, the caller's included. Setting it has no effect once a job has started
// the workers.
int Threads();
void SetThreads(int count);

// Starts or stops timing the jobs that the pool could share, and returns their seconds so far.
double TimeJobs(bool on);

// Is 0 on any thread but the pool's workers, which count from 1.
int ThreadIndex();

constexpr int64_t WholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// Memory that starts on a cache line. It aligns by hand, since an aligned `new` is much slower.
class Buffer {
 public:
  explicit Buffer(int64_t bytes) : memory_(bytes ? new char[bytes + 64] : nullptr) {}

  char* data() const { return memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % 64; }

 private:
  std::unique_ptr<char[]> memory_;
};

// Some memory for each thread of a job. It is allocated beforehand, since a task must not throw.
// The next job gets the same memory, so each thread finds its part in its own cache.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  ~Scratch();

  char* Own() const { return memory_->buffer.data() + memory_->stride * ThreadIndex(); }

  struct Memory {
    int64_t stride;
    int threads;
    Buffer buffer;
  };

 private:
  std::unique_ptr<Memory> memory_;
};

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

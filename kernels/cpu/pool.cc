// Each thread owns a contiguous share of a job's tasks and takes them from the front. Once done,
// it takes from the back of others' shares, so a thread that is asleep or has lost its core holds
// nobody up. Idle workers spin briefly, since the next job is usually near, and then sleep.
//
// For T threads, a job costs the caller T stores, each worker log T looks at other shares, and all
// of them one atomic subtraction. Sleepers wake each other down a tree. No lock is shared. Only
// when the caller has moved to another CPU does it make system calls, two for each worker that
// slept.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "cores.h"
#include "lookahead.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace bitfold {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kYieldAfter = std::chrono::microseconds(20);
constexpr auto kSleepAfter = std::chrono::microseconds(1000);
constexpr size_t kChildren = 4;  // That each thread wakes.

void Pause() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// XLA's threads flush subnormals, and a result must not depend on which thread computed it.
void FlushSubnormals() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

// Returns whether `ready` came true before it was time to sleep.
template <typename Ready>
bool SpinUntil(const Ready& ready) {
  if (ready()) return true;
  for (const auto start = Clock::now();;) {
    for (int i = 0; i < 16; ++i) {
      Pause();
      if (ready()) return true;
    }
    const auto waited = Clock::now() - start;
    if (waited > kSleepAfter) return false;
    if (waited > kYieldAfter) std::this_thread::yield();
  }
}

// Lets a thread wait for a condition over sequentially consistent atomics.
class Signal {
 public:
  // May also return early.
  template <typename Ready>
  void Sleep(const Ready& ready) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!ready()) wake_.wait(lock);
    --sleepers_;
  }

  bool HasSleeper() const { return sleepers_ > 0; }

  void Notify() {
    if (!HasSleeper()) return;
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

 private:
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// One thread's tasks. `run` and `context` may be read only while holding some of them: until
// those are reported done, the job cannot end.
struct alignas(128) Share {
  struct alignas(8) Range {
    uint32_t begin, end;
  };
  std::atomic<Range> range{Range{0, 0}};
  TaskRange run;
  const void* context;

  bool Empty() const {
    const Range left = range;
    return left.begin == left.end;
  }

  // Runs tasks until none is left, in shrinking bites, and returns how many.
  int64_t Drain(bool from_front) {
    int64_t done = 0;
    for (Range left = range; left.begin != left.end;) {
      const uint32_t bite = std::clamp<uint32_t>((left.end - left.begin) / 3, 1, 64);
      const uint32_t begin = from_front ? left.begin : left.end - bite;
      const Range rest = from_front ? Range{begin + bite, left.end} : Range{left.begin, begin};
      if (!range.compare_exchange_weak(left, rest)) continue;
      run(context, begin, begin + bite);
      done += bite;
      left = range;
    }
    return done;
  }
};

int CurrentCpu() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

// Keeps a worker off the caller's CPU. Left alone, Linux often wakes it there, and takes
// milliseconds to move it to an idle one.
struct alignas(128) Worker {
  pthread_t thread;
  std::atomic<int> cpu{kAnywhere};  // Where it last ran, unless it has slept since.
  int barred = -1;
  Signal started;

  static constexpr int kAnywhere = -2;

  void KeepOff(int callers) {
    const int last = cpu.load(std::memory_order_relaxed);
    if (callers == barred || (last != callers && last != kAnywhere)) return;
    barred = callers;
#if defined(__linux__)
    cpu_set_t mask;
    if (sched_getaffinity(getpid(), sizeof mask, &mask) != 0) return;
    CPU_CLR(callers, &mask);
    if (CPU_COUNT(&mask) > 0) pthread_setaffinity_np(thread, sizeof mask, &mask);
#endif
  }

  void Publish(int now) {
    if (cpu.load(std::memory_order_relaxed) != now) cpu.store(now, std::memory_order_relaxed);
  }
};

thread_local int thread_index = 0;

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads), workers_(threads - 1) {}

  void StartWorkers() {
    try {
      for (Worker& worker : workers_) {
        std::thread thread(&Pool::Serve, this, started_workers_ + 1);
        worker.thread = thread.native_handle();
        thread.detach();
        ++started_workers_;
      }
    } catch (const std::system_error&) {
      // The threads that did start take over the others' shares.
    }
    busy_.store(false, std::memory_order_release);
  }

  bool TryRun(int64_t tasks, TaskRange run, const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    const int64_t threads = std::min<int64_t>(shares_.size(), tasks);
    const int cpu = CurrentCpu();
    for (int64_t i = 0; i < std::min(started_workers_, threads - 1); ++i) workers_[i].KeepOff(cpu);
    pending_.store(tasks, std::memory_order_relaxed);
    for (int64_t id = threads - 1; id >= 0; --id) {
      shares_[id].run = run;
      shares_[id].context = context;
      // Only the last store waits for the others, so their cache misses overlap.
      const Share::Range range{uint32_t(tasks * id / threads),
                               uint32_t(tasks * (id + 1) / threads)};
      id ? shares_[id].range.store(range, std::memory_order_release)
         : shares_[id].range.store(range);
    }
    Work(0);
    for (int64_t id = 1; id < threads && pending_ > 0; ++id) Wake(id);  // Its parent may be away.
    for (int64_t id = 1; id < threads && pending_ > 0; ++id) Report(shares_[id].Drain(false));
    const auto done = [this] { return pending_ == 0; };
    while (!SpinUntil(done)) finished_.Sleep(done);
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void Serve(size_t id) {
    FlushSubnormals();
    thread_index = id;
    Worker& worker = workers_[id - 1];
    const auto has_tasks = [&] { return !shares_[id].Empty(); };
    Lookahead lookahead;
    Lookahead::current = &lookahead;
    while (true) {
      worker.Publish(CurrentCpu());
      while (!has_tasks() && lookahead.Step())
        Pause();  // Prefetches that come too fast are dropped.
      if (SpinUntil(has_tasks)) {
        Work(id);
      } else {
        worker.Publish(Worker::kAnywhere);
        worker.started.Sleep(has_tasks);
      }
    }
  }

  void Work(size_t id) {
    const size_t threads = shares_.size();
    for (size_t i = 1; i <= kChildren && kChildren * id + i < threads; ++i)
      Wake(kChildren * id + i);
    int64_t done = shares_[id].Drain(true);
    for (size_t bit = 1; bit < threads; bit *= 2) {
      if ((id ^ bit) < threads) done += shares_[id ^ bit].Drain(false);
    }
    Report(done);
  }

  void Wake(size_t id) {
    Signal& started = workers_[id - 1].started;
    if (started.HasSleeper() && !shares_[id].Empty()) started.Notify();
  }

  void Report(int64_t done) {
    if (done > 0 && (pending_ -= done) == 0) finished_.Notify();
  }

  std::vector<Share> shares_;
  std::vector<Worker> workers_;
  int64_t started_workers_ = 0;
  Signal finished_;
  alignas(128) std::atomic<bool> busy_{true};  // Until the workers have started.
  alignas(128) std::atomic<int64_t> pending_{0};
};

std::atomic<int> thread_count{0};
std::atomic<bool> is_timing{false};
std::atomic<Clock::rep> job_ticks{0};
std::atomic<Pool*> shared_pool{nullptr};  // Never freed: its workers outlive static destructors.

// A forked child has none of the workers, and starts a pool of its own.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { shared_pool = nullptr; });

Pool& SharedPool() {
  Pool* pool = shared_pool;
  if (pool) return *pool;
  Pool* fresh = new Pool(Threads());
  if (!shared_pool.compare_exchange_strong(pool, fresh)) {
    delete fresh;
    return *pool;
  }
  fresh->StartWorkers();
  return *fresh;
}

}  // namespace

int Threads() {
  if (thread_count == 0) thread_count = DefaultThreads();
  return thread_count;
}

void SetThreads(int count) {
  if (!shared_pool) thread_count = count;
}

int ThreadIndex() { return thread_index; }

double TimeJobs(bool on) {
  is_timing = on;
  return std::chrono::duration<double>(Clock::duration(job_ticks)).count();
}

void RunTasks(int64_t tasks, TaskRange run, const void* context) {
  if (tasks <= 1 || tasks > UINT32_MAX) return run(context, 0, tasks);
  const bool is_timed = is_timing.load(std::memory_order_relaxed);
  const auto start = is_timed ? Clock::now() : Clock::time_point();
  if (Threads() == 1 || !SharedPool().TryRun(tasks, run, context)) run(context, 0, tasks);
  if (is_timed) job_ticks += (Clock::now() - start).count();
}

namespace {

#if defined(__SANITIZE_ADDRESS__)
constexpr int64_t kMostKeptBytes = -1;  // The sanitizer sees only overruns of whole allocations.
#else
constexpr int64_t kMostKeptBytes = 2 << 20;  // For each thread. More would not stay in its cache.
#endif
std::atomic<Scratch::Memory*> kept_memory{nullptr};

}  // namespace

Scratch::Scratch(int64_t bytes) {
  if (bytes <= kMostKeptBytes) memory_.reset(kept_memory.exchange(nullptr));
  if (memory_ && memory_->stride >= bytes && memory_->threads == Threads()) return;
  const int64_t stride = WholeLines(bytes);
  memory_.reset(new Memory{stride, Threads(), Buffer(stride * Threads())});
}

Scratch::~Scratch() {
  if (memory_->stride <= kMostKeptBytes) delete kept_memory.exchange(memory_.release());
}

}  // namespace bitfold

// Runs a thread block's threads as coroutines, in orders that expose a missing barrier or wait.
//
// One warp runs as far as it can before the next starts. Shared memory starts as NaN, and a copy
// spoils its target at once, but arrives only when it is waited for.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "device.h"

namespace bitfold::cuda {
namespace {

constexpr int kStackBytes = 64 << 10, kMostThreads = 1024;

enum class State { kReady, kAtExchange, kAtBarrier, kDone };

struct Copy {
  uint8_t* to;
  const void* from;
};

struct Thread {
  ucontext_t context;
  State state;
  int exchanges;
  std::deque<std::vector<Copy>> groups;  // The last is still open.
  char stack[kStackBytes];
};

std::mutex launching;
Thread threads[kMostThreads];
Offer offers[2][kMostThreads];  // A lane may make its next offer before others have read the last.
ucontext_t scheduler;
const std::function<void()>* body;
std::vector<uint8_t> shared;
int thread_index, block_index;
Limits limits{132, 227 << 10};  // An H100's.

void Expect(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "block %d, thread %d: %s\n", block_index, thread_index, otherwise);
  std::abort();
}

void Pause(State state) {
  threads[thread_index].state = state;
  swapcontext(&threads[thread_index].context, &scheduler);
}

void Enter() {
  (*body)();
  for (const auto& group : threads[thread_index].groups) Expect(group.empty(), "a copy is left");
  Pause(State::kDone);
}

// Returns whether the warp has stopped at a barrier, rather than ended.
bool RunWarp(int warp) {
  State state;
  do {
    for (int lane = 0; lane < kWarp; ++lane) {
      thread_index = warp * kWarp + lane;
      if (threads[thread_index].state != State::kDone) {
        swapcontext(&scheduler, &threads[thread_index].context);
      }
      state = threads[warp * kWarp].state;
      Expect(threads[thread_index].state == state, "the lanes of a warp have parted");
    }
  } while (state == State::kAtExchange);
  return state == State::kAtBarrier;
}

void RunBlock(const Grid& grid) {
  shared = std::vector<uint8_t>(grid.shared_bytes, 0xFF);
  for (int i = 0; i < grid.threads; ++i) {
    Thread& thread = threads[i];
    thread.state = State::kReady, thread.exchanges = 0, thread.groups = {{}};
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack, thread.context.uc_stack.ss_size = kStackBytes;
    makecontext(&thread.context, Enter, 0);
  }
  const int warps = grid.threads / kWarp;
  for (int waiting = warps, round = block_index; waiting; ++round) {
    waiting = 0;
    for (int i = 0; i < warps; ++i) waiting += RunWarp(round % 2 ? warps - 1 - i : i);
    Expect(waiting == 0 || waiting == warps, "some warps have skipped a barrier");
  }
}

}  // namespace

int ThreadIndex() { return thread_index; }
int BlockIndex() { return block_index; }
uint8_t* Shared() { return shared.data(); }
Limits DeviceLimits() { return limits; }
void Barrier() { Pause(State::kAtBarrier); }
void EndCopyGroup() { threads[thread_index].groups.emplace_back(); }

const Offer* Exchange(const Offer& offer) {
  Offer* all = offers[threads[thread_index].exchanges++ % 2];
  all[thread_index] = offer;
  Pause(State::kAtExchange);
  return all + thread_index / kWarp * kWarp;
}

void StartCopy(uint8_t* to, const void* from) {
  Expect(Shared() <= to && to + 16 <= Shared() + shared.size(), "a copy leaves shared memory");
  Expect((to - Shared()) % 16 == 0 && uintptr_t(from) % 16 == 0, "a copy is not aligned");
  std::memset(to, 0xFF, 16);
  threads[thread_index].groups.back().push_back({to, from});
}

void FinishCopies(int pending) {
  auto& groups = threads[thread_index].groups;
  for (; int(groups.size()) > pending + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) std::memcpy(copy.to, copy.from, 16);
  }
}

void RunGrid(const Grid& grid, const std::function<void()>& kernel) {
  const std::lock_guard lock(launching);
  Expect(grid.threads <= kMostThreads && grid.threads % kWarp == 0, "the threads are not warps");
  Expect(grid.blocks > 0 && grid.shared_bytes <= limits.shared_bytes, "the launch would fail");
  body = &kernel;
  for (block_index = 0; block_index < int(grid.CheckedBlocks()); ++block_index) RunBlock(grid);
}

extern "C" __attribute__((visibility("default"))) void emulate_limits(int processors, int bytes) {
  limits = {processors, bytes};
}

}  // namespace bitfold::cuda

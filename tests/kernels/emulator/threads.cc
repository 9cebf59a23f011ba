// Runs a thread block's threads as coroutines, in orders that expose a missing barrier or wait.
//
// One warp runs as far as it can before the next starts, and so does one lane. Shared memory starts
// as NaN, and a copy spoils its target at once, but arrives only when it is waited for.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <vector>

#include "coroutine.h"
#include "device.h"

namespace bitfold::cuda {
namespace {

constexpr int kMostThreads = 1024;

enum class State { kAtExchange, kAtWarpBarrier, kAtBarrier, kDone };

struct Copy {
  uint8_t* to;
  const void* from;
};

struct Thread {
  State state;
  int exchanges;
  std::deque<std::vector<Copy>> groups{1};  // The last is still open.
};

std::mutex launching;
Thread threads[kMostThreads];
Coroutine coroutines[kMostThreads];
Offer offers[2][kMostThreads];  // A lane may make its next offer before others have read the last.
const std::function<void()>* body;
std::vector<uint8_t> shared;
int thread_index, block_index;
Limits limits{132, 227 << 10};  // An H100's.

void Pause(State state) {
  threads[thread_index].state = state;
  coroutines[thread_index].Yield();
}

// A coroutine serves the same thread of every block.
void Serve() {
  for (;;) {
    (*body)();
    auto& groups = threads[thread_index].groups;
    for (const auto& group : groups) Expect(group.empty(), "a copy is left");
    groups.resize(1);
    Pause(State::kDone);
  }
}

// Returns whether the warp has stopped at a barrier, rather than ended.
bool RunWarp(int warp, bool backward) {
  const int first = warp * kWarp + (backward ? kWarp - 1 : 0);
  const State& state = threads[first].state;
  do {
    for (int i = 0; i < kWarp; ++i) {
      thread_index = backward ? first - i : first + i;
      coroutines[thread_index].Resume(Serve);
      Expect(threads[thread_index].state == state, "the lanes of a warp have parted");
    }
  } while (state == State::kAtExchange || state == State::kAtWarpBarrier);
  return state == State::kAtBarrier;
}

void RunBlock(const Grid& grid) {
  std::fill(shared.begin(), shared.end(), 0xFF);
  for (int i = 0; i < grid.threads; ++i) threads[i].exchanges = 0;
  const int warps = grid.threads / kWarp;
  for (int waiting = warps, round = block_index; waiting; ++round) {
    waiting = 0;
    for (int i = 0; i < warps; ++i) {
      const int warp = round % 2 ? warps - 1 - i : i;
      waiting += RunWarp(warp, (block_index + warp) % 2);
    }
    Expect(waiting == 0 || waiting == warps, "some warps have skipped a barrier");
  }
}

}  // namespace

void Expect(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "block %d, thread %d: %s\n", block_index, thread_index, otherwise);
  std::abort();
}

int ThreadIndex() { return thread_index; }
int BlockIndex() { return block_index; }
uint8_t* Shared() { return shared.data(); }
Limits DeviceLimits() { return limits; }
void Barrier() { Pause(State::kAtBarrier); }
void SyncWarp() { Pause(State::kAtWarpBarrier); }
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
  shared = std::vector<uint8_t>(grid.shared_bytes);
  for (block_index = 0; block_index < int(grid.CheckedBlocks()); ++block_index) RunBlock(grid);
}

extern "C" __attribute__((visibility("default"))) void emulate_limits(int processors, int bytes) {
  limits = {processors, bytes};
}

}  // namespace bitfold::cuda

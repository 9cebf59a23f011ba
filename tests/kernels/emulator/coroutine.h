// Switches between stacks with no system call, which `swapcontext` makes every time.
#pragma once

#include <ucontext.h>

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

// The compiler's own jumps also pass by _FORTIFY_SOURCE and AddressSanitizer, which take a
// `longjmp` for the end of the frames that it leaves.
#define BITFOLD_SWITCHES [[gnu::noinline, gnu::no_sanitize_address]]

namespace bitfold::cuda {

class Coroutine {
 public:
  // Runs until the next `Yield`. The first call enters `entry`, which must never return.
  BITFOLD_SWITCHES void Resume(void (*entry)()) {
    void* frames;
    if (__builtin_setjmp(outside_)) return Arrive(frames);
    Leave(&frames, stack_, sizeof stack_);
    if (entry_) Jump(inside_);
    entry_ = entry, starting_ = this;
    Start();
  }

  BITFOLD_SWITCHES void Yield() {
    void* frames;
    if (__builtin_setjmp(inside_)) return Arrive(frames, &outer_stack_, &outer_bytes_);
    Leave(&frames, outer_stack_, outer_bytes_);
    Jump(outside_);
  }

 private:
  BITFOLD_SWITCHES static void Jump(void** to) { __builtin_longjmp(to, 1); }

  BITFOLD_SWITCHES void Start() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_, context.uc_stack.ss_size = sizeof stack_;
    makecontext(&context, Enter, 0);
    setcontext(&context);
  }

  BITFOLD_SWITCHES static void Enter() {
    Arrive(nullptr, &starting_->outer_stack_, &starting_->outer_bytes_);
    starting_->entry_();
  }

#ifdef __SANITIZE_ADDRESS__
  static constexpr auto Leave = __sanitizer_start_switch_fiber;
  BITFOLD_SWITCHES static void Arrive(void* frames, const void** from = {}, size_t* bytes = {}) {
    __sanitizer_finish_switch_fiber(frames, from, bytes);
  }
#else
  static void Leave(void** frames, const void*, size_t) { *frames = nullptr; }
  static void Arrive(void*, const void** = {}, size_t* = {}) {}
#endif

  static inline Coroutine* starting_;
  char stack_[256 << 10];
  void (*entry_)();
  void *inside_[5], *outside_[5];
  const void* outer_stack_;
  size_t outer_bytes_;
};

}  // namespace bitfold::cuda

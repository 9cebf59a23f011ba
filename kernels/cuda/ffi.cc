// The entry points on a GPU: XLA's handlers, and what ctypes calls.
#include "handlers/feedback.h"
#include "handlers/lookup.h"
#include "handlers/nearest.h"
#include "handlers/paged_attention.h"
#include "handlers/products.h"
#include "handlers/routing.h"
#include "handlers/sample.h"

namespace bitfold::cuda {

#pragma GCC visibility push(default)

// A CUDA graph replays a kernel without its handler, so on a GPU these count too few.
extern "C" int64_t bitfold_calls(int op) { return 0 <= op && op < kOps ? calls[op].load() : 0; }

#pragma GCC visibility pop

}  // namespace bitfold::cuda

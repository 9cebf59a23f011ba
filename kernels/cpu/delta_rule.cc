#include <algorithm>

#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kSerialWork = 30'000;  // Updates of the state that are not worth sharing.

}  // namespace

void RunDeltaRule(const Kernels& kernels, const DeltaRule& rule) {
  const int64_t heads = rule.batch * rule.heads, floats = heads * rule.keys * rule.values;
  if (rule.tokens == 0) {
    if (rule.new_state != rule.state) std::copy_n(rule.state, floats, rule.new_state);
    return;
  }
  const Scratch strips(rule.tokens > 1 ? rule.keys * kWidestStrip * sizeof(float) : 0);
  ParallelIf(1.0 * floats * rule.tokens > kSerialWork, heads, [&](int64_t begin, int64_t end) {
    const auto strip = reinterpret_cast<float*>(strips.Own());
    for (int64_t head = begin; head < end; ++head) {
      kernels.run_delta_head(rule, head / rule.heads, head % rule.heads, strip);
    }
  });
}

}  // namespace bitfold

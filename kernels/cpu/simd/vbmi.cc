// Matmul with trellis codes, compiled once more for CPUs that have AVX-512 VBMI beside VNNI. No
// other kernel gains from it, so it is not an instruction set of its own. The results are the same.
#include "multiply.h"

namespace bitfold {

extern const Kernels avx512vnni;

void MultiplyWithVbmi(const Product& p, int64_t begin, int64_t end) {
  if (p.weight->level_type != Levels::kTrellis || !p.stretch) {
    return avx512vnni.multiply(p, begin, end);
  }
  WithCodes(*p.weight, [&](auto codes) {
    using C = decltype(codes);
    if constexpr (C::kTrellis) {
      p.stretch > kBlock ? MultiplyRoundedTiles<C, true>(p, begin, end)
                         : MultiplyRoundedTiles<C, false>(p, begin, end);
    }
  });
}

}  // namespace bitfold

#include "targets.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace bitfold {

extern const Kernels avx512vnni, avx512, avx2, neon, portable;

const std::vector<const Kernels*>& Targets() {
  static const auto targets = [] {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C too.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") &&
                            __builtin_cpu_supports("avx512vl");
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512vnni);
    if (has_avx512) found.push_back(&avx512);
    if (has_avx2) found.push_back(&avx2);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon);
#elif defined(__aarch64__) && defined(__APPLE__)
    found.push_back(&neon);
#endif
    found.push_back(&portable);
    return found;
  }();
  return targets;
}

}  // namespace bitfold

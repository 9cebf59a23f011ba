// The two limits of the machine that builds this: reading memory, and multiplying bytes.
#include <cstdint>

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vector = int32_t __attribute__((vector_size(kBytes)));

// Reads `bytes` as `streams` runs side by side: which number is fastest depends on the CPU.
extern "C" int32_t read_memory(const char* data, int64_t bytes, int64_t streams) {
  Vector all{};
  const int64_t length = (bytes / streams - 4096) / 320 * 320;
  for (int64_t at = 0; at < length; at += 320) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      for (int i = 0; i < 320; i += kBytes) {
        Vector next;
        __builtin_memcpy(&next, data + stream * length + at + i, kBytes);
        all ^= next;
      }
    }
  }
  int32_t result = 0;
  for (int lane = 0; lane < kBytes / 4; ++lane) result ^= all[lane];
  return result;
}

// Returns how many operations it did, counting a multiply and an add for each pair of bytes.
extern "C" int64_t multiply_bytes(int64_t rounds) {
  constexpr int kChains = 12;
  Vector sums[kChains] = {}, x{};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
#if defined(__AVX512VNNI__)
      asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x));
#elif defined(__AVXVNNI__)
      asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x));
#elif defined(__AVX2__)
      Vector pairs;
      asm volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(x));
#elif defined(__ARM_FEATURE_DOTPROD)
      asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(x));
#else
#error "This CPU has no instruction that multiplies bytes."
#endif
    }
  }
  return rounds * kChains * kBytes * 2;
}

// All that the kernels ask of CUDA. tests/kernels/emulator/device.h gives the same names on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

#include "ops.h"

#define BITFOLD_DEVICE __device__ __forceinline__
#define BITFOLD_KERNEL(threads, blocks) __global__ void __launch_bounds__(threads, blocks)
#define BITFOLD_ARGUMENT const __grid_constant__  // Is read in place, even at a varying index.
#define BITFOLD_UNROLL _Pragma("unroll")
#define BITFOLD_NO_UNROLL _Pragma("unroll 1")

namespace bitfold::cuda {

BITFOLD_DEVICE int ThreadIndex() { return threadIdx.x; }
BITFOLD_DEVICE int BlockIndex() { return blockIdx.x; }
BITFOLD_DEVICE void Barrier() { __syncthreads(); }
BITFOLD_DEVICE void SyncWarp() { __syncwarp(); }  // Unlike a shuffle, it orders memory too.

BITFOLD_DEVICE uint8_t* Shared() {
  extern __shared__ __align__(16) uint8_t shared[];
  return shared;
}

// Each of the selector's four low nibbles picks a byte of `low` or `high` by its low three bits. If
// its top bit is set, it gives 0 or 255 instead, as that byte's top bit is.
BITFOLD_DEVICE uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Only the low five bits of `bits` count.
BITFOLD_DEVICE uint32_t RotateLeft(uint32_t word, int bits) {
  return __funnelshift_l(word, word, bits);
}

BITFOLD_DEVICE uint32_t HighProduct(uint32_t a, uint32_t b) { return __umulhi(a, b); }
BITFOLD_DEVICE int RoundToInt(float value) { return __float2int_rn(value); }
BITFOLD_DEVICE uint32_t BitsOf(float value) { return __float_as_uint(value); }

// Is `(a & mask) ^ b`. With two constants among them, the compiler would take two instructions.
BITFOLD_DEVICE uint32_t MaskThenXor(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// Hides how a pointer was worked out, so that constant offsets from it stay in their instructions.
// The compiler would otherwise add them to other terms before a loop, and take a register for each.
BITFOLD_DEVICE const uint8_t* Opaque(const uint8_t* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Loads 16 aligned bytes that no kernel is writing, and that this one will not need again. Given
// the condition as a branch, the compiler would work each address out anew inside it.
BITFOLD_DEVICE void LoadOnceIf(bool condition, uint32_t (&words)[4], const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %5, 0;"
      "@p ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(int(condition)));
}

// These need every lane of the warp.
BITFOLD_DEVICE uint32_t Ballot(bool vote) { return __ballot_sync(~0u, vote); }
BITFOLD_DEVICE int FromLane(int value, int lane) { return __shfl_sync(~0u, value, lane); }
BITFOLD_DEVICE uint32_t FromLaneOfFour(uint32_t value, int lane) {
  return __shfl_sync(~0u, value, lane, 4);
}
BITFOLD_DEVICE float FromPartner(float value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

// Adds one to a counter that other threads may add to. The order of integer sums cannot matter.
BITFOLD_DEVICE void Increment(int* counter) { atomicAdd(counter, 1); }

BITFOLD_DEVICE int LowestBit(uint64_t bits) { return __ffsll(bits) - 1; }
BITFOLD_DEVICE float FromBits(uint32_t bits) { return __uint_as_float(bits); }
BITFOLD_DEVICE float FromFloat16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

__host__ __device__ inline uint16_t ToHalf(Float type, float value) {
  return type == Float::kFloat16 ? __half_raw(__float2half_rn(value)).x
                                 : __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
}

// A pair is two 16-bit floats in a word, the first in its low half.
template <Float kType>
BITFOLD_DEVICE uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  if constexpr (kType == Float::kFloat16) {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  } else {  // Ampere has no other arithmetic on these.
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(difference) : "r"(a), "r"(b), "r"(0xBF80BF80));
  }
  return difference;
}

// Adds A [16, 16] times B [16, 8] to C, on the tensor cores. With g = lane / 4 and t = lane % 4:
// a[0] and a[2] are of row g, and a[1] and a[3] of row g + 8. They meet the pairs b0 and b1 of
// column g, a[0] and a[1] the first. c[0], c[1] are row g and c[2], c[3] row g + 8, at 2t and 2t
// + 1.
template <Float kType>
BITFOLD_DEVICE void MultiplyTiles(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BITFOLD_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Float::kFloat16) {
    BITFOLD_MMA("f16");
  } else {
    BITFOLD_MMA("bf16");
  }
#undef BITFOLD_MMA
}

// Rounds two floats to nearest, into a pair.
template <Float kType>
BITFOLD_DEVICE uint32_t ToPair(float first, float second) {
  uint32_t pair;
  if constexpr (kType == Float::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

// One instruction, which is within 2 ulp and flushes subnormals to 0.
BITFOLD_DEVICE float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

BITFOLD_DEVICE int CountBits(uint32_t bits) { return __popc(bits); }

// Counts a thread block in, and returns how many came before it. If one thread calls this between
// two barriers, its whole block sees what those blocks wrote, as in a cooperative grid's `sync`.
BITFOLD_DEVICE int Arrive(int* counter) {
  __threadfence();
  const int before = atomicAdd(counter, 1);
  __threadfence();
  return before;
}

// As `MultiplyTiles`, for A [16, 32] and B [32, 8] of int8. Each word holds four of them.
BITFOLD_DEVICE void MultiplyBytes(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Starts to copy 16 aligned bytes into shared memory.
BITFOLD_DEVICE void StartCopy(uint8_t* to, const void* from) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

BITFOLD_DEVICE void EndCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the last `kPending`.
template <int kPending>
BITFOLD_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline Limits DeviceLimits() {
  int device, generation;
  Limits limits;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device));
  if (generation < 8) throw std::runtime_error("the CUDA kernels need an Ampere or newer GPU");
  Check(cudaDeviceGetAttribute(&limits.processors, cudaDevAttrMultiProcessorCount, device));
  Check(cudaDeviceGetAttribute(&limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               device));
  return limits;
}

// It neither allocates nor waits, so that a CUDA graph can record it.
template <typename... Args>
void Launch(void (*kernel)(Args...), const Grid& grid, Stream stream, Args... args) {
  // Always the same value, since another thread may be about to launch this kernel.
  const int most = DeviceLimits().shared_bytes;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  kernel<<<grid.CheckedBlocks(), grid.threads, grid.shared_bytes, stream>>>(args...);
  Check(cudaGetLastError());
}

}  // namespace bitfold::cuda

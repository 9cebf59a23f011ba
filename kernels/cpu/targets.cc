#include "targets.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <random>

#include "ops.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace bitfold {

extern const Kernels avx512vnni, avx512, avxvnni, avx2, neon, portable;
extern const MatrixUnit amx, amx_loops, i8mm;

namespace {

Kernels WithUnit(Kernels kernels, const char* name, const MatrixUnit& unit) {
  kernels.name = name, kernels.matrix_unit = &unit;
  return kernels;
}

// A small product that takes every shape of block. All its sums are exact in float32.
std::vector<float> TrialProduct(const Kernels& kernels, int64_t group_blocks) {
  constexpr int64_t kRows = 35, kTiles = 3, kBlocks = 3, kBits = 4;
  std::minstd_rand random;
  std::vector<float> x(kRows * kBlocks * kBlock), y(kRows * kTiles * kTile);
  std::vector<uint32_t> codes(kTiles * kBlocks * kBits * kTile);
  std::vector<uint16_t> scales(kTiles * kBlocks * kTile);
  for (float& value : x) value = int(random() % 256) - 128;
  for (uint32_t& word : codes) word = random();
  for (uint16_t& scale : scales) scale = 0x3c00 + (random() % 3 << 10);  // 1, 2 or 4.
  Weight w{};
  w.codes = codes.data(), w.scales = scales.data();
  w.tiles = w.matrix_tiles = kTiles, w.blocks = kBlocks, w.bits = kBits, w.scale_bytes = 2;
  w.group_blocks = group_blocks, w.groups = CeilDiv(kBlocks, group_blocks), w.unit = 1;
  const int32_t first = 0;
  Matmul(kernels, {x.data(), kRows, kBlocks * kBlock, 1, nullptr, Rounding::kWhole},
         {{w, &first, kTiles * kTile, y.data(), {}}});
  return y;
}

#if defined(__x86_64__)

// Linux lends the tile registers only to a process that asks. Returns why it does not, if so.
[[maybe_unused]] const char* AskForTiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) ? std::strerror(errno) : nullptr;
#else
  return "it is not Linux";
#endif
}

void AddFasterThanPortable(Targets& targets) {
  // Under Zig, __builtin_cpu_supports always says no.
  unsigned a, b, c, d, basic = 0, extended = 0, later = 0, tiles = 0, latest = 0, saved = 0;
  __get_cpuid(1, &a, &b, &basic, &d);
  if (__get_cpuid_count(7, 0, &a, &extended, &later, &tiles) && a >= 1) {
    __get_cpuid_count(7, 1, &latest, &b, &c, &d);
  }
  // XCR0 says which registers the system saves: bits 1 and 2 for AVX, 5 to 7 for AVX-512, and 17
  // and 18 for AMX.
  if (basic & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  const auto all = [](unsigned have, unsigned want) { return (have & want) == want; };
  const bool has_avx2 =
      all(saved, 0x06) && all(basic, bit_AVX | bit_FMA | bit_F16C) && all(extended, bit_AVX2);
  const bool has_avx512 = has_avx2 && all(saved, 0xe0) &&
                          all(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool has_avx512vnni = has_avx512 && all(later, bit_AVX512VNNI);
  const bool has_avxvnni = has_avx2 && all(latest, 1 << 4);
  const bool has_amx = has_avx512vnni && all(tiles, 3 << 24);  // AMX-TILE and AMX-INT8.

  const auto add = [&](const Kernels& set) { targets.usable.insert(targets.usable.begin(), set); };
  if (has_avx2) add(avx2);
#if defined(BITFOLD_RECENT_SETS)
  if (has_avxvnni) add(avxvnni);
#endif
  if (has_avx512) add(avx512);
  if (has_avx512vnni) add(avx512vnni);
#if defined(BITFOLD_RECENT_SETS)
  if (!has_amx) return;
  if (const char* reason = all(saved, 3 << 17) ? AskForTiles() : "it does not save its registers") {
    targets.notice = std::string("the system refuses AMX: ") + reason;
    return;
  }
  targets.AddIfRight("amx", amx);
#else
  if (has_amx || (has_avxvnni && !has_avx512)) {
    targets.notice = "its compiler knew neither AMX nor AVX-VNNI, as GCC 11 and Clang 12 do";
  }
#endif
}

#elif defined(__aarch64__)

void AddFasterThanPortable(Targets& targets) {
#if defined(__APPLE__)
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
#else
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
  const bool has_i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // HWCAP2_I8MM, which old headers lack.
#endif
  targets.usable.insert(targets.usable.begin(), neon);
#if defined(BITFOLD_RECENT_SETS)
  if (has_i8mm) targets.AddIfRight("i8mm", i8mm);
#else
  if (has_i8mm) targets.notice = "its compiler did not know i8mm, as GCC 10 and Clang 11 do";
#endif
}

#else

void AddFasterThanPortable(Targets&) {}

#endif

}  // namespace

void Targets::AddIfRight(const char* name, const MatrixUnit& unit) {
  const Kernels candidate = WithUnit(usable[0], name, unit);
  for (const int64_t group_blocks : {1, 2}) {
    if (TrialProduct(candidate, group_blocks) != TrialProduct(usable[0], group_blocks)) {
      notice = std::string("a trial product on ") + name + " was wrong. Please report that";
      return;
    }
  }
  usable.insert(usable.begin(), candidate);
}

const Targets& FoundTargets() {
  static const Targets found = [] {
    Targets targets{{portable}, {}};
    AddFasterThanPortable(targets);
    return targets;
  }();
  return found;
}

const Kernels* TargetNamed(std::string_view name) {
  const std::vector<Kernels>& usable = FoundTargets().usable;
  for (const Kernels& kernels : usable) {
    if (kernels.name == name) return &kernels;
  }
  static const Kernels stand_in = WithUnit(usable[0], "amx-loops", amx_loops);
  return stand_in.name == name ? &stand_in : nullptr;
}

}  // namespace bitfold

#include "targets.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "ops.h"
#include "pool.h"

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
void MultiplyWithVbmi(const Product& product, int64_t begin, int64_t end);

namespace {

Kernels WithUnit(Kernels kernels, const char* name, const MatrixUnit& unit) {
  kernels.name = name, kernels.matrix_unit = &unit;
  return kernels;
}

// Whether a matrix unit gives the vectors' results for a small product. That takes every shape of
// block, its sums are exact in float32, and it stays on this thread.
bool PassesTrial(const Kernels& kernels, const MatrixUnit& unit, int stretch) {
  constexpr int64_t kRows = 35, kTiles = 3, kBlocks = 3, kBits = 4, kDepth = kBlocks * kBlock;
  std::minstd_rand random;
  const float one = 1;
  Weight w{};
  w.tiles = w.matrix_tiles = kTiles, w.blocks = kBlocks, w.bits = kBits, w.unit = 1;
  w.group_blocks = CeilDiv(stretch, kBlock), w.groups = CeilDiv(kDepth, stretch), w.scale_bytes = 2;
  if (stretch < kBlock) {  // As nvfp4.
    w.level_type = Levels::kTable, w.scale_type = Scales::kE4M3, w.scale_bytes = 1;
    w.matrix_scales = &one, w.half_groups = true;
    std::iota(w.level_bytes, w.level_bytes + 16, -8);
  }
  std::vector<float> x(kRows * kDepth), theirs(kRows * kTiles * kTile), ours(theirs.size());
  std::vector<uint32_t> codes(kTiles * kBlocks * kBits * kTile);
  std::vector<uint16_t> scales(kTiles * w.groups * kTile);
  for (float& value : x) value = int(random() % 256) - 128;
  for (uint32_t& word : codes) word = random();
  for (uint16_t& scale : scales) scale = 0x3800 + random() % 2 * 0x800;  // Powers of 2, or 0.
  w.codes = codes.data(), w.scales = scales.data();

  std::vector<RoundedBlock> rounded(kRows * kBlocks);
  kernels.round_rows(x.data(), kRows, kDepth, Rounding::kWhole, stretch, rounded.data());
  const int64_t group_bytes = unit.group_bytes(kBlocks, stretch);
  const Buffer groups(kRows * group_bytes), scratch(unit.scratch_bytes(kBlocks, stretch));
  for (int64_t row = 0; row < kRows; row += unit.group_rows) {
    unit.arrange(&rounded[row * kBlocks], std::min<int64_t>(unit.group_rows, kRows - row), kBlocks,
                 stretch, groups.data() + row / unit.group_rows * group_bytes);
  }
  Product product{&w, rounded.data(), theirs.data(), {}, kRows, 0, kTiles * kTile, stretch};
  kernels.multiply(product, 0, kTiles);
  product.x = groups.data(), product.y = ours.data();
  unit.multiply(product, 0, kTiles, scratch.data());
  return ours == theirs;
}

// Whoever forces another path gets none of a matrix unit's instructions, not even in a trial.
[[maybe_unused]] bool IsWanted(const char* name) {
  const char* forced = std::getenv("BITFOLD_KERNELS");
  return !forced || !forced[std::strspn(forced, " ")] || strcasestr(forced, name);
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
  if (has_avx512vnni && all(later, bit_AVX512VBMI)) targets.usable[0].multiply = MultiplyWithVbmi;
#if defined(BITFOLD_RECENT_SETS)
  if (!has_amx || !IsWanted("amx")) return;
  if (const char* reason = all(saved, 3 << 17) ? AskForTiles() : "it does not save its registers") {
    targets.notice = std::string("the system refuses AMX: ") + reason;
    return;
  }
  targets.AddIfRight("amx", amx);
#else
  if (has_amx || (has_avxvnni && !has_avx512)) {
    targets.notice =
        "it was built without AMX and AVX-VNNI, which need GCC 11 with binutils 2.36, or Clang 12";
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
  if (has_i8mm && IsWanted("i8mm")) targets.AddIfRight("i8mm", i8mm);
#else
  if (has_i8mm) targets.notice = "it was built without i8mm, which needs GCC 10 or Clang 11";
#endif
}

#else

void AddFasterThanPortable(Targets&) {}

#endif

}  // namespace

void Targets::AddIfRight(const char* name, const MatrixUnit& unit) {
  for (const int stretch : {16, 32, 64}) {
    if (!PassesTrial(usable[0], unit, stretch)) {
      notice = std::string("a trial product on ") + name + " was wrong. Please report that";
      return;
    }
  }
  usable.insert(usable.begin(), WithUnit(usable[0], name, unit));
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

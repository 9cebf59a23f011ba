// Runs the compiled AMX path on a CPU that has AVX-512 but no AMX: each tile instruction traps, and
// is decoded and done by plain loops. It exits with 0 if the results are VNNI's, bit for bit.
#include <signal.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>
#include <random>

#include "ops.h"
#include "simd/amx_loops.h"
#include "targets.h"

namespace bitfold {

extern const MatrixUnit amx;

namespace {

// The encodings are those of Intel's manual: a VEX prefix of three bytes, an opcode, and ModRM.
void Emulate(int, siginfo_t*, void* context) {
  greg_t* saved = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto general = [&](int number) {
    constexpr int kFirst[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX,
                              REG_RSP, REG_RBP, REG_RSI, REG_RDI};
    return saved[number < 8 ? kFirst[number] : REG_R8 + number - 8];
  };
  const auto* code = reinterpret_cast<const uint8_t*>(saved[REG_RIP]);
  TrapUnless(code[0] == 0xc4 && (code[1] & 31) == 2);
  const int high_index = ~code[1] >> 3 & 8, high_base = ~code[1] >> 2 & 8;
  const int third = ~code[2] >> 3 & 15, prefix = code[2] & 3, opcode = code[3];
  const int mode = code[4] >> 6, first = code[4] >> 3 & 7, second = code[4] & 7;
  code += 5;
  int64_t address = 0, stride = 0;
  if (mode != 3) {
    int base = second;
    if (second == 4) {
      const int index = (*code >> 3 & 7) | high_index;
      stride = index == 4 ? 0 : general(index) << (*code >> 6), base = *code++ & 7;
    }
    TrapUnless(mode != 0 || base != 5);  // No operand here lacks a base register.
    int32_t offset = mode == 1 ? int8_t(*code) : 0;
    if (mode == 2) std::memcpy(&offset, code, 4);
    address = general(base | high_base) + offset, code += mode * mode;
  }
  char* memory = reinterpret_cast<char*>(address);
  constexpr int kNone = 0, kF3 = 2, kF2 = 3;
  switch (opcode << 2 | prefix) {
    case 0x49 << 2 | kNone:
      mode == 3 ? ReleaseTiles() : ConfigureTiles(*reinterpret_cast<TileConfig*>(memory + stride));
      break;
    case 0x49 << 2 | kF2:
      Zero(Configured(first));
      break;
    case 0x4b << 2 | kF2:
      LoadRows(Configured(first), memory, stride);
      break;
    case 0x4b << 2 | kF3:
      StoreRows(Configured(first), memory, stride);
      break;
    case 0x5e << 2 | kF2:
      AddProduct(Configured(first), Configured(second), Configured(third));
      break;
    default:
      TrapUnless(false);
  }
  saved[REG_RIP] = reinterpret_cast<greg_t>(code);
}

std::minstd_rand random;

template <typename T>
std::vector<T> Random(int64_t count, int low, int values) {
  std::vector<T> array(count);
  for (T& value : array) value = low + int(random() % values);
  return array;
}

bool AgreeOnARandomProduct(const Kernels& tiles, const Kernels& vectors) {
  const int64_t rows = 16 + random() % 60, depth = 1 + random() % 400;
  const int kind = random() % 5;  // Integers, with zero points, a table, nvfp4 and a trellis.
  Weight w{};
  w.tiles = w.matrix_tiles = 1 + random() % 5, w.blocks = CeilDiv(depth, kBlock);
  w.bits = kind < 2 ? 2 + random() % 7 : 4, w.unit = kind == 2 || kind == 3 ? 0.3f : 1;
  w.group_blocks = kind == 3 ? 1 : 1 << random() % 5, w.scale_bytes = kind == 3 ? 1 : 2;
  w.groups = CeilDiv(depth, kind == 3 ? kBlock / 2 : w.group_blocks * kBlock);
  const auto codes = Random<uint8_t>(w.tiles * w.blocks * w.bits * kTile * 4, 0, 256);
  const auto scales = Random<uint8_t>(w.tiles * w.groups * kTile * w.scale_bytes, 0x30, 16);
  const auto zeros = Random<uint8_t>(w.tiles * w.groups * kTile, 0, 1 << w.bits);
  const float matrix_scale = 1.7f;
  w.codes = reinterpret_cast<const uint32_t*>(codes.data()), w.scales = scales.data();
  if (kind == 1) w.zeros = zeros.data();
  if (kind >= 2) w.level_type = kind == 4 ? Levels::kTrellis : Levels::kTable;
  if (kind == 3) w.scale_type = Scales::kE4M3, w.matrix_scales = &matrix_scale;
  w.half_groups = kind == 3;
  for (int8_t& level : w.trellis_levels) level = int(random() % 64) - 32;
  for (int8_t& level : w.level_bytes) level = int(random() % 255) - 127;

  const auto x = Random<float>(rows * depth, -1000, 2000);
  const int32_t first = random() % kTile;
  const int64_t count = 1 + random() % (w.tiles * kTile - first);
  const Activations in{x.data(), rows,    depth,
                       1,        nullptr, random() % 2 ? Rounding::kByRow : Rounding::kByBlock};
  std::vector<float> ours(rows * count), theirs(rows * count);
  Matmul(tiles, in, {{w, &first, count, ours.data(), {}}});
  Matmul(vectors, in, {{w, &first, count, theirs.data(), {}}});
  return ours == theirs;
}

const char* Failure() {
  Targets targets = FoundTargets();
  MatrixUnit broken = amx;
  broken.multiply = [](const Product& p, int64_t begin, int64_t end, char* scratch) {
    amx.multiply(p, begin, end, scratch);
    if (begin == 0) p.y[0] += 1;
  };
  targets.AddIfRight("amx", broken);
  if (targets.usable[0].matrix_unit || targets.notice.empty()) return "a wrong unit was accepted";
  targets.AddIfRight("amx", amx);
  if (!targets.usable[0].matrix_unit) return "the right unit was refused";
  for (int trial = 0; trial < 300; ++trial) {
    if (!AgreeOnARandomProduct(targets.usable[0], targets.usable[1])) return "a product differs";
  }
  return nullptr;
}

}  // namespace
}  // namespace bitfold

int main() {
  struct sigaction action = {};
  action.sa_sigaction = bitfold::Emulate, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
  const char* failure = bitfold::Failure();
  return failure && std::puts(failure);
}

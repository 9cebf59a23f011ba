#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <new>

#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kSampledCodes = 31;
constexpr double kSerialWork = 100'000;  // Multiply-adds that are not worth sharing.
constexpr std::align_val_t kLine{64};

struct FreeAligned {
  void operator()(void* memory) const { operator delete(memory, kLine); }
};

// Uninitialized, and null if memory has run out.
template <typename T>
std::unique_ptr<T[], FreeAligned> Allocate(int64_t count) {
  return std::unique_ptr<T[], FreeAligned>(
      static_cast<T*>(operator new(count * sizeof(T), kLine, std::nothrow)));
}

// The screen is finest near its origin. Unlike a mean, a median is not dragged off by dead codes.
float Median(const float* numbers, int64_t stride, int64_t count) {
  float sample[kSampledCodes];
  const int64_t size = std::min(count, kSampledCodes);
  for (int64_t i = 0; i < size; ++i) {
    const float number = numbers[i * count / size * stride];
    sample[i] = std::abs(number) < 0x1p50f ? number : 0;
  }
  std::nth_element(sample, sample + size / 2, sample + size);
  return sample[size / 2];
}

}  // namespace

void Nearest(const Kernels& kernels, const CodeSearch& s) {
  const int64_t tiles = CeilDiv(s.count, kTile), pairs = CeilDiv(s.depth, 2);
  const int64_t padded = tiles * kTile, width = s.groups * s.depth;
  const auto exact = Allocate<float>(padded * width), centres = Allocate<float>(width);
  const auto terms = Allocate<float>(2 * padded * s.groups);
  const auto rounded = Allocate<int32_t>(padded * s.groups * pairs);
  if (!exact || !centres || !terms || !rounded) throw std::bad_alloc();
  const auto book = [&](int64_t group) {
    return Codebook{&exact[group * padded * s.depth],
                    &rounded[group * padded * pairs],
                    &terms[2 * group * padded],
                    &terms[(2 * group + 1) * padded],
                    &centres[group * s.depth],
                    tiles,
                    s.depth,
                    pairs,
                    s.by_dot};
  };

  for (int64_t i = 0; i < width; ++i)
    centres[i] = s.by_dot ? 0 : Median(s.codes + i, width, s.count);
  ParallelIf(8.0 * padded * width > kSerialWork, s.groups * tiles, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / tiles;
      kernels.prepare_codes(book(group), s.codes + group * s.depth, width, s.count, task % tiles);
    }
  });

  const int64_t step = kernels.search_rows, blocks = CeilDiv(s.rows, step);
  std::atomic<bool> failed = false;  // A task must not throw.
  const double work = 1.0 * s.rows * padded * width;
  ParallelIf(work > kSerialWork, s.groups * blocks, [&](int64_t begin, int64_t end) {
    const auto rows = Allocate<int32_t>(pairs * step);
    const auto bounds = Allocate<float>(tiles * step);
    if (!rows || !bounds) return failed.store(true);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / blocks, row = task % blocks * step, at = row * s.groups + group;
      kernels.search(book(group), {s.x + at * s.depth, s.ids + at, s.costs + at,
                                   std::min(step, s.rows - row), s.groups, &rows[0], &bounds[0]});
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace bitfold

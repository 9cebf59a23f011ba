#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "ops.h"
#include "pool.h"

namespace bitfold {
namespace {

constexpr int64_t kMostPlaces = 64, kTaskFloats = 4096;  // The size of a task.
constexpr int64_t kSerialWork = 30'000;                  // Multiply-adds not worth sharing.

}  // namespace

void Convolve(const Kernels& kernels, const Depthwise& job, const float* weights) {
  const Windows& windows = job.windows;
  const int64_t channels = windows.channels, taps = windows.taps();
  const int64_t places = job.images * windows.places();
  const int64_t step = std::clamp<int64_t>(kTaskFloats / channels / 4 * 4, 4, kMostPlaces);
  const std::vector<float> padding(channels, weights ? 0 : -INFINITY);
  const Scratch scratch(step * taps * sizeof(float*));
  const bool large = 1.0 * places * taps * channels > kSerialWork;
  ParallelIf(large, CeilDiv(places, step), [&](int64_t begin, int64_t end) {
    const auto pixels = reinterpret_cast<const float**>(scratch.Own());
    Place place(windows, begin * step);
    for (int64_t first = begin * step; first < std::min(end * step, places); first += step) {
      const int64_t count = std::min(step, places - first);
      const float** next = pixels;
      for (int64_t i = 0; i < count; ++i, place.Advance()) {
        next = place.ListPixels(job.x, channels, padding.data(), next);
      }
      kernels.combine_taps({pixels, weights, &job.epilogue, job.y, first, count, taps, channels});
    }
  });
}

void Convolve(const Kernels& kernels, const Depthwise& job, const Weight& weight) {
  const int64_t channels = job.windows.channels, taps = job.windows.taps();
  std::vector<int32_t> ids(channels);
  std::iota(ids.begin(), ids.end(), 0);
  const std::unique_ptr<float[]> columns(new float[2 * channels * taps]);
  float* weights = columns.get() + channels * taps;
  Lookup(kernels, weight, ids.data(), channels, taps, columns.get());
  kernels.transpose(columns.get(), channels, taps, weights);
  Convolve(kernels, job, weights);
}

}  // namespace bitfold

// The geometry of a convolution: which pixels each place of its result reads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace bitfold {

// Along one axis, as bitfold/ops/windows.py defines it.
struct Window {
  int64_t size = 1, places = 1, taps = 1, stride = 1, dilation = 1, padding = 0;

  int64_t Pixel(int64_t place, int64_t tap) const {
    return place * stride + tap * dilation - padding;
  }
  bool Holds(int64_t pixel) const { return 0 <= pixel && pixel < size; }
};

struct Windows {
  static constexpr int kAxes = 3;  // Those that a convolution lacks come first.
  Window axes[kAxes];
  int64_t channels;

  int64_t pixels() const { return axes[0].size * axes[1].size * axes[2].size; }
  int64_t places() const { return axes[0].places * axes[1].places * axes[2].places; }
  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
};

// Walks the places of all images in order.
class Place {
 public:
  Place(const Windows& windows, int64_t index) : axes_(windows.axes) {
    for (int axis = Windows::kAxes - 1; axis >= 0 && index > 0; --axis) {
      at_[axis] = index % axes_[axis].places, index /= axes_[axis].places;
    }
    image_ = index;
  }

  // The steps must not pass the end of a line.
  void Advance(int64_t steps = 1) {
    at_[Windows::kAxes - 1] += steps - 1;
    for (int axis = Windows::kAxes - 1; axis >= 0; --axis) {
      if (++at_[axis] < axes_[axis].places) return;
      at_[axis] = 0;
    }
    ++image_;
  }

  // How many places from this one on read the same lines of pixels, and no padding beside them.
  int64_t AlikeAhead() const {
    const Window& width = axes_[2];
    const int64_t room = width.size - 1 - width.Pixel(at_[2], width.taps - 1);
    if (width.Pixel(at_[2], 0) < 0 || room < 0) return 1;
    return std::min(room / width.stride + 1, width.places - at_[2]);
  }

  // Goes through the taps in order. It calls `inside(pixel, count)` for those that read adjacent
  // pixels, counted over all images, and `outside(count)` for those that read padding.
  template <typename Inside, typename Outside>
  void ForRuns(Inside inside, Outside outside) const {
    const Window depth = axes_[0], height = axes_[1], width = axes_[2];
    const int64_t left = width.Pixel(at_[2], 0);
    const bool is_one_run = width.dilation == 1 && left >= 0 && left + width.taps <= width.size;
    for (int64_t i = 0; i < depth.taps; ++i) {
      for (int64_t j = 0; j < height.taps; ++j) {
        const int64_t z = depth.Pixel(at_[0], i), y = height.Pixel(at_[1], j);
        if (!depth.Holds(z) || !height.Holds(y)) {
          outside(width.taps);
          continue;
        }
        const int64_t line = ((image_ * depth.size + z) * height.size + y) * width.size;
        if (is_one_run) {
          inside(line + left, width.taps);
          continue;
        }
        for (int64_t k = 0, x = left; k < width.taps; ++k, x += width.dilation) {
          width.Holds(x) ? inside(line + x, 1) : outside(1);
        }
      }
    }
  }

  // Lists where each tap's pixel starts, and returns the end of the list.
  const float** ListPixels(const float* images, int64_t channels, const float* padding,
                           const float** out) const {
    ForRuns(
        [&](int64_t pixel, int64_t count) {
          for (; count > 0; --count) *out++ = images + pixel++ * channels;
        },
        [&](int64_t count) { out = std::fill_n(out, count, padding); });
    return out;
  }

  // Copies the patch of `images`, whose pixels have `length` elements each, and returns its end.
  template <typename T>
  T* CopyPatch(const T* images, int64_t length, T* out) const {
    ForRuns([&](int64_t pixel,
                int64_t count) { out = std::copy_n(images + pixel * length, count * length, out); },
            [&](int64_t count) { out = std::fill_n(out, count * length, T{}); });
    return out;
  }

 private:
  const Window* axes_;
  int64_t image_, at_[Windows::kAxes] = {};
};

}  // namespace bitfold

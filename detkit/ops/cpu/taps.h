// RoIAlign along one axis. Bilinear sampling on a regular grid is separable, so a bin is a
// weighted sum of rows times a weighted sum of columns, and samples that share a pixel merge.
#pragma once

#include <cmath>

#include "runtime.h"

namespace detkit {

template <class T>
struct Tap {
  int64_t pixel;
  T weight;
};

template <class T>
struct TapRange {
  const Tap<T>*first, *last;

  const Tap<T>* begin() const { return first; }
  const Tap<T>* end() const { return last; }
};

// The taps of many bins, end to end.
template <class T>
class TapTable {
 public:
  TapRange<T> operator[](int64_t bin) const {
    return {taps_.data() + starts_[bin], taps_.data() + starts_[bin + 1]};
  }

  // The taps of `count` bins in a row.
  TapRange<T> span(int64_t bin, int64_t count) const {
    return {(*this)[bin].first, (*this)[bin + count - 1].last};
  }

  void clear() { taps_.clear(), starts_.resize(1); }

  // Appends the `bins` bins between two box edges, on an axis of `size` pixels.
  void add_axis(T low, T high, T scale, int64_t size, int64_t bins, int64_t ratio, bool aligned) {
    const T shift = aligned ? T(0.5) : T(0);
    const T start = rounded(low * scale) - shift;
    const T length = (rounded(high * scale) - shift) - start;
    const T step = (aligned ? length : std::max(length, T(1))) / T(bins);
    const T samples = ratio > 0 ? T(ratio) : std::ceil(step);
    const bool usable = std::isfinite(length) && samples >= 1 && size > 0;
    for (int64_t bin = 0; bin < bins; ++bin) {
      if (usable) add_bin(start + rounded(T(bin) * step), step, samples, size, ratio > 0);
      starts_.push_back(taps_.size());
    }
  }

 private:
  // Keeps a product from fusing with the next sum, so that every build samples the same places.
  static T rounded(T value) {
    volatile T stored = value;
    return stored;
  }

  void add_bin(T origin, T step, T samples, int64_t size, bool fixed_grid) {
    // An adaptive grid grows with the box, but its samples are over half a pixel apart: only
    // this window of them can fall on the map, however large the box is.
    T first = 0, count = samples;
    if (!fixed_grid) {
      first = std::max(T(0), std::floor((-1 - origin) / (step / samples)) - 1);
      count = std::min(samples - first, T(2 * size + 8));
    }
    for (int64_t offset = 0; T(offset) < count; ++offset) {
      const T position = origin + (first + T(offset) + T(0.5)) * step / samples;
      if (!(position >= -1 && position <= T(size))) continue;  // written so that NaN is outside
      const T inside = std::max(position, T(0));
      const int64_t pixel = std::min(static_cast<int64_t>(inside), size - 1);
      const T fraction = pixel == size - 1 ? T(0) : inside - T(pixel);
      add_tap(pixel, (1 - fraction) / samples);
      if (fraction > 0) add_tap(pixel + 1, fraction / samples);
    }
  }

  // Samples move one way, so a repeated pixel is among the bin's last two taps.
  void add_tap(int64_t pixel, T weight) {
    const size_t size = taps_.size();
    for (size_t back = 1; back <= std::min<size_t>(2, size - starts_.back()); ++back) {
      if (taps_[size - back].pixel == pixel) return void(taps_[size - back].weight += weight);
    }
    taps_.push_back({pixel, weight});
  }

  std::vector<Tap<T>> taps_;
  std::vector<size_t> starts_{0};
};

}  // namespace detkit

// RoIAlign's sampling weights. Bilinear sampling on a regular grid is separable, so a pixel's
// weight in a bin is its row's weight times its column's. A warp's lanes compute them together.
#pragma once

#include "common.cuh"

constexpr int kMaxLevels = 8;

// These three mirror the structures of the same names in pooling.py, field for field.
struct Level {
  void* data;  // [images, height, width, channels]
  i64 height, width;
  double scale;
};

struct Pyramid {
  Level levels[kMaxLevels];
  i64 level_count, images, channels;
};

struct Bins {
  i64 height, width, sampling_ratio, aligned;
};

// The half-open range [first, end).
struct Range {
  i64 first, end;

  DEVICE bool meets(Range other) const {
    return larger(first, other.first) < smaller(end, other.end);
  }
};

// One RoI along one axis of `size` pixels.
template <class T>
struct Axis {
  T start, step, samples;
  i64 size;
  bool adaptive;

  DEVICE Axis(T low, T high, T scale, i64 pixels, i64 count, const Bins& bins) {
    const T shift = bins.aligned ? T(0.5) : T(0);
    start = low * scale - shift;
    const T length = (high * scale - shift) - start;
    step = (bins.aligned ? length : larger(length, T(1))) / T(count);
    size = pixels;
    adaptive = bins.sampling_ratio == 0;
    samples = !isfinite(length) ? T(0) : adaptive ? ceil(step) : T(bins.sampling_ratio);
  }

  // The pixels that can contribute to `bins`. They are inside the map for any box values.
  DEVICE Range reach(Range bins) const {
    if (!(samples >= 1)) return {0, 0};
    const T from = start + T(bins.first) * step, to = start + T(bins.end) * step;
    const T margin = 2 + (fabs(start) + fabs(from) + fabs(to)) * T(1e-6);  // taps, and rounding
    const T low = smaller(larger(smaller(from, to) - margin, T(0)), T(size));
    const T high = larger(smaller(larger(from, to) + margin + 1, T(size)), T(0));
    return {i64(low), smaller(i64(high), size)};
  }

  // The weight of one pixel in one bin.
  DEVICE T weight(i64 bin, i64 pixel) const {
    const T origin = start + T(bin) * step;
    // An adaptive grid grows with the box, but its samples are over half a pixel apart: only
    // this window of them can fall on the map, however large the box is.
    T first = 0, count = samples, sum = 0;
    if (adaptive) {
      first = larger(floor((-1 - origin) / (step / samples)) - 1, T(0));
      count = smaller(samples - first, T(2 * size + 8));
    }
#pragma unroll 1
    for (i64 offset = 0; T(offset) < count; ++offset) {
      const T position = origin + (first + T(offset) + T(0.5)) * step / samples;
      if (!(position >= -1 && position <= T(size))) continue;  // written so that NaN is outside
      const T inside = smaller(larger(position, T(0)), T(size - 1));
      sum += larger(1 - fabs(inside - T(pixel)), T(0));
    }
    return sum > 0 ? sum / samples : T(0);
  }
};

// A row of the RoIs [count, 5].
template <class T>
struct Roi {
  T index, x1, y1, x2, y2;

  // The image's index, or -1 if it is invalid.
  DEVICE i64 image(const Pyramid& pyramid) const {
    return index >= 0 && index < T(pyramid.images) ? i64(index) : -1;
  }

  DEVICE Axis<T> down(const Level& level, const Bins& bins) const {
    return Axis<T>(y1, y2, T(level.scale), level.height, bins.height, bins);
  }

  DEVICE Axis<T> across(const Level& level, const Bins& bins) const {
    return Axis<T>(x1, x2, T(level.scale), level.width, bins.width, bins);
  }
};

// Calls visit(y, x, weigh_row(y) * weigh_column(x)) wherever both weights are above zero.
// A whole warp calls this with the same ranges: each lane weighs one row and one column, and then
// all lanes visit the same positions.
template <class WeighRow, class WeighColumn, class Visit>
DEVICE void for_weighted(Range rows, Range columns, WeighRow weigh_row, WeighColumn weigh_column,
                         Visit visit) {
  const int lane = threadIdx.x;
#pragma unroll 1
  for (i64 top = rows.first; top < rows.end; top += kWarp) {
    const auto row_weights = top + lane < rows.end ? weigh_row(top + lane) : 0;
    const unsigned live_rows = __ballot_sync(kAllLanes, row_weights > 0);
#pragma unroll 1
    for (i64 left = columns.first; live_rows && left < columns.end; left += kWarp) {
      const auto column_weights = left + lane < columns.end ? weigh_column(left + lane) : 0;
      const unsigned live_columns = __ballot_sync(kAllLanes, column_weights > 0);
      for (unsigned rows_left = live_rows; rows_left;) {
        const int row = pop_lowest(rows_left);
        const auto row_weight = __shfl_sync(kAllLanes, row_weights, row);
        for (unsigned columns_left = live_columns; columns_left;) {
          const int column = pop_lowest(columns_left);
          const auto column_weight = __shfl_sync(kAllLanes, column_weights, column);
          visit(top + row, left + column, row_weight * column_weight);
        }
      }
    }
  }
}

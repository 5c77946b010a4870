// RoIAlign over all pyramid levels, forward and backward, with channels innermost.
//
// A task owns a slice of one image's channels on one level. So the backward pass needs no atomics
// and its result does not depend on the thread count. Channels-first ("planar") tensors pass
// through a channels-last copy of the slice, small enough to stay in the cache.
#include "taps.h"
#include "transpose.h"

namespace detkit {

struct Level {
  void* data;  // [images, height, width, channels], or planar [images, channels, height, width]
  int64_t height, width, planar;
  double scale;
};

struct RoiAlignArgs {
  const Level* levels;
  const void* rois;           // [roi_count, 5]: image, x1, y1, x2, y2
  const int64_t* roi_levels;  // [roi_count]
  void* pooled;               // [roi_count, out_height, out_width, channels], or planar
  int64_t level_count, images, channels, roi_count, out_height, out_width;
  int64_t sampling_ratio, aligned, pooled_planar, backward;
  int64_t accumulate;  // the backward pass adds to the levels, which are then channels last
  int64_t is_double, threads;
};

namespace {

constexpr int64_t kRoisPerTask = 32;
constexpr int64_t kPixelsPerRun = 1024;

// Values whose channels are adjacent. `data` is the pixel at (top, left).
template <class T>
struct Grid {
  T* data;
  int64_t row_stride, pixel_stride, top = 0, left = 0;

  T* at(int64_t y, int64_t x) const {
    return data + (y - top) * row_stride + (x - left) * pixel_stride;
  }
};

// Pools `Width` channels of one bin, or spreads their gradient. They stay in registers.
template <bool Backward, int Width, class T>
inline void run_bin(const Grid<T>& map, int64_t channel, TapRange<T> rows, TapRange<T> columns,
                    T* bin) {
  T values[Width];
  for (int lane = 0; lane < Width; ++lane) values[lane] = Backward ? bin[channel + lane] : 0;
  for (const Tap<T>& row : rows) {
    for (const Tap<T>& column : columns) {
      T* pixel = map.at(row.pixel, column.pixel) + channel;
      const T weight = row.weight * column.weight;
      for (int lane = 0; lane < Width; ++lane) {
        if constexpr (Backward) pixel[lane] += weight * values[lane];
        else values[lane] += weight * pixel[lane];
      }
    }
  }
  if constexpr (!Backward) {
    for (int lane = 0; lane < Width; ++lane) bin[channel + lane] = values[lane];
  }
}

struct Task {
  int64_t level, image;
  const int64_t* rois;
  int64_t roi_count, channel, channels;
};

template <class T>
struct Scratch {
  TapTable<T> taps;
  const Task* tapped = nullptr;  // the task for whose RoIs `taps` was filled
  Buffer<T> map, bins;
};

template <class T, bool Backward>
class RoiAlign {
 public:
  explicit RoiAlign(const RoiAlignArgs& args)
      : args_(args), bins_(args.out_height * args.out_width),
        axis_bins_(args.out_height + args.out_width),
        rois_by_map_(args.level_count * args.images) {}

  void run() {
    const int64_t pixel_bytes = args_.channels * sizeof(T);
    if (!Backward) prefer_huge_pages(args_.pooled, args_.roi_count * bins_ * pixel_bytes);
    for (int64_t index = 0; Backward && index < args_.level_count; ++index) {
      const Level& level = args_.levels[index];
      prefer_huge_pages(level.data, args_.images * level.height * level.width * pixel_bytes);
    }
    group_rois();
    const std::vector<Task> tasks = plan_tasks();
    parallel_for<Scratch<T>>(tasks.size(), args_.threads, [&](int64_t index, Scratch<T>& scratch) {
      run_task(tasks[index], scratch);
    });
  }

 private:
  const T* roi(int64_t row) const { return static_cast<const T*>(args_.rois) + row * 5; }

  T* pooled(int64_t row) const {
    return static_cast<T*>(args_.pooled) + row * bins_ * args_.channels;
  }

  // A row that names no existing image or level pools zeros and passes no gradient.
  void group_rois() {
    for (int64_t row = 0; row < args_.roi_count; ++row) {
      const double image = roi(row)[0];
      const int64_t level = args_.roi_levels[row];
      if (image >= 0 && image < double(args_.images) && level >= 0 && level < args_.level_count) {
        rois_by_map_[level * args_.images + static_cast<int64_t>(image)].push_back(row);
      } else if (!Backward) {
        std::fill_n(pooled(row), bins_ * args_.channels, T(0));
      }
    }
    // From the top of the image down, so that neighbours find their pixels in the cache.
    auto key = [&](int64_t row) {
      const T middle = roi(row)[2] + roi(row)[4];
      return std::isnan(middle) ? T(0) : middle;
    };
    for (auto& rows : rois_by_map_) {
      std::stable_sort(rows.begin(), rows.end(), [&](auto a, auto b) { return key(a) < key(b); });
    }
  }

  std::vector<Task> plan_tasks() const {
    std::vector<Task> tasks;
    for (int64_t map = 0; map < args_.level_count * args_.images; ++map) {
      const int64_t level = map / args_.images, count = rois_by_map_[map].size();
      const bool planar = args_.levels[level].planar;
      // Reading a channels-last map needs no owner, so those tasks split the RoIs instead.
      const bool by_rois = !Backward && !planar;
      const int64_t wanted_slices = ceil_div(args_.threads, args_.images);
      const int64_t slice = by_rois ? args_.channels
                            : planar ? 32
                                     : ceil_div(args_.channels, wanted_slices * 32) * 32;
      const int64_t chunk = by_rois ? kRoisPerTask : std::max<int64_t>(count, 1);
      // The backward pass also zeroes the maps that no RoI touches.
      for (int64_t first = 0; first < std::max<int64_t>(count, Backward); first += chunk) {
        for (int64_t channel = 0; channel < args_.channels; channel += slice) {
          tasks.push_back({level, map % args_.images, rois_by_map_[map].data() + first,
                           std::min(chunk, count - first), channel,
                           std::min(slice, args_.channels - channel)});
        }
      }
    }
    return tasks;
  }

  // The slices of one map have the same RoIs, and so the same taps.
  void fill_taps(const Task& task, const Level& level, Scratch<T>& scratch) const {
    if (scratch.tapped && scratch.tapped->rois == task.rois) return;
    scratch.tapped = &task;
    scratch.taps.clear();
    for (int64_t index = 0; index < task.roi_count; ++index) {
      const T* box = roi(task.rois[index]) + 1;
      scratch.taps.add_axis(box[1], box[3], T(level.scale), level.height, args_.out_height,
                            args_.sampling_ratio, args_.aligned);
      scratch.taps.add_axis(box[0], box[2], T(level.scale), level.width, args_.out_width,
                            args_.sampling_ratio, args_.aligned);
    }
  }

  void run_task(const Task& task, Scratch<T>& scratch) const {
    const Level& level = args_.levels[task.level];
    fill_taps(task, level, scratch);
    const int64_t pixels = level.height * level.width;
    T* image = static_cast<T*>(level.data) + task.image * pixels * args_.channels;
    if (level.planar) return run_planar(task, level, image + task.channel * pixels, scratch);
    if (Backward && !args_.accumulate) {
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        std::fill_n(image + pixel * args_.channels + task.channel, task.channels, T(0));
      }
    }
    run_rois(task, {image + task.channel, level.width * args_.channels, args_.channels}, scratch);
  }

  // Only the rectangle that the RoIs touch is copied, so that a few small RoIs stay cheap.
  void run_planar(const Task& task, const Level& level, T* planes, Scratch<T>& scratch) const {
    int64_t top = level.height, left = level.width, bottom = 0, right = 0;
    for (int64_t bin = 0; bin < task.roi_count * axis_bins_; bin += axis_bins_) {
      for (const auto& row : scratch.taps.span(bin, args_.out_height)) {
        top = std::min(top, row.pixel), bottom = std::max(bottom, row.pixel + 1);
      }
      for (const auto& column : scratch.taps.span(bin + args_.out_height, args_.out_width)) {
        left = std::min(left, column.pixel), right = std::max(right, column.pixel + 1);
      }
    }
    if (top >= bottom || left >= right) top = left = bottom = right = 0;
    // Whole rows follow each other in memory, and long runs are read faster.
    const bool whole_rows = 4 * (right - left) > 3 * level.width;
    if (whole_rows) left = 0, right = level.width;
    const int64_t band = whole_rows ? ceil_div(kPixelsPerRun, level.width) : 1;
    const int64_t width = right - left, pixels = level.height * level.width;
    const size_t size = (bottom - top) * width * task.channels;
    const Grid<T> map{scratch.map.reserve(size), width * task.channels, task.channels, top, left};
    if (Backward) std::fill_n(map.data, size, T(0));

    for (int64_t y = top; y < bottom && !Backward; y += band) {
      transpose(planes + y * level.width + left, pixels, map.at(y, left), task.channels,
                task.channels, width * std::min(band, bottom - y));
    }
    run_rois(task, map, scratch);
    if (!Backward) return;
    for (T* plane = planes; plane < planes + task.channels * pixels; plane += pixels) {
      std::fill(plane, plane + (whole_rows ? top : bottom) * level.width, T(0));
      std::fill(plane + bottom * level.width, plane + pixels, T(0));
    }
    for (int64_t y = top; y < bottom; y += band) {
      transpose(map.at(y, left), task.channels, planes + y * level.width + left, pixels,
                width * std::min(band, bottom - y), task.channels);
    }
  }

  void run_rois(const Task& task, const Grid<T>& map, Scratch<T>& scratch) const {
    const int64_t channels = task.channels;
    T* staged = args_.pooled_planar ? scratch.bins.reserve(bins_ * channels) : nullptr;
    for (int64_t index = 0; index < task.roi_count; ++index) {
      T* output = pooled(task.rois[index]);
      if (!args_.pooled_planar) {
        run_roi(map, scratch.taps, index, output + task.channel, args_.channels, channels);
        continue;
      }
      T* planes = output + task.channel * bins_;
      if (Backward) transpose(planes, bins_, staged, channels, channels, bins_);
      run_roi(map, scratch.taps, index, staged, channels, channels);
      if (!Backward) transpose(staged, channels, planes, bins_, bins_, channels);
    }
  }

  void run_roi(const Grid<T>& map, const TapTable<T>& taps, int64_t index, T* bin,
               int64_t bin_stride, int64_t channels) const {
    for (int64_t y = 0; y < args_.out_height; ++y) {
      const TapRange<T> rows = taps[index * axis_bins_ + y];
      for (int64_t x = 0; x < args_.out_width; ++x) {
        const TapRange<T> columns = taps[index * axis_bins_ + args_.out_height + x];
        T* values = bin + (y * args_.out_width + x) * bin_stride;
        int64_t at = 0;
        for (; at + 64 <= channels; at += 64) run_bin<Backward, 64>(map, at, rows, columns, values);
        for (; at + 32 <= channels; at += 32) run_bin<Backward, 32>(map, at, rows, columns, values);
        for (; at + 8 <= channels; at += 8) run_bin<Backward, 8>(map, at, rows, columns, values);
        for (; at < channels; ++at) run_bin<Backward, 1>(map, at, rows, columns, values);
      }
    }
  }

  const RoiAlignArgs& args_;
  const int64_t bins_, axis_bins_;
  std::vector<std::vector<int64_t>> rois_by_map_;  // [level][image]
};

}  // namespace

DETKIT_EXPORT int detkit_roi_align(const RoiAlignArgs* args) {
  return dispatch(args->is_double, [&](auto zero) {
    using T = decltype(zero);
    args->backward ? RoiAlign<T, true>(*args).run() : RoiAlign<T, false>(*args).run();
  });
}

}  // namespace detkit

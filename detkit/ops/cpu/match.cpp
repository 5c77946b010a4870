// Each candidate's best object and each object's best candidates, without their IoU matrix.
// Neighbouring anchors lie close together, so most objects miss a whole block of them.
#include "box_block.h"
#include "runtime.h"

namespace detkit {

struct MatchArgs {
  const void* candidates;  // [images, count, 4], `candidate_stride` values from image to image
  const void* objects;     // [images, object_count, 4]
  void* iou;               // [images, count]
  int64_t* index;          // [images, count]
  bool* is_best;           // [images, count]
  int64_t images, count, object_count, candidate_stride, is_double, threads;
};

namespace {

constexpr int kLanes = 16;
constexpr int kBlock = 128;
constexpr int64_t kSpan = 32 * kBlock;  // candidates in one task

template <class T>
struct Candidates {
  BoxBlock<T, kBlock> block;
  int size;
  T left, top, right, bottom;

  Candidates(const T* corners, int64_t remaining)
      : size(static_cast<int>(std::min<int64_t>(kBlock, remaining))) {
    left = top = std::numeric_limits<T>::infinity();
    right = bottom = -left;
    for (int lane = 0; lane < size; ++lane) {
      const Box<T> box(corners + lane * 4);
      block.set(lane, box);
      left = std::min(left, box.x1), top = std::min(top, box.y1);
      right = std::max(right, box.x2), bottom = std::max(bottom, box.y2);
    }
  }

  bool may_touch(const Box<T>& box) const {
    return box.area > 0 && box.x1 < right && box.x2 > left && box.y1 < bottom && box.y2 > top;
  }
};

template <class T>
class Matcher {
 public:
  explicit Matcher(const MatchArgs& args)
      : args_(args), spans_(ceil_div(args.count, kSpan)),
        span_peaks_(args.images * spans_ * args.object_count, 0) {}

  void run() {
    const int64_t tasks = args_.images * spans_;
    parallel_for(tasks, args_.threads, [&](int64_t task, NoScratch&) { find_best_objects(task); });
    std::vector<T> peaks(args_.images * args_.object_count, 0);
    for (int64_t task = 0; task < tasks; ++task) {
      for (int64_t object = 0; object < args_.object_count; ++object) {
        T& peak = peaks[task / spans_ * args_.object_count + object];
        peak = std::max(peak, span_peaks_[task * args_.object_count + object]);
      }
    }
    parallel_for(tasks, args_.threads, [&](int64_t task, NoScratch&) {
      mark_best_candidates(task, peaks.data() + task / spans_ * args_.object_count);
    });
  }

 private:
  // Calls visit(candidates, offset into the outputs) for each block of the task's span.
  template <class Visit>
  void for_blocks(int64_t task, Visit visit) const {
    const int64_t image = task / spans_, first = task % spans_ * kSpan;
    const T* corners = static_cast<const T*>(args_.candidates) + image * args_.candidate_stride;
    for (int64_t row = first; row < std::min(first + kSpan, args_.count); row += kBlock) {
      visit(Candidates<T>(corners + row * 4, args_.count - row), image * args_.count + row);
    }
  }

  Box<T> object_box(int64_t task, int64_t object) const {
    const int64_t row = task / spans_ * args_.object_count + object;
    return Box<T>(static_cast<const T*>(args_.objects) + row * 4);
  }

  void find_best_objects(int64_t task) {
    T* peaks = span_peaks_.data() + task * args_.object_count;
    for_blocks(task, [&](const Candidates<T>& candidates, int64_t offset) {
      T best[kBlock]{};
      int64_t index[kBlock]{};
      for (int64_t object = 0; object < args_.object_count; ++object) {
        const Box<T> box = object_box(task, object);
        if (!candidates.may_touch(box)) continue;
        T iou[kBlock], peak[kLanes]{};
        for (int lane = 0; lane < kBlock; ++lane) iou[lane] = candidates.block.iou(lane, box);
        for (int lane = 0; lane < kBlock; ++lane) {
          index[lane] = iou[lane] > best[lane] ? object : index[lane];
          best[lane] = iou[lane] > best[lane] ? iou[lane] : best[lane];
        }
        for (const T* values = iou; values < iou + kBlock; values += kLanes) {
          for (int lane = 0; lane < kLanes; ++lane) {
            peak[lane] = values[lane] > peak[lane] ? values[lane] : peak[lane];
          }
        }
        peaks[object] = std::max(peaks[object], *std::max_element(peak, peak + kLanes));
      }
      std::copy_n(best, candidates.size, static_cast<T*>(args_.iou) + offset);
      std::copy_n(index, candidates.size, args_.index + offset);
      std::fill_n(args_.is_best + offset, candidates.size, false);
    });
  }

  void mark_best_candidates(int64_t task, const T* peaks) const {
    std::vector<int64_t> peaking_here;
    for (int64_t object = 0; object < args_.object_count; ++object) {
      if (peaks[object] > 0 && span_peaks_[task * args_.object_count + object] == peaks[object]) {
        peaking_here.push_back(object);
      }
    }
    if (peaking_here.empty()) return;
    for_blocks(task, [&](const Candidates<T>& candidates, int64_t offset) {
      unsigned char marks[kBlock]{};
      for (const int64_t object : peaking_here) {
        const Box<T> box = object_box(task, object);
        if (!candidates.may_touch(box)) continue;
        const T peak = peaks[object];
        for (int lane = 0; lane < kBlock; ++lane) {
          marks[lane] |= candidates.block.iou(lane, box) == peak;
        }
      }
      std::copy_n(marks, candidates.size, args_.is_best + offset);
    });
  }

  const MatchArgs& args_;
  const int64_t spans_;
  std::vector<T> span_peaks_;  // [images, spans, object_count]
};

}  // namespace

DETKIT_EXPORT int detkit_match(const MatchArgs* args) {
  return dispatch(args->is_double, [&](auto zero) { Matcher<decltype(zero)>(*args).run(); });
}

}  // namespace detkit

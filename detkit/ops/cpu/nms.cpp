// Greedy non-maximum suppression. Each candidate meets only the boxes kept so far in its group,
// a vector block at a time, and stops at the first that suppresses it.
#include <unordered_map>

#include "box_block.h"
#include "runtime.h"

namespace detkit {

struct NmsArgs {
  const void* boxes;      // [images, count, 4], best first
  const int64_t* groups;  // [images, count]; a negative group marks a row to pass over
  int64_t* kept;          // [images, limit]; rows in order, then -1
  int64_t images, count, limit;
  double threshold;
  int64_t is_double, threads;
};

namespace {

constexpr int kLanes = 32;

template <class T>
class KeptBoxes {
 public:
  bool suppresses(const Box<T> box, const T threshold) const {
    for (const auto& block : blocks_) {
      int hits = 0;
      for (int lane = 0; lane < kLanes; ++lane) hits += block.iou(lane, box) > threshold;
      if (hits) return true;
    }
    return false;
  }

  void add(const Box<T>& box) {
    if (size_ % kLanes == 0) blocks_.emplace_back();
    blocks_.back().set(static_cast<int>(size_++ % kLanes), box);
  }

 private:
  std::vector<BoxBlock<T, kLanes>> blocks_;
  int64_t size_ = 0;
};

template <class T>
void suppress_image(const NmsArgs& args, int64_t image) {
  const T* boxes = static_cast<const T*>(args.boxes) + image * args.count * 4;
  const int64_t* groups = args.groups + image * args.count;
  int64_t* kept = args.kept + image * args.limit;
  std::unordered_map<int64_t, KeptBoxes<T>> by_group;
  int64_t size = 0;
  for (int64_t row = 0; row < args.count && size < args.limit; ++row) {
    if (groups[row] < 0) continue;
    const Box<T> box(boxes + row * 4);
    auto& rivals = by_group[groups[row]];
    if (rivals.suppresses(box, static_cast<T>(args.threshold))) continue;
    rivals.add(box);
    kept[size++] = row;
  }
  std::fill(kept + size, kept + args.limit, -1);
}

}  // namespace

DETKIT_EXPORT int detkit_nms(const NmsArgs* args) {
  return dispatch(args->is_double, [&](auto zero) {
    parallel_for(args->images, args->threads,
                 [&](int64_t image, NoScratch&) { suppress_image<decltype(zero)>(*args, image); });
  });
}

}  // namespace detkit

// Greedy non-maximum suppression. Each candidate meets only the boxes kept so far in its group
// and near it, a vector block at a time, and stops at the first that suppresses it.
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
constexpr int kCells = 8;                  // along each side of the grid
constexpr int64_t kGridFrom = 2 * kLanes;  // kept boxes; fewer are not worth a grid

template <class T>
class BoxList {
 public:
  int64_t size() const { return size_; }
  int64_t blocks() const { return blocks_.size(); }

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

// Maps a coordinate to a cell. The map never decreases, whatever the range, so two boxes that
// intersect always share a cell.
template <class T>
struct GridAxis {
  T low = std::numeric_limits<T>::max(), high = -low, scale = 0;

  void cover(T from, T to) {
    low = std::min(low, from), high = std::max(high, to);
    scale = high > low ? kCells / (high - low) : 0;
  }

  int operator()(T value) const {
    const T cell = (value - low) * scale;
    return cell > 0 ? static_cast<int>(std::min(cell, T(kCells - 1))) : 0;
  }
};

// The survivors of one group: all in one list, and once they are many, in each cell they touch.
template <class T>
class KeptBoxes {
 public:
  bool suppresses(const Box<T>& box, T threshold) const {
    // Below a threshold of 0, boxes suppress each other without touching.
    if (cells_.empty() || threshold < 0) return all_.suppresses(box, threshold);
    const int centre = down_((box.y1 + box.y2) / 2) * kCells + across_((box.x1 + box.x2) / 2);
    if (cells_[centre].suppresses(box, threshold)) return true;
    int64_t blocks = 0;
    for_cells(box, [&](int cell) { blocks += cells_[cell].blocks(); });
    if (blocks >= all_.blocks()) return all_.suppresses(box, threshold);
    bool hit = false;
    for_cells(box, [&](int cell) {
      hit = hit || (cell != centre && cells_[cell].suppresses(box, threshold));
    });
    return hit;
  }

  void add(const Box<T>& box) {
    all_.add(box);
    if (!cells_.empty()) return file(box);
    first_.push_back(box);
    across_.cover(box.x1, box.x2), down_.cover(box.y1, box.y2);
    if (all_.size() < kGridFrom) return;
    cells_.resize(kCells * kCells);
    for (const Box<T>& kept : first_) file(kept);
  }

 private:
  template <class Visit>
  void for_cells(const Box<T>& box, Visit visit) const {
    const int left = across_(box.x1), right = across_(box.x2), bottom = down_(box.y2);
    for (int y = down_(box.y1); y <= bottom; ++y) {
      for (int x = left; x <= right; ++x) visit(y * kCells + x);
    }
  }

  void file(const Box<T>& box) {
    for_cells(box, [&](int cell) { cells_[cell].add(box); });
  }

  BoxList<T> all_;
  std::vector<Box<T>> first_;  // which set the grid's range
  GridAxis<T> across_, down_;
  std::vector<BoxList<T>> cells_;
};

template <class T>
void suppress_image(const NmsArgs& args, int64_t image) {
  const T* boxes = static_cast<const T*>(args.boxes) + image * args.count * 4;
  const int64_t* groups = args.groups + image * args.count;
  int64_t* kept = args.kept + image * args.limit;
  std::unordered_map<int64_t, KeptBoxes<T>> by_group;
  KeptBoxes<T>* rivals = nullptr;
  int64_t size = 0, group = -1;
  for (int64_t row = 0; row < args.count && size < args.limit; ++row) {
    if (groups[row] < 0) continue;
    const Box<T> box(boxes + row * 4);
    if (groups[row] != group) rivals = &by_group[group = groups[row]];
    if (rivals->suppresses(box, static_cast<T>(args.threshold))) continue;
    rivals->add(box);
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

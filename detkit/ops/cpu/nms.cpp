// Greedy non-maximum suppression. Each candidate meets only the boxes kept so far in its group
// and near it, a vector block at a time, and stops at the first that suppresses it.
#include <cmath>
#include <type_traits>
#include <unordered_map>

#include "box_block.h"
#include "ranking.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace detkit {

struct NmsTally {
  int64_t kept;
  int64_t is_finite;  // all corners and scores
};

struct NmsArgs {
  const void* boxes;      // [images, count, 4]
  const float* scores;    // [images, count], or null if the boxes come best first
  const int64_t* groups;  // [images, count], or null for one; a negative group's row is passed over
  int64_t* kept;          // [images, limit]; rows, best first, then -1
  NmsTally* tallies;      // [images], or null
  int64_t images, count, limit;
  double threshold;
  int64_t is_double, threads;
};

namespace {

constexpr int kLanes = 16;
constexpr int kCells = 8;                  // along each side of the grid
constexpr int64_t kGridFrom = 4 * kLanes;  // kept boxes; fewer are not worth a grid

template <class T>
inline bool any_above(const BoxBlock<T, kLanes>& block, const Box<T>& box, T threshold) {
  T ious[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) ious[lane] = block.iou(lane, box);
  // Left to itself, the compiler adds the lanes up, which takes as long as the IoU does.
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_cmp_ps_mask(_mm512_loadu_ps(ious), _mm512_set1_ps(threshold), _CMP_GT_OQ);
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    const auto above = [&](int first) {
      return _mm256_cmp_ps(_mm256_loadu_ps(ious + first), _mm256_set1_ps(threshold), _CMP_GT_OQ);
    };
    return _mm256_movemask_ps(_mm256_or_ps(above(0), above(8)));
  }
#endif
  int hits = 0;
  for (const T iou : ious) hits += iou > threshold;
  return hits;
}

template <class T>
class BoxList {
 public:
  int64_t size() const { return size_; }
  int64_t blocks() const { return blocks_.size(); }

  bool suppresses(const Box<T> box, const T threshold) const {
    for (const auto& block : blocks_) {
      if (any_above(block, box, threshold)) return true;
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
bool all_finite(const T* values, int64_t count) {
  int broken = 0;  // with no early exit, so that the loop is vectorised
  for (int64_t at = 0; at < count; ++at) broken |= !std::isfinite(values[at]);
  return !broken;
}

template <class T>
void suppress_image(const NmsArgs& args, int64_t image) {
  const T* boxes = static_cast<const T*>(args.boxes) + image * args.count * 4;
  const int64_t* groups = args.groups ? args.groups + image * args.count : nullptr;
  const float* scores = args.scores ? args.scores + image * args.count : nullptr;
  const auto order = scores ? rank_rows(scores, args.count) : std::vector<std::uint64_t>();
  int64_t* kept = args.kept + image * args.limit;
  std::unordered_map<int64_t, KeptBoxes<T>> by_group;
  const T threshold = static_cast<T>(args.threshold);
  KeptBoxes<T>* rivals = nullptr;
  int64_t size = 0, group = -1;
  for (int64_t rank = 0; rank < args.count && size < args.limit; ++rank) {
    const int64_t row = scores ? order[rank] : rank, own = groups ? groups[row] : 0;
    if (own < 0) continue;
    const Box<T> box(boxes + row * 4);
    if (own != group) rivals = &by_group[group = own];
    if (rivals->suppresses(box, threshold)) continue;
    rivals->add(box);
    kept[size++] = row;
  }
  std::fill(kept + size, kept + args.limit, -1);
  if (!args.tallies) return;
  const bool has_finite_scores = !scores || all_finite(scores, args.count);
  args.tallies[image] = {size, has_finite_scores && all_finite(boxes, 4 * args.count)};
}

}  // namespace

DETKIT_EXPORT int detkit_nms(const NmsArgs* args) {
  return dispatch(args->is_double, [&](auto zero) {
    parallel_for(args->images, args->threads,
                 [&](int64_t image, NoScratch&) { suppress_image<decltype(zero)>(*args, image); });
  });
}

}  // namespace detkit

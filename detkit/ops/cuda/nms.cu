// Greedy non-maximum suppression by bit mask, on one chunk of the sorted boxes at a time:
//
//   nms_mask    records, for each box, which earlier boxes of the chunk ("rivals") suppress it;
//   nms_sift    removes the boxes that a survivor of an earlier chunk suppresses;
//   nms_scan    scans the mask and appends the chunk's survivors to the result.
//
// The workspace depends on the chunk's size alone. An image that has reached its limit is skipped.
// A thread owns one box, a block owns a slab of kThreads boxes, and blockIdx.z is the image.
#include "common.cuh"

constexpr int kMaxChunk = 4096;  // CHUNK in suppression.py

// Mirrors the structure of the same name in suppression.py.
struct Chunk {
  const i64* groups;  // [images, count]; a negative group marks a row to ignore
  i64* kept;          // [images, limit]
  i64* kept_counts;   // [images]
  unsigned* mask;     // [images, capacity / kWarp, capacity]: a word of rivals, then the box
  bool* alive;        // [images, capacity]
  i64 count, limit, capacity;
  i64 first, size;  // the chunk's rows

  DEVICE i64 kept_count() const { return kept_counts[blockIdx.z]; }
  DEVICE i64& kept_row(i64 slot) const { return kept[blockIdx.z * limit + slot]; }
  DEVICE i64 offset(i64 row) const { return blockIdx.z * count + row; }
  DEVICE bool& is_alive(int box) const { return alive[blockIdx.z * capacity + box]; }

  DEVICE unsigned& rivals(int word, int box) const {
    return mask[(blockIdx.z * (capacity / kWarp) + word) * capacity + box];
  }
};

template <class T>
struct Entry {
  Box<T> box;
  i64 group;

  DEVICE bool suppresses(const Entry& other, T threshold) const {
    return group == other.group && box.iou(other.box) > threshold;
  }
};

// Loads a row of this block's image, or an entry with an ignored group if it does not exist.
template <class T>
DEVICE Entry<T> load_entry(const Chunk& chunk, const Box<T>* boxes, i64 row, bool exists) {
  if (!exists) return {{0, 0, 0, 0}, -1};
  return {boxes[chunk.offset(row)], chunk.groups[chunk.offset(row)]};
}

// blockIdx.y is the slab of rivals. Only the words of boxes that are alive are written, or read.
template <class T>
DEVICE void fill_mask(const Chunk& chunk, const Box<T>* boxes, T threshold) {
  __shared__ Entry<T> rivals[kThreads];
  if (blockIdx.y > blockIdx.x || chunk.kept_count() >= chunk.limit) return;
  const int box = blockIdx.x * kThreads + threadIdx.x, first_rival = blockIdx.y * kThreads;
  const int rival = first_rival + threadIdx.x;
  rivals[threadIdx.x] = load_entry(chunk, boxes, chunk.first + rival, rival < chunk.size);
  __syncthreads();  // the rivals are loaded
  const Entry<T> own = load_entry(chunk, boxes, chunk.first + box, box < chunk.size);
  if (blockIdx.y == 0) chunk.is_alive(box) = own.group >= 0;
  if (own.group < 0) return;
#pragma unroll 1
  for (int word = 0; word < kWarps; ++word) {
    unsigned bits = 0;
#pragma unroll 4
    for (int bit = 0; bit < kWarp; ++bit) {
      const int at = word * kWarp + bit;
      if (first_rival + at < box && rivals[at].suppresses(own, threshold)) bits |= 1u << bit;
    }
    chunk.rivals(first_rival / kWarp + word, box) = bits;
  }
}

// Tests each box against the earlier chunks' survivors, which are split over blockIdx.y.
template <class T>
DEVICE void sift(const Chunk& chunk, const Box<T>* boxes, T threshold) {
  __shared__ Entry<T> survivors[kThreads];
  const i64 total = chunk.kept_count();
  if (total >= chunk.limit) return;
  const int box = blockIdx.x * kThreads + threadIdx.x;
  const Entry<T> own = load_entry(chunk, boxes, chunk.first + box, box < chunk.size);
  bool suppressed = false;
  for (i64 first = i64(blockIdx.y) * kThreads; first < total; first += i64(gridDim.y) * kThreads) {
    const i64 slot = first + threadIdx.x;
    const i64 row = slot < total ? chunk.kept_row(slot) : 0;
    survivors[threadIdx.x] = load_entry(chunk, boxes, row, slot < total);
    __syncthreads();  // the survivors are loaded
#pragma unroll 4
    for (int at = 0; at < kThreads && own.group >= 0 && !suppressed; ++at) {
      suppressed = survivors[at].suppresses(own, threshold);
    }
    __syncthreads();  // the survivors are read
  }
  if (suppressed) chunk.is_alive(box) = false;  // several blocks may, but all write the same
}

// Returns the bit mask of a warp's survivors. Lane 0 is final after one round, lane 1 after two,
// and so on; a round that changes nothing has found the greedy answer, usually within a few.
DEVICE unsigned settle_warp(bool alive, unsigned rivals) {
  unsigned survivors = __ballot_sync(kAllLanes, alive), before;
  do {
    before = survivors;
    survivors = __ballot_sync(kAllLanes, alive && !(rivals & before));
  } while (survivors != before);
  return survivors;
}

// One block for each image.
KERNEL nms_scan(const Chunk chunk) {
  __shared__ unsigned survivors[kMaxChunk / kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  i64 total = chunk.kept_count();  // every thread keeps the same count
  if (total >= chunk.limit) return;
  for (int slab = 0; slab < chunk.size && total < chunk.limit; slab += kThreads) {
    const int box = slab + threadIdx.x, first_word = slab / kWarp;
    bool alive = chunk.is_alive(box);
    unsigned in_slab[kWarps] = {};
    if (alive) {
      unsigned hits = 0;
#pragma unroll 8
      for (int word = 0; word < first_word; ++word) {
        hits |= chunk.rivals(word, box) & survivors[word];
      }
#pragma unroll
      for (int at = 0; at < kWarps; ++at) in_slab[at] = chunk.rivals(first_word + at, box);
      alive = hits == 0;
    }
#pragma unroll
    for (int turn = 0; turn < kWarps; ++turn) {
      if (warp == turn) {
        const unsigned settled = settle_warp(alive, in_slab[turn]);
        if (lane == 0) survivors[first_word + turn] = settled;
        const i64 slot = total + __popc(settled & ((1u << lane) - 1));
        if ((settled >> lane & 1) && slot < chunk.limit) chunk.kept_row(slot) = chunk.first + box;
      }
      __syncthreads();  // this turn's survivors are known
      const unsigned settled = survivors[first_word + turn];
      alive = alive && !(in_slab[turn] & settled);
      total += __popc(settled);
    }
  }
  if (threadIdx.x == 0) chunk.kept_counts[blockIdx.z] = smaller(total, chunk.limit);
}

#define NMS_KERNELS(dtype, T)                                                         \
  KERNEL nms_mask_##dtype(const Chunk chunk, const Box<T>* boxes, double threshold) { \
    fill_mask(chunk, boxes, T(threshold));                                            \
  }                                                                                   \
  KERNEL nms_sift_##dtype(const Chunk chunk, const Box<T>* boxes, double threshold) { \
    sift(chunk, boxes, T(threshold));                                                 \
  }

NMS_KERNELS(float32, float)
NMS_KERNELS(float64, double)

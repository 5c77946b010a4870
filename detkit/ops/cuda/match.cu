// Anchor matching: each candidate's best object and each object's best candidates, without an IoU
// matrix. The first pass records each object's peak IoU, and the second recomputes the IoUs to find
// the candidates that reach it. A thread owns one candidate. Consecutive anchors lie close
// together, so most objects overlap none of a warp's anchors.
#include "common.cuh"

// Non-negative floats sort like their bit patterns, so an integer atomicMax works on them.
DEVICE u64 ordered_bits(float value) { return __float_as_uint(value); }
DEVICE u64 ordered_bits(double value) { return __double_as_longlong(value); }

// Mirrors the structure of the same name in matching.py.
struct Sizes {
  i64 images, count, object_count;
  i64 candidate_stride;  // boxes from one image's candidates to the next's; 0 if they are shared
};

template <class T>
DEVICE T positive_iou(const Box<T>& candidate, const Box<T>& object) {
  return candidate.overlap(object) > 0 ? larger(candidate.iou(object), T(0)) : T(0);
}

// Calls visit(image, row, box) on whole warps. Past the last row the box is empty.
template <class T, class Visit>
DEVICE void for_candidates(const Sizes& sizes, const Box<T>* candidates, Visit visit) {
  const i64 slabs = ceil_div(sizes.count, kThreads);
  for (i64 task = blockIdx.x; task < sizes.images * slabs; task += gridDim.x) {
    const i64 image = task / slabs, row = task % slabs * kThreads + threadIdx.x;
    Box<T> box{0, 0, 0, 0};
    if (row < sizes.count) box = candidates[image * sizes.candidate_stride + row];
    visit(image, row, box);
  }
}

// The first pass. `peaks` [images, object_count] must start at zero.
template <class T>
DEVICE void find_best_objects(const Sizes& sizes, const Box<T>* candidates, const Box<T>* objects,
                              u64* peaks, T* best_ious, i64* best_objects) {
  for_candidates(sizes, candidates, [&](i64 image, i64 row, const Box<T>& box) {
    const i64 first = image * sizes.object_count;
    T best_iou = 0;
    i64 best_object = 0;
#pragma unroll 1
    for (i64 object = 0; object < sizes.object_count; ++object) {
      T iou = positive_iou(box, objects[first + object]);
      if (iou > best_iou) best_iou = iou, best_object = object;
      if (!__any_sync(kAllLanes, iou > 0)) continue;
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        iou = larger(iou, __shfl_xor_sync(kAllLanes, iou, distance));
      }
      if (threadIdx.x % kWarp == 0) atomicMax(peaks + first + object, ordered_bits(iou));
    }
    if (row >= sizes.count) return;
    best_ious[image * sizes.count + row] = best_iou;
    best_objects[image * sizes.count + row] = best_object;
  });
}

template <class T>
DEVICE void mark_best_candidates(const Sizes& sizes, const Box<T>* candidates,
                                 const Box<T>* objects, const u64* peaks, bool* is_best) {
  for_candidates(sizes, candidates, [&](i64 image, i64 row, const Box<T>& box) {
    const i64 first = image * sizes.object_count;
    bool found = false;
#pragma unroll 1
    for (i64 object = first; object < first + sizes.object_count; ++object) {
      const T iou = positive_iou(box, objects[object]);
      found |= iou > 0 && ordered_bits(iou) == peaks[object];
    }
    if (row < sizes.count) is_best[image * sizes.count + row] = found;
  });
}

// Marks the candidates that lie more than half inside a crowd region. `object_count` counts those.
template <class T>
DEVICE void mark_in_crowd(const Sizes& sizes, const Box<T>* candidates, const Box<T>* crowds,
                          bool* in_crowd) {
  for_candidates(sizes, candidates, [&](i64 image, i64 row, const Box<T>& box) {
    const i64 first = image * sizes.object_count;
    bool found = false;
#pragma unroll 1
    for (i64 crowd = first; crowd < first + sizes.object_count; ++crowd) {
      if (!(crowds[crowd].area() > 0)) continue;
      const T overlap = box.overlap(crowds[crowd]);
      found |= overlap > 0 && overlap > box.area() / 2;
    }
    if (row < sizes.count) in_crowd[image * sizes.count + row] = found;
  });
}

#define MATCH_KERNELS(dtype, T)                                                                 \
  KERNEL match_objects_##dtype(const Sizes sizes, const Box<T>* __restrict__ candidates,        \
                               const Box<T>* __restrict__ objects, u64* peaks, T* best_ious,    \
                               i64* best_objects) {                                             \
    find_best_objects(sizes, candidates, objects, peaks, best_ious, best_objects);              \
  }                                                                                             \
  KERNEL match_candidates_##dtype(const Sizes sizes, const Box<T>* __restrict__ candidates,     \
                                  const Box<T>* __restrict__ objects, const u64* peaks,         \
                                  bool* is_best) {                                              \
    mark_best_candidates(sizes, candidates, objects, peaks, is_best);                           \
  }                                                                                             \
  KERNEL match_crowds_##dtype(const Sizes sizes, const Box<T>* __restrict__ candidates,         \
                              const Box<T>* __restrict__ crowds, bool* in_crowd) {              \
    mark_in_crowd(sizes, candidates, crowds, in_crowd);                                         \
  }

MATCH_KERNELS(float32, float)
MATCH_KERNELS(float64, double)

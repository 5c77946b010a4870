// RoIAlign over all pyramid levels in one launch. Maps and pooled values are channels-last, and
// the lanes of a warp take adjacent channels, so each warp reads and writes whole cache lines.
// Blocks are kWarp threads wide: threadIdx.x is the lane and threadIdx.y the warp.
#include "sampling.cuh"
#include "values.cuh"

// The arguments of every pass. `pooled` is the forward pass's output, or the gradient of that.
template <class V>
struct Job {
  const Pyramid& pyramid;
  const Bins& bins;
  const Roi<typename V::Real>* rois;
  const i64* levels;
  i64 roi_count;
  V* pooled;  // [roi_count, bins.height, bins.width, channels]

  DEVICE V* bin(i64 roi, i64 y, i64 x) const {
    return pooled + ((roi * bins.height + y) * bins.width + x) * pyramid.channels;
  }
};

// Calls visit(RoI, y, x, first channel) for this warp's bins, `slice` channels at a time.
// A block takes one row of bins of one RoI at a time.
template <class V, class Visit>
DEVICE void for_bins(const Job<V>& job, int slice, Visit visit) {
#pragma unroll 1
  for (i64 row = blockIdx.x; row < job.roi_count * job.bins.height; row += gridDim.x) {
    const i64 roi = row / job.bins.height, y = row - roi * job.bins.height;
#pragma unroll 1
    for (i64 x = threadIdx.y; x < job.bins.width; x += blockDim.y) {
#pragma unroll 1
      for (i64 first = 0; first < job.pyramid.channels; first += slice) visit(roi, y, x, first);
    }
  }
}

// Calls visit(pixel, weight) for the pixels of one bin, where `pixel` points to channel 0 in a map
// of M. A RoI with an invalid image index or level has none.
template <class M, class V, class Visit>
DEVICE void for_pixels(const Job<V>& job, i64 roi, i64 bin_y, i64 bin_x, Visit visit) {
  const i64 image = job.rois[roi].image(job.pyramid), number = job.levels[roi];
  if (image < 0 || number < 0 || number >= job.pyramid.level_count) return;
  const Level& level = job.pyramid.levels[number];
  const i64 channels = job.pyramid.channels, width = level.width;
  M* const map = static_cast<M*>(level.data) + image * level.height * width * channels;
  const auto down = job.rois[roi].down(level, job.bins);
  const auto across = job.rois[roi].across(level, job.bins);
  for_weighted(
      down.reach({bin_y, bin_y + 1}), across.reach({bin_x, bin_x + 1}),
      [&](i64 y) { return down.weight(bin_y, y); }, [&](i64 x) { return across.weight(bin_x, x); },
      [&](i64 y, i64 x, auto weight) { visit(map + (y * width + x) * channels, weight); });
}

template <class V>
DEVICE void pool(const Job<V>& job) {
  for_bins(job, kWarp * Vector<V>::kSize, [&](i64 roi, i64 y, i64 x, i64 first) {
    const i64 channel = first + threadIdx.x * Vector<V>::kSize;
    const bool has_channels = channel < job.pyramid.channels;
    VectorSum<V> sum;
    for_pixels<const V>(job, roi, y, x, [&](const V* pixel, auto weight) {
      if (has_channels) sum.add(weight, pixel + channel);
    });
    if (has_channels) sum.store(job.bin(roi, y, x) + channel);
  });
}

// The default backward pass: adds each bin's gradient to zeroed maps of V::Real. A lane's channels
// lie a warp apart here, because atomicAdd takes one value at a time.
template <class V>
DEVICE void scatter(const Job<V>& job) {
  using T = typename V::Real;
  constexpr int kHeld = 8;
  for_bins(job, kWarp * kHeld, [&](i64 roi, i64 y, i64 x, i64 first) {
    const i64 channel = first + threadIdx.x;
    const V* const grad = job.bin(roi, y, x);
    T held[kHeld];
#pragma unroll
    for (int at = 0; at < kHeld; ++at) {
      const bool exists = channel + at * kWarp < job.pyramid.channels;
      held[at] = exists ? grad[channel + at * kWarp].get() : T(0);
    }
    for_pixels<T>(job, roi, y, x, [&](T* pixel, T weight) {
#pragma unroll
      for (int at = 0; at < kHeld; ++at) {
        // This skips channels past the last, and the padded rows of a batch.
        if (held[at] != 0) atomicAdd(pixel + channel + at * kWarp, weight * held[at]);
      }
    });
  });
}

// kWarps adjacent pixels in one row of one map, and a warp's worth of their channels.
struct Strip {
  i64 level, image, y, left, channel;
};

template <class V>
DEVICE bool may_touch(const Job<V>& job, i64 roi, const Strip& strip) {
  if (job.levels[roi] != strip.level) return false;
  if (job.rois[roi].image(job.pyramid) != strip.image) return false;
  const Level& level = job.pyramid.levels[strip.level];
  const Range rows = job.rois[roi].down(level, job.bins).reach({0, job.bins.height});
  const Range columns = job.rois[roi].across(level, job.bins).reach({0, job.bins.width});
  return rows.meets({strip.y, strip.y + 1}) && columns.meets({strip.left, strip.left + kWarps});
}

// Each warp owns one pixel of the strip, and sums the RoIs' contributions to it in their order.
template <class V>
DEVICE void gather_strip(const Job<V>& job, const Strip& strip) {
  __shared__ unsigned nearby[kWarps];  // a bit for each of kThreads RoIs
  const Level& level = job.pyramid.levels[strip.level];
  const i64 x = strip.left + threadIdx.y, channel = strip.channel + threadIdx.x * Vector<V>::kSize;
  const bool has_values = x < level.width && channel < job.pyramid.channels;
  VectorSum<V> sum;
#pragma unroll 1
  for (i64 first = 0; first < job.roi_count; first += kThreads) {
    const i64 own = first + threadIdx.y * kWarp + threadIdx.x;
    const bool is_near = own < job.roi_count && may_touch(job, own, strip);
    const unsigned votes = __ballot_sync(kAllLanes, is_near);
    if (threadIdx.x == 0) nearby[threadIdx.y] = votes;
    __syncthreads();  // `nearby` is written
#pragma unroll 1
    for (int word = 0; word < kWarps; ++word) {
      for (unsigned bits = nearby[word]; bits;) {
        const i64 roi = first + word * kWarp + pop_lowest(bits);
        const auto down = job.rois[roi].down(level, job.bins);
        const auto across = job.rois[roi].across(level, job.bins);
        for_weighted(
            {0, job.bins.height}, {0, job.bins.width},
            [&](i64 bin) { return down.weight(bin, strip.y); },
            [&](i64 bin) { return across.weight(bin, x); },
            [&](i64 bin_y, i64 bin_x, auto weight) {
              if (has_values) sum.add(weight, job.bin(roi, bin_y, bin_x) + channel);
            });
      }
    }
    __syncthreads();  // `nearby` is read
  }
  const i64 pixel = (strip.image * level.height + strip.y) * level.width + x;
  if (has_values) sum.store(static_cast<V*>(level.data) + pixel * job.pyramid.channels + channel);
}

// The deterministic backward pass: writes every value of maps of V once, with no atomics and no
// workspace. blockIdx.y is the level.
template <class V>
DEVICE void gather(const Job<V>& job) {
  constexpr int kSlice = kWarp * Vector<V>::kSize;
  const Level& level = job.pyramid.levels[blockIdx.y];
  const i64 slices = ceil_div(job.pyramid.channels, kSlice), strips = ceil_div(level.width, kWarps);
  const i64 tasks = job.pyramid.images * level.height * strips * slices;
#pragma unroll 1
  for (i64 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const i64 place = task / slices, row = place / strips;
    gather_strip(job, {blockIdx.y, row / level.height, row % level.height, place % strips * kWarps,
                       task % slices * kSlice});
  }
}

// __grid_constant__ lets a kernel index the levels in place, without a copy for each thread.
#define ROI_ALIGN_KERNEL(pass, dtype, V)                                                       \
  KERNEL roi_align_##pass##_##dtype(const __grid_constant__ Pyramid pyramid, const Bins bins,  \
                                    const Roi<V::Real>* __restrict__ rois,                     \
                                    const i64* __restrict__ levels, i64 roi_count,             \
                                    V* __restrict__ pooled) {                                  \
    pass(Job<V>{pyramid, bins, rois, levels, roi_count, pooled});                              \
  }

#define ROI_ALIGN_KERNELS(dtype, V)   \
  ROI_ALIGN_KERNEL(pool, dtype, V)    \
  ROI_ALIGN_KERNEL(scatter, dtype, V) \
  ROI_ALIGN_KERNEL(gather, dtype, V)

ROI_ALIGN_KERNELS(float16, Half)
ROI_ALIGN_KERNELS(bfloat16, BFloat)
ROI_ALIGN_KERNELS(float32, Plain<float>)
ROI_ALIGN_KERNELS(float64, Plain<double>)

// Definitions shared by all kernels. No CUDA toolkit header is included, so NVRTC alone suffices.
//
// FMA contraction is off (--fmad=false), so that sample positions and IoUs round exactly as on the
// CPU. Where fusing is harmless, the code calls fma itself.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // in a block, at most; THREADS in driver.py
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffffu;

// Asking for one resident block only stops the compiler from spilling registers to fit in more.
#define KERNEL extern "C" __global__ void __launch_bounds__(kThreads, 1)
#define DEVICE __device__ __forceinline__

template <class T>
DEVICE T larger(T a, T b) { return a > b ? a : b; }

template <class T>
DEVICE T smaller(T a, T b) { return a < b ? a : b; }

DEVICE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Clears the lowest set bit and returns its position.
DEVICE int pop_lowest(unsigned& bits) {
  const int position = __ffs(bits) - 1;
  bits &= bits - 1;
  return position;
}

template <class T>
struct Box {
  T x1, y1, x2, y2;

  DEVICE T area() const { return (x2 - x1) * (y2 - y1); }

  DEVICE T overlap(const Box& other) const {
    const T width = larger(smaller(x2, other.x2) - larger(x1, other.x1), T(0));
    const T height = larger(smaller(y2, other.y2) - larger(y1, other.y1), T(0));
    return width * height;
  }

  // NaN, which fails every comparison, if both boxes are empty or either holds a NaN.
  DEVICE T iou(const Box& other) const {
    const T shared = overlap(other);
    return shared / (area() + other.area() - shared);
  }
};

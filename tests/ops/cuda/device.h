// The CUDA built-ins that the kernels use, for a C++ compiler. driver.cpp runs the threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

struct Dim3 {
  unsigned x, y, z;
};

extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Both wait for other threads, which must arrive from the same `line`.
void block_barrier(int line);
// Gives each lane's value, and after them a bit for each value that is not zero.
const std::uint64_t* warp_exchange(unsigned mask, std::uint64_t value, int line);

inline int lane() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

template <class To, class From>
To bits_as(From value) {
  To result{};
  std::memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

// Reads the parameters as the driver does: through an array of their addresses.
template <class... Parameters, std::size_t... At>
void call(void (*kernel)(Parameters...), void** addresses, std::index_sequence<At...>) {
  kernel(*static_cast<Parameters*>(addresses[At])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** addresses) {
  call(kernel, addresses, std::index_sequence_for<Parameters...>{});
}

}  // namespace emulator

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another, and find what the last one left

using std::ceil, std::fabs, std::floor, std::fma, std::isfinite;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __stwb(uint4* target, uint4 value) { *target = value; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bits_as<unsigned>(value); }
inline long long __double_as_longlong(double value) { return emulator::bits_as<long long>(value); }

#ifdef __aarch64__
using Binary16 = __fp16;
#else
using Binary16 = _Float16;
#endif

inline float half_to_float(unsigned short bits) {
  Binary16 value;
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

inline unsigned short float_to_half(float value) {
  const Binary16 rounded = value;
  unsigned short bits;
  std::memcpy(&bits, &rounded, sizeof bits);
  return bits;
}

// A thread runs alone until it waits, so these are atomic as they stand.
template <class T>
T atomicAdd(T* target, T value) { return std::exchange(*target, *target + value); }

template <class T>
T atomicMax(T* target, T value) { return std::exchange(*target, std::max(*target, value)); }

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return static_cast<unsigned>(emulator::warp_exchange(mask, vote, line)[32]);
}

inline bool __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int line = __builtin_LINE()) {
  const auto* values = emulator::warp_exchange(mask, emulator::bits_as<std::uint64_t>(value), line);
  return emulator::bits_as<T>(values[source % 32]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, emulator::lane() ^ distance, line);
}

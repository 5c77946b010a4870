// A matrix product for operands that a kernel has laid out itself, in vector registers.
#pragma once

#include <cstring>

#include "runtime.h"

namespace detkit {

#if defined(__AVX512F__)
constexpr int kWidth = 16, kRows = 12;
#elif defined(__AVX2__)
constexpr int kWidth = 8, kRows = 6;
#else
constexpr int kWidth = 4, kRows = 6;
#endif
constexpr int kPanel = 2 * kWidth;  // columns of the right operand that lie together

using Vec = float __attribute__((vector_size(4 * kWidth)));

inline Vec load(const float* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

struct Strided {
  const float* data;
  int64_t row_stride, depth_stride;
};

template <int Rows>
void multiply_rows(Strided left, const float* panel, int64_t depth, float* out) {
  Vec sums[Rows][2]{};
  for (int64_t at = 0; at < depth; ++at, left.data += left.depth_stride, panel += kPanel) {
    const Vec low = load(panel), high = load(panel + kWidth);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const float value = left.data[row * left.row_stride];
      sums[row][0] += value * low, sums[row][1] += value * high;
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    store(out + row * kPanel, sums[row][0]), store(out + row * kPanel + kWidth, sums[row][1]);
  }
}

// out [rows, kPanel] = left [rows, depth] x panel [depth, kPanel]
template <int Rows = kRows>
void multiply(Strided left, int64_t rows, const float* panel, int64_t depth, float* out) {
  for (; rows >= Rows; rows -= Rows, left.data += Rows * left.row_stride, out += Rows * kPanel) {
    multiply_rows<Rows>(left, panel, depth, out);
  }
  if constexpr (Rows > 1) multiply<(Rows > 4 ? 4 : 1)>(left, rows, panel, depth, out);
}

}  // namespace detkit

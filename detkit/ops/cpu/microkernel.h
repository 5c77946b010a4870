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

// A NaN stays one, so that the training step sees it.
inline Vec relu(Vec value) { return value < 0 ? Vec{} : value; }

// Where a value lies when [rows, channels] is stored as [channels / Width, rows, Width].
template <int Width = kPanel>
int64_t in_panels(int64_t rows, int64_t row, int64_t channel) {
  return (channel / Width * rows + row) * Width + channel % Width;
}

// The left operand: its depth comes in runs, which start `jump` apart. The strides are constants
// because there are too few registers to hold the place of each row.
template <int RowStride, int DepthStride>
struct Left {
  static constexpr int row_stride = RowStride, depth_stride = DepthStride;
  const float* data;
  int64_t runs, run, jump;
};

// Memory that the next product reads, fetched bit by bit during this one. The operands outgrow
// the core's own cache. Fetching a wrong address does no harm.
class Ahead {
 public:
  Ahead(const float* data, int64_t size, int64_t turns)
      : address_(reinterpret_cast<std::uintptr_t>(data)),
        step_(std::min<int64_t>(64, ceil_div(size * sizeof(float), turns))) {}

  void fetch() {
    __builtin_prefetch(reinterpret_cast<const void*>(address_), 0, 2);
    address_ += step_;
  }

 private:
  std::uintptr_t address_, step_;
};

struct NoFetch {
  void fetch() {}
};

// How often a product calls `fetch`.
inline int64_t turns_of(int64_t rows, int64_t depth) { return ceil_div(rows, kRows) * depth; }

// Calls write(row, low, high) with each row of left [Rows, depth] x panel [depth, kPanel].
template <int Rows, class Operand, class Fetcher, class Write>
void multiply_rows(Operand left, const float* panel, Fetcher (&next)[2], Write write) {
  Vec sums[Rows][2]{};
  Fetcher first = next[0], second = next[1];  // copies, which can live in registers
  for (int64_t run = 0; run < left.runs; ++run) {
    const float* column = left.data + run * left.jump;
    for (int64_t at = 0; at < left.run; ++at, column += left.depth_stride, panel += kPanel) {
      const Vec low = load(panel), high = load(panel + kWidth);
      first.fetch(), second.fetch();
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        const float value = column[row * left.row_stride];
        sums[row][0] += value * low, sums[row][1] += value * high;
      }
    }
  }
  next[0] = first, next[1] = second;
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) write(row, sums[row][0], sums[row][1]);
}

// out [rows, kPanel] = left [rows, depth] x panel [depth, kPanel]
template <int Rows = kRows, class Operand>
void multiply(Operand left, int64_t rows, const float* panel, float* out, Ahead (&next)[2]) {
  for (; rows >= Rows; rows -= Rows, left.data += Rows * left.row_stride, out += Rows * kPanel) {
    multiply_rows<Rows>(left, panel, next, [out](int row, Vec low, Vec high) {
      store(out + row * kPanel, low), store(out + row * kPanel + kWidth, high);
    });
  }
  if constexpr (Rows > 1) multiply<(Rows > 4 ? 4 : 1)>(left, rows, panel, out, next);
}

}  // namespace detkit

// Winograd's F(4x4, 3x3) (Lavin and Gray, 2016). A 4x4 tile of a 3x3 convolution is
//   A' [(G g G') * (B' d B)] A
// for the filter g and the 6x6 patch d: 36 products for each pair of channels, in place of 144.
#pragma once

#include "microkernel.h"

namespace detkit {

constexpr int kTile = 4, kPatch = 6, kPlanes = kPatch * kPatch;

// The polynomials are evaluated at 0, +-a, +-b and infinity. These points round about a third as
// much as the usual 1 and 2.
constexpr double kA = 0.625, kB = 1.5, kAA = kA * kA, kBB = kB * kB;
constexpr double kNormA = 2 * kAA * (kAA - kBB), kNormB = 2 * kBB * (kBB - kAA);

struct PatchMatrix {  // B'
  static constexpr int rows = 6, columns = 6;
  static constexpr double at[6][6] = {
      {kAA * kBB, 0, -kAA - kBB, 0, 1, 0}, {0, -kA * kBB, -kBB, kA, 1, 0},
      {0, kA * kBB, -kBB, -kA, 1, 0},      {0, -kB * kAA, -kAA, kB, 1, 0},
      {0, kB * kAA, -kAA, -kB, 1, 0},      {0, kAA * kBB, 0, -kAA - kBB, 0, 1}};
};

struct FilterMatrix {  // G
  static constexpr int rows = 6, columns = 3;
  static constexpr double at[6][3] = {{1 / (kAA * kBB), 0, 0},
                                      {1 / kNormA, kA / kNormA, kAA / kNormA},
                                      {1 / kNormA, -kA / kNormA, kAA / kNormA},
                                      {1 / kNormB, kB / kNormB, kBB / kNormB},
                                      {1 / kNormB, -kB / kNormB, kBB / kNormB},
                                      {0, 0, 1}};
};

struct TileMatrix {  // A'
  static constexpr int rows = 4, columns = 6;
  static constexpr double at[4][6] = {{1, 1, 1, 1, 1, 0},
                                      {0, kA, -kA, kB, -kB, 0},
                                      {0, kAA, kAA, kBB, kBB, 0},
                                      {0, kA * kAA, -kA * kAA, kB * kBB, -kB * kBB, 1}};
};

// Computes M x M' for a vector of channels at once, or M' x M, which is its gradient.
// `read(i, j)` gives x, and `write(i, j, value)` takes the result.
template <class Matrix, bool Transposed = false, class Read, class Write>
inline void sandwich(Read read, Write write) {
  constexpr int outs = Transposed ? Matrix::columns : Matrix::rows;
  constexpr int ins = Transposed ? Matrix::rows : Matrix::columns;
  // Unrolled, so that the factors are constants and the zeros vanish.
  const auto combine = [](int out, const Vec* values) __attribute__((always_inline)) {
    Vec sum = -Vec{};  // which the compiler may drop, unlike +0
#pragma GCC unroll 6
    for (int in = 0; in < ins; ++in) {
      const float factor = float(Transposed ? Matrix::at[in][out] : Matrix::at[out][in]);
      if (factor != 0) sum += factor * values[in];
    }
    return sum;
  };
  Vec half[outs][ins];
#pragma GCC unroll 6
  for (int j = 0; j < ins; ++j) {
    Vec column[ins];
#pragma GCC unroll 6
    for (int i = 0; i < ins; ++i) column[i] = read(i, j);
#pragma GCC unroll 6
    for (int i = 0; i < outs; ++i) half[i][j] = combine(i, column);
  }
#pragma GCC unroll 6
  for (int i = 0; i < outs; ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < outs; ++j) write(i, j, combine(j, half[i]));
  }
}

// One matrix for each of the 36 places in a transformed patch.
class Planes {
 public:
  // An odd number of cache lines apart, or all 36 would compete for one set of the cache.
  void reshape(int64_t plane_size) {
    stride_ = (ceil_div(plane_size, 16) | 1) * 16;
    if (size_t(kPlanes * stride_ + 16) > storage_.size()) storage_.resize(kPlanes * stride_ + 16);
    data_ = storage_.data() + -reinterpret_cast<uintptr_t>(storage_.data()) % 64 / sizeof(float);
  }

  float* operator[](int plane) const { return data_ + plane * stride_; }

  auto reader(int64_t offset) const {
    return [at = data_ + offset, stride = stride_](int i, int j) {
      return load(at + (i * kPatch + j) * stride);
    };
  }

  auto writer(int64_t offset) const {
    return [at = data_ + offset, stride = stride_](int i, int j, Vec value) {
      store(at + (i * kPatch + j) * stride, value);
    };
  }

 private:
  std::vector<float> storage_;
  float* data_ = nullptr;
  int64_t stride_ = 0;
};

}  // namespace detkit

// Moves values between channels-first and channels-last order.
#pragma once

#include <type_traits>

#include "runtime.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

namespace detkit {

// A square of floats, four columns at a time: the loads put every fourth row into a 128-bit lane
// of its own, and the shuffles, which stay inside those lanes, do the rest.
#if defined(__AVX512F__)
constexpr int kSquare = 16;

inline void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int left = 0; left < kSquare; left += 4) {
    __m512 rows[4];
    for (int row = 0; row < 4; ++row) {
      const float* top = from + row * from_stride + left;
      __m512 lanes = _mm512_zextps128_ps512(_mm_loadu_ps(top));
      lanes = _mm512_mask_broadcast_f32x4(lanes, 0x00F0, _mm_loadu_ps(top + 4 * from_stride));
      lanes = _mm512_mask_broadcast_f32x4(lanes, 0x0F00, _mm_loadu_ps(top + 8 * from_stride));
      rows[row] = _mm512_mask_broadcast_f32x4(lanes, 0xF000, _mm_loadu_ps(top + 12 * from_stride));
    }
    const __m512 a = _mm512_shuffle_ps(rows[0], rows[1], 0x44);
    const __m512 b = _mm512_shuffle_ps(rows[0], rows[1], 0xEE);
    const __m512 c = _mm512_shuffle_ps(rows[2], rows[3], 0x44);
    const __m512 d = _mm512_shuffle_ps(rows[2], rows[3], 0xEE);
    _mm512_storeu_ps(to + (left + 0) * to_stride, _mm512_shuffle_ps(a, c, 0x88));
    _mm512_storeu_ps(to + (left + 1) * to_stride, _mm512_shuffle_ps(a, c, 0xDD));
    _mm512_storeu_ps(to + (left + 2) * to_stride, _mm512_shuffle_ps(b, d, 0x88));
    _mm512_storeu_ps(to + (left + 3) * to_stride, _mm512_shuffle_ps(b, d, 0xDD));
  }
}
#elif defined(__AVX__)
constexpr int kSquare = 8;

inline void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int left = 0; left < kSquare; left += 4) {
    __m256 rows[4];
    for (int row = 0; row < 4; ++row) {
      const float* top = from + row * from_stride + left;
      rows[row] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(top)),
                                       _mm_loadu_ps(top + 4 * from_stride), 1);
    }
    const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpackhi_ps(rows[0], rows[1]);
    const __m256 c = _mm256_unpacklo_ps(rows[2], rows[3]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(to + (left + 0) * to_stride, _mm256_shuffle_ps(a, c, 0x44));
    _mm256_storeu_ps(to + (left + 1) * to_stride, _mm256_shuffle_ps(a, c, 0xEE));
    _mm256_storeu_ps(to + (left + 2) * to_stride, _mm256_shuffle_ps(b, d, 0x44));
    _mm256_storeu_ps(to + (left + 3) * to_stride, _mm256_shuffle_ps(b, d, 0xEE));
  }
}
#else
constexpr int kSquare = 8;
#endif

// to[column][row] = from[row][column]
template <class T>
void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  for (int64_t left = 0; left < columns; left += kSquare) {
    for (int64_t top = 0; top < rows; top += kSquare) {
      const T* source = from + top * from_stride + left;
      T* target = to + left * to_stride + top;
      const int64_t height = std::min<int64_t>(kSquare, rows - top);
      const int64_t width = std::min<int64_t>(kSquare, columns - left);
#ifdef __AVX__
      if constexpr (std::is_same_v<T, float>) {
        if (height == kSquare && width == kSquare) {
          transpose_square(source, from_stride, target, to_stride);
          continue;
        }
      }
#endif
      for (int64_t column = 0; column < width; ++column) {
        for (int64_t row = 0; row < height; ++row) {
          target[column * to_stride + row] = source[row * from_stride + column];
        }
      }
    }
  }
}

}  // namespace detkit

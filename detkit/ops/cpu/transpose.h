// Moves values between channels-first and channels-last order.
#pragma once

#include <type_traits>

#include "runtime.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

namespace detkit {

#ifdef __AVX__
inline void transpose_8x8(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int half = 0; half < 8; half += 4) {
    __m256 rows[4];
    for (int row = 0; row < 4; ++row) {
      const float* upper = from + row * from_stride + half;
      rows[row] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(upper)),
                                       _mm_loadu_ps(upper + 4 * from_stride), 1);
    }
    const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpackhi_ps(rows[0], rows[1]);
    const __m256 c = _mm256_unpacklo_ps(rows[2], rows[3]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(to + (half + 0) * to_stride, _mm256_shuffle_ps(a, c, 0x44));
    _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(a, c, 0xEE));
    _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(b, d, 0x44));
    _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(b, d, 0xEE));
  }
}
#endif

// to[column][row] = from[row][column]
template <class T>
void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  for (int64_t top = 0; top < rows; top += 8) {
    for (int64_t left = 0; left < columns; left += 8) {
      const T* source = from + top * from_stride + left;
      T* target = to + left * to_stride + top;
      const int64_t height = std::min<int64_t>(8, rows - top);
      const int64_t width = std::min<int64_t>(8, columns - left);
#ifdef __AVX__
      if constexpr (std::is_same_v<T, float>) {
        if (height == 8 && width == 8) {
          transpose_8x8(source, from_stride, target, to_stride);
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

// The storage types of features, and their conversion to and from the accumulation type.
#pragma once

#include "common.cuh"

#ifdef __CUDACC__  // the tests' emulator has its own form of these two instructions
DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

template <class T>
struct Plain {
  using Real = T;
  T value;

  DEVICE T get() const { return value; }
  DEVICE void set(T sum) { value = sum; }
};

struct Half {
  using Real = float;
  unsigned short bits;

  DEVICE float get() const { return half_to_float(bits); }
  DEVICE void set(float sum) { bits = float_to_half(sum); }
};

// bfloat16: the upper 16 bits of a float.
struct BFloat {
  using Real = float;
  unsigned short bits;

  DEVICE float get() const { return __uint_as_float(unsigned(bits) << 16); }

  DEVICE void set(float sum) {
    const unsigned whole = __float_as_uint(sum);
    const unsigned nearest_even = (whole + 0x7fffu + (whole >> 16 & 1u)) >> 16;
    bits = static_cast<unsigned short>(sum == sum ? nearest_even : 0x7fc0u);
  }
};

// Adjacent channels that move in one 16-byte load or store; VECTOR_BYTES in pooling.py.
template <class V>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(V);
  V values[kSize];
};

template <class V>
struct VectorSum {
  using Real = typename V::Real;
  Real sums[Vector<V>::kSize] = {};

  DEVICE void add(Real weight, const V* source) {
    const Vector<V> loaded = *reinterpret_cast<const Vector<V>*>(source);
#pragma unroll
    for (int at = 0; at < Vector<V>::kSize; ++at) {
      sums[at] = fma(weight, loaded.values[at].get(), sums[at]);
    }
  }

  DEVICE void store(V* target) const {
    Vector<V> rounded;
#pragma unroll
    for (int at = 0; at < Vector<V>::kSize; ++at) rounded.values[at].set(sums[at]);
    // As four words, or the compiler stores halves one by one.
    uint4 words;
    memcpy(&words, &rounded, sizeof words);
    __stwb(reinterpret_cast<uint4*>(target), words);
  }
};

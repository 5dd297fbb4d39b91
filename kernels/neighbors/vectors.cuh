// Reads stored vectors. ELEMENT names their type as NumPy does.
#pragma once
#include "neighbors/search.cuh"

using float64 = double;
using float32 = float;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using int8 = signed char;
using uint8 = unsigned char;
using Element = ELEMENT;

constexpr bool kIsFloat64 = sizeof(Element) == 8;

template <class T> __device__ float as_float(T x) { return x; }
__device__ inline float as_float(float16 x) { return from_half(x.bits); }
__device__ inline float as_float(bfloat16 x) { return bits_as<float>(unsigned(x.bits) << 16); }
template <class T> __device__ double as_double(T x) { return widen(as_float(x)); }
__device__ inline double as_double(double x) { return x; }

template <class T, int kCount>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Pack {
  T at[kCount];
};

struct Vector {
  const Element* elements;
  int width;

  __device__ Vector(const char* rows, i64 pitch, i64 row, i64 width)
      : elements(reinterpret_cast<const Element*>(rows + row * pitch)), width(width) {}

  __device__ double operator[](int column) const { return as_double(elements[column]); }

  // The elements from `first`, a multiple of `kCount`, on. Those past the end are zero.
  template <int kCount> __device__ Pack<Element, kCount> pack(int first) const {
    using Packed = Pack<Element, kCount>;
    if (first + kCount <= width && reinterpret_cast<u64>(elements) % alignof(Packed) == 0) {
      return *reinterpret_cast<const Packed*>(elements + first);
    }
    Packed some = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first + i < width) some.at[i] = elements[first + i];
    }
    return some;
  }
};

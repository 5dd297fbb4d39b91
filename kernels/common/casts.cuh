// Conversions between floats, and between a number and its bits.
#pragma once

template <class To, class From> __device__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// CuPy has the compiler flush subnormal floats to zero, which these two instructions do not.
__device__ inline double widen(float x) {
  double wide = x;
#ifdef __CUDA_ARCH__
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
#endif
  return wide;
}

__device__ inline unsigned narrow_to_bits(double x) {
  unsigned bits = bits_as<unsigned>(float(x));
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f32.f64 %0, %1;" : "=r"(bits) : "d"(x));
#endif
  return bits;
}

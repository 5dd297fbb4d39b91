// The sum of a softmax's exponentials, taken while a row is read for its winners.
//
// MANTISSA_BITS tells which kind of float the logits are.
#pragma once
#include "common/row.cuh"

#if KEY_BYTES == 8
using Real = double;
constexpr Real kLeastReal = -0x1.fffffffffffffp1023;
#else
using Real = float;
constexpr Real kLeastReal = -0x1.fffffep127f;
#endif
constexpr Bits kMinusInfinity = Bits(~Key(0) << MANTISSA_BITS);

// The number in the top bits of `word`.
__device__ inline Real real_of(Key word) {
  Real real;
#if MANTISSA_BITS != 10
  word = word >> kSpareBits << kSpareBits;
  memcpy(&real, &word, sizeof(real));
#elif defined(__CUDA_ARCH__)
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high;}"
      : "=f"(real)
      : "r"(word));
#else
  _Float16 half;
  memcpy(&half, reinterpret_cast<char*>(&word) + 2, sizeof(half));
  real = half;
#endif
  return real;
}

__device__ inline Real logit_of(Bits bits) { return real_of(Key(bits) << kSpareBits); }

// exp((x - reference) / temperature). Subtracting first keeps large logits accurate.
__device__ inline Real weight_of(const KernelParams& params, Real x, Real reference) {
  Real power = (x - reference) * Real(params.rate);
#if KEY_BYTES < 8 && defined(__CUDA_ARCH__)
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  return exp2(power);
#endif
}

template <int Lanes> __device__ double group_sum(double x) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) x += shuffle_xor(x, distance);
  return x;
}

// The weights of some logits, relative to a finite reference that is near the greatest of them.
struct alignas(16) Exponentials {
  double sum = 0;
  Real reference = kLeastReal;

  // Adds vector number `number` of `row`, as a load returned it.
  __device__ void add(const Row& row, Position number, const Vector& vector) {
    const KernelParams& params = row.params;
    Real logits[kVector], peak = reference;
#pragma unroll
    for (int i = 0; i < kVector; ++i) logits[i] = real_of(vector.on_top(i));
    if (const Position first = number * kVector; first < row.begin || first + kVector > row.end) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (!row.competes(first + i)) logits[i] = logit_of(kMinusInfinity);
      }
    }
#pragma unroll
    for (const Real logit : logits) peak = fmax(peak, logit);
    // Each move of the reference rounds the sum, so it waits for a weight of 8.
    if ((peak - reference) * Real(params.rate) > 3) refer_to(params, peak);

    Real total = weight_of(params, logits[0], reference);
#pragma unroll
    for (int i = 1; i < kVector; ++i) total += weight_of(params, logits[i], reference);
    sum += total;
  }

  // Joins each group of `Lanes` lanes into part number `part` of a row's sum.
  template <int Lanes> __device__ void store(const Row& row, u32 part, bool is_wanted = true) {
    const KernelParams& params = row.params;
    Real peak = reference;
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) {
      peak = fmax(peak, shuffle_xor(peak, distance));
    }
    refer_to(params, peak);
    sum = group_sum<Lanes>(sum);
    if (is_wanted && lane_id() % Lanes == 0) {
      params[params.exponentials][row.number * params.summed_parts + part] = *this;
    }
  }

  __device__ void refer_to(const KernelParams& params, Real other) {
    sum *= weight_of(params, reference, other);
    reference = other;
  }
};

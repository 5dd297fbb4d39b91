// Blends pairs of picked entries into quantiles, exactly as `dtopk/core/quantiles.py` does.
//
// KIND is NumPy's letter for the dtype, or 'B' for bfloat16. With PICKS the result is an entry.
#include "common/casts.cuh"
#include "ranks/params.cuh"

__device__ inline double value_of(u64 bits) {
  constexpr int kUnused = 64 - 8 * sizeof(Bits);
  if (KIND == 'i') return i64(bits << kUnused) >> kUnused;
  if (KIND == 'B') return widen(bits_as<float>(u32(bits << 16)));
  if (KIND != 'f') return bits;
  if (sizeof(Bits) == 8) return bits_as<double>(bits);
  if (sizeof(Bits) == 4) return widen(bits_as<float>(u32(bits)));
  // The fields of a half fit those of a double, and a product then corrects the exponent's bias.
  const u64 infinite = (bits & 0x7C00) == 0x7C00 ? 0x7FFull << 52 : 0;
  return bits_as<double>(bits >> 15 << 63 | infinite | (bits & 0x7FFF) << 42) * 0x1p1008;
}

__device__ inline double weight_at(const RankParams& params, double place) {
  const double lower = floor(place), fraction = place - lower;
  if (!params.stepped) return fraction;
  if (fraction == params.step_at) return i64(lower) % 2 ? params.step_on_odd : params.step_on_even;
  return fraction < params.step_at ? params.step_before : params.step_after;
}

__device__ inline double between(double low, double high, double weight) {
  if (weight == 0 || low == high) return low;
  if (weight == 1) return high;
  const double gap = high - low;
  if (gap - gap != 0) return low * (1 - weight) + high * weight;
  return weight < 0.5 ? low + gap * weight : high - gap * (1 - weight);
}

RANK_KERNEL(interpolate, 1) {
  const u64 row = thread_in_grid();
  if (row >= params.rows) return;
  const i64 count = params.counts[row];
  const i64 competing = params.competing ? params.competing[row] : params.everything;
  const bool is_void = count == 0 || (!params.skipna && count < competing);
  for (int number = 0; number < params.length / 2; ++number) {
    const Bits* const pair = params.input + row * params.length + 2 * number;
    const double weight =
        weight_at(params, params.place(number, count, params.places[number].offset));
    const u64 at = number * params.rows + row;
    if (params.weights) params.weights[at] = weight;
    if constexpr (PICKS) {
      static_cast<Bits*>(params.quantiles)[at] = is_void ? Bits(params.padding) : pair[weight != 0];
      continue;
    }
    const double value = between(value_of(pair[0]), value_of(pair[1]), weight);
    const bool is_nan = is_void || value != value;
    if constexpr ((KIND == 'f' || KIND == 'B') && sizeof(Bits) <= 4) {
      static_cast<u32*>(params.quantiles)[at] = is_nan ? 0x7FC00000 : narrow_to_bits(value);
    } else {
      static_cast<u64*>(params.quantiles)[at] = is_nan ? 0x7FF8ull << 48 : bits_as<u64>(value);
    }
  }
}

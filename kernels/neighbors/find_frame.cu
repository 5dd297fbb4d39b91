// One block finds the centre and the scale from a few rows. Medians ignore outliers, and being one
// of the stored numbers, a median can be subtracted from the others in their own precision.
#include "neighbors/placing.cuh"

constexpr int kSample = 15;
constexpr int kTypicalNormExponent = 4;
// A scale for narrower types must fit a float, in which `scan_raw` applies it.
constexpr int kMostExponent = kIsFloat64 ? 400 : 90;

// The median of those that are not NaN, or 0 if there is none.
__device__ double median(const double (&values)[kSample]) {
  int count = 0;
#pragma unroll
  for (const double value : values) count += value == value;
  double found = 0;
#pragma unroll
  for (int i = 0; i < kSample; ++i) {
    int below = 0;
#pragma unroll
    for (int j = 0; j < kSample; ++j) {
      below += j < i ? values[j] <= values[i] : values[j] < values[i];
    }
    if (values[i] == values[i] && below == count / 2) found = values[i];
  }
  return found;
}

KERNEL(find_frame) {
  __shared__ double factors[kSample], squares[kSample];
  const auto sampled = [&](int number) {
    const i64 row = (2 * number + 1) * search.rows / (2 * kSample);
    return Vector(search.base, search.base_pitch, row, search.width);
  };
  // Teams beyond the sample read nothing.
  const int team = threadIdx.x / kTeam;
  const bool leads = team < kSample && threadIdx.x % kTeam == 0;
  const int extent = team < kSample ? search.padded_width : 0;

  double factor = 1;
  if (search.metric == kCosine) factor = unit_factor(place(sampled(team), {}, extent));
  if (leads) factors[team] = factor;
  __syncthreads();

  for (int column = threadIdx.x; column < search.padded_width; column += THREADS) {
    double centre = 0;
    if (column < search.width && search.metric != kRawCosine) {
      double values[kSample];
#pragma unroll
      for (int i = 0; i < kSample; ++i) values[i] = sampled(i)[column] * factors[i];
      centre = median(values);
    }
    search.centre()[column] = fabs(centre) < kTame ? centre : 0;
  }
  __syncthreads();

  // The team after the sample places the origin, and so measures the centre.
  const Vector vector = team < kSample ? sampled(team) : Vector(search.base, 0, 0, 0);
  const double square =
      place(vector, {factor, search.centre()}, team <= kSample ? search.padded_width : 0);
  if (leads) squares[team] = square > 0 ? square : not_a_number();
  __syncthreads();

  const int exponent = (int(bits_as<u64>(median(squares)) >> 52) - 1023) / 2;
  const int wanted = exponent < -kMostExponent ? 0 : kTypicalNormExponent - exponent;
  const int power = wanted < -kMostExponent  ? -kMostExponent
                    : wanted < kMostExponent ? wanted
                                             : kMostExponent;
  const double scale = bits_as<double>(u64(1023 + power) << 52);
  if (threadIdx.x == kSample * kTeam) search.scale() = scale, search.reach() = scale * sqrt(square);
  for (int column = threadIdx.x; column < search.padded_width; column += THREADS) {
    search.shifts()[column] = -scale * search.centre()[column];
  }
}

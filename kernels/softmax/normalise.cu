// Joins the parts of each row's exponentials, relative to the first of its sorted winners.
// It writes that sum, or the winners' log-probabilities, or both.
//
// A team of TEAM threads takes a row. That is a part of a warp, or else the whole block.
#include "softmax/exponentials.cuh"

constexpr double kLog2 = 0.6931471805599453;

__device__ inline double team_sum(double x) {
  if constexpr (TEAM <= kWarp) return group_sum<TEAM <= kWarp ? TEAM : 1>(x);
  __shared__ double totals[kWarps];
  totals[warp_id()] = group_sum<kWarp>(x);
  __syncthreads();
  return group_sum<kWarp>(lane_id() < kWarps ? totals[lane_id()] : 0);
}

KERNEL(normalise, 1) {
  const u32 member = threadIdx.x % TEAM;
  const u64 number = thread_in_grid() / TEAM, row = smaller(number, params.rows - 1);
  const Bits* const winners = params.values + row * params.k;
  const Real peak = logit_of(winners[0]);

  double sum = 0;
#pragma unroll 4
  for (u32 i = member; i < params.summed_parts; i += TEAM) {
    Exponentials part = params[params.exponentials][row * params.summed_parts + i];
    part.refer_to(params, fmax(peak, kLeastReal));
    sum += part.sum;
  }
  sum = team_sum(sum);
  if (number >= params.rows) return;

  if (params.sums && member == 0) params.sums[row] = sum;
  if (!params.logprobs) return;
  Real* const logprobs = static_cast<Real*>(params.logprobs) + row * params.k;
  const double normaliser = log(larger(sum, 1.0));  // rounding must not give a probability over 1
  for (u64 rank = member; rank < params.k; rank += TEAM) {
    logprobs[rank] = (double(logit_of(winners[rank])) - peak) * (params.rate * kLog2) - normaliser;
  }
}

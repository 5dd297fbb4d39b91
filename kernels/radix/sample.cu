// Draws a sample of each row for `filter.cu`, and keeps the best entry of each group of draws.
//
// There is one draw in each of many equal strata. Groups take their strata in laps, and a hash
// shuffles each lap, so that neither a period nor a smooth peak in the data puts the winners into
// the same groups.
#include "common/row.cuh"
#include "common/team.cuh"

KERNEL(sample, 1) {
  clear_counters(params);
  const u32 groups = params.groups, group_size = params.group_size, draws = groups * group_size;
  const u32 blocks_per_row = draws / THREADS;
  const Row row(params, blockIdx.x / blocks_per_row);
  const u32 draw = blockIdx.x % blocks_per_row * THREADS + threadIdx.x;
  const u32 group = draw / group_size, lap = draw % group_size;

  // Groups and draws both come in powers of two.
  const u64 stratum = lap * groups + shuffled(group, groups, splitmix(row.number, lap));
  const int log_draws = bit_width(draws - 1);
  const u64 first = stratum * params.n >> log_draws;
  const u64 length = ((stratum + 1) * params.n >> log_draws) - first;
  const u64 index = first + __umul64hi(splitmix(~row.number, draw), length);
  // A draw that does not compete must still differ from the others, for the sort.
  Entry best = index < row.n ? row.entry_at(index) : 0;
  if (kMayFallShort && !best) best = row.padding(params.k + draw);

  for (u32 distance = 1; distance < smaller<u32>(group_size, kWarp); distance *= 2) {
    best = larger(best, shuffle_xor(best, distance));
  }
  __shared__ Entry best_of_warp[kWarps];
  if (lane_id() == 0) best_of_warp[warp_id()] = best;
  __syncthreads();
  if (lap > 0) return;
  for (u32 i = 1; i < group_size / kWarp; ++i) best = larger(best, best_of_warp[warp_id() + i]);
  params[params.samples][row.number * groups + group] = best;
}

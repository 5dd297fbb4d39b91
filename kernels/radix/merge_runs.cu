// Merges pairs of sorted runs from `winners` into `merged`, or at the last step into the result.
// Each block makes `params.capacity` entries of the output.
#include "common/row.cuh"
#include "common/sort.cuh"

struct Run {
  const Entry* entries;
  Position length;
};

// How many of the best `count` entries of two runs come from the left one.
__device__ Position taken_from_left(Run left, Run right, Position count) {
  Position low = count - smaller(count, right.length), high = smaller(count, left.length);
  while (low < high) {
    const Position middle = low + (high - low) / 2;
    if (left.entries[middle] > right.entries[count - middle - 1]) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

KERNEL(merge_runs, 1) {
  const u32 blocks_per_row = params.blocks_per_row;
  const Row row(params, blockIdx.x / blocks_per_row);
  const Position k = params.k, run = params.run;
  const Position first = blockIdx.x % blocks_per_row * params.capacity;
  const int count = smaller<Position>(params.capacity, k - first);
  const Position pair = first / (2 * run) * (2 * run), skipped = first - pair;
  const Run left{params[params.winners] + row.number * k + pair, smaller(run, k - pair)};
  const Run right{left.entries + left.length, smaller(run, k - pair - left.length)};

  __shared__ Position cuts[2];
  if (threadIdx.x < 2) {
    cuts[threadIdx.x] = taken_from_left(left, right, skipped + threadIdx.x * count);
  }
  __syncthreads();
  const int from_left = cuts[1] - cuts[0];
  Entry* const parts = dynamic_shared<Entry>();
  for (int i = threadIdx.x; i < count; i += THREADS) {
    parts[i] = i < from_left ? left.entries[cuts[0] + i]
                             : right.entries[skipped - cuts[0] + (i - from_left)];
  }
  __syncthreads();

  for (int i = threadIdx.x; i < count; i += THREADS) {
    const Entry entry = parts[i];
    const int place = i < from_left ? i + count_better(parts + from_left, count - from_left, entry)
                                    : i - from_left + count_better(parts, from_left, entry);
    if (2 * run >= k) {
      row.write(first + place, entry);
    } else {
      params[params.merged][row.number * k + first + place] = entry;
    }
  }
}

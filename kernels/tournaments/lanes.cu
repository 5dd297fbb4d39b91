// A small k of short rows, by a tournament: LANES lanes take a row, and pull out a winner a round.
//
// The row is cut into SPANS spans, of one quad of elements for each lane, and lane w keeps the
// maximum of span w. A round finds the best span, finds the winner in it, strikes that out and
// renews the span's maximum. Winners come out sorted, and no data takes longer than any other.
#include "common/row.cuh"
#include "tournaments/quads.cuh"

// The lowest lane of this lane's group for which `condition` holds.
__device__ inline int first_lane(bool condition) {
  return __ffs(__ballot_sync(kAllLanes, condition) >> (lane_id() & -LANES)) - 1;
}

// Loads this lane's quad of each span. What lies past the end of a full row reads as the worst
// value; in other rows, the kernel hides it.
__device__ inline void load_quads(const Row& row, int lane, Quad (&quads)[SPANS]) {
  const int n = row.n;
  const Bits worst = row.params.worst;
  const bool aligned = !STRIDED && reinterpret_cast<u64>(row.data) % alignof(Quad) == 0;
  if (aligned && (kMayFallShort || n % kQuad == 0)) {
    Quad last = {worst, worst, worst, worst};
#pragma unroll
    for (int i = 0; kMayFallShort && i < kQuad - 1; ++i) {
      if (i < n % kQuad) last.of[i] = row.at(n / kQuad * kQuad + i);
    }
    const Quad* mine = reinterpret_cast<const Quad*>(row.data) + lane;
#pragma unroll
    for (int w = 0; w < SPANS; ++w) {
      quads[w] = last;
      if (w * LANES + lane < n / kQuad) quads[w] = mine[w * LANES];
    }
  } else {
#pragma unroll
    for (int i = 0; i < SPANS * kQuad; ++i) {
      const int index = (i / kQuad * LANES + lane) * kQuad + i % kQuad;
      quads[i / kQuad].of[i % kQuad] = index < n ? row.at(index) : worst;
    }
  }
}

// Loads the mask for the same quads, a byte for each element. Past the row's end it is 0.
__device__ inline void load_flags(const Row& row, int lane, u32 (&flags)[SPANS]) {
  const int n = row.n;
  if (row.params.where_stride == 1 && (reinterpret_cast<u64>(row.mask) | n) % kQuad == 0) {
    const u32* mine = reinterpret_cast<const u32*>(row.mask) + lane;
#pragma unroll
    for (int w = 0; w < SPANS; ++w) flags[w] = w * LANES + lane < n / kQuad ? mine[w * LANES] : 0;
  } else {
#pragma unroll
    for (int i = 0; i < SPANS * kQuad; ++i) {
      const int index = (i / kQuad * LANES + lane) * kQuad + i % kQuad;
      if (index < n && row.allows(index)) flags[i / kQuad] |= 1u << 8 * (i % kQuad);
    }
  }
}

// The index of the competitor number `nth` among those with key 0, or else one past the row's end.
__device__ inline int nth_of_the_worst(const Row& row, int nth) {
  for (int index = 0; index < row.n && row.params.floor == 0; ++index) {
    if (row.allows(index) && key_of(row.params, row.at(index)) == 0 && nth-- == 0) return index;
  }
  return row.n;
}

KERNEL(lanes, 1) {
  const int lane = threadIdx.x % LANES, k = params.k;
  const u64 number = thread_in_grid() / LANES;
  const Row row(params, smaller(number, params.rows - 1));  // spare lanes still join in shuffles
  // Shared memory serves as registers that can be indexed: no thread touches another's part.
  Keys* const my_keys = dynamic_shared<Keys>() + threadIdx.x;

  Quad quads[SPANS];
  u32 flags[SPANS] = {};
  load_quads(row, lane, quads);
  if (MASKED) load_flags(row, lane, flags);
  Key my_span_best = 0;
#pragma unroll
  for (int w = 0; w < SPANS; ++w) {
    Keys keys;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const bool competes = MASKED ? flags[w] & 0xffu << 8 * i
                                   : !kMayFallShort || (w * LANES + lane) * kQuad + i < row.n;
      keys.of[i] = competes ? key_of(params, quads[w].of[i]) : 0;
    }
    my_keys[w * THREADS] = keys;
    const Key best = group_max<LANES>(best_of(keys));
    if (lane == w) my_span_best = best;
  }

  int above_zero = 0;
  for (int first = 0; first < k; first += LANES) {
    // Each lane keeps one round's winner, so that the group writes them together.
    Key my_key = 0;
    int my_index = 0;
    for (int round = 0; round < smaller(LANES, k - first); ++round) {
      const Key best = group_max<LANES>(my_span_best);
      const int span = first_lane(my_span_best == best);
      const Keys keys = my_keys[span * THREADS];
      const int at = first_with(keys, best);
      const int holder = first_lane(best_of(keys) == best);
      const int index = __shfl_sync(kAllLanes, (span * LANES + lane) * kQuad + at, holder, LANES);
      if (lane == round) my_key = best, my_index = index;
      above_zero += best > 0;

      if (lane == holder) my_keys[span * THREADS].of[at] = 0;
      const Key rest = group_max<LANES>(best_of(my_keys[span * THREADS]));
      if (lane == span) my_span_best = rest;
    }
    const int rank = first + lane;
    if (rank >= k || number >= params.rows) continue;
    // An element with key 0 looks like one that was struck out, so the rounds cannot place it.
    if (!my_key) my_index = nth_of_the_worst(row, rank - above_zero);
    row.write(Output(params), row.number * k + rank, my_key, my_index);
  }
}

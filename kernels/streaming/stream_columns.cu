// A small k of many rows that lie side by side. A thread goes down its row, and keeps the best KEPT
// entries so far in registers. What beats the last of them waits on a stack in shared memory, until
// a lane of the warp has enough for a sorting network.
//
// A thread takes the row's batches of LOADS elements in a scattered order, or every element of an
// ascending row would beat the others. Several threads may share a row, and merge at the end.
#include "common/network.cuh"
#include "common/winners.cuh"

constexpr u32 kParts = THREADS / ROWS;
static_assert(ROWS % kWarp == 0, "the lanes of a warp must take the same batches");

// The best entries so far, in order.
struct Best {
  Entry of[KEPT] = {};

  // `sorted(i)` gives `Count` more entries, best first.
  template <int Count, class Sorted> __device__ void absorb(Sorted sorted) {
#pragma unroll
    for (int i = 0; i < Count && i < KEPT; ++i) {
      of[KEPT - 1 - i] = larger(of[KEPT - 1 - i], sorted(i));
    }
    sort_valley(of);
  }
};

// One thread's column of dynamic shared memory, with room for MERGED + LOADS - 1 raw keys.
struct Stack {
  static constexpr u32 kStep = THREADS * sizeof(Winner);
  const u32 bottom = __cvta_generic_to_shared(dynamic_shared<Winner>() + threadIdx.x);
  u32 top = bottom;  // as a pointer this would take 64 bits, and twice the instructions

  __device__ static Winner& at(u32 address) {
    return *static_cast<Winner*>(__cvta_shared_to_generic(address));
  }
  __device__ bool holds(u32 count) const { return top >= bottom + count * kStep; }
  __device__ void push(Key raw, u32 index) { at(top) = {raw, index}, top += kStep; }

  __device__ void pop_into(const KernelParams& params, Best& best) {
    const u32 end = top;
    top = holds(MERGED) ? top - MERGED * kStep : bottom;
    Entry popped[MERGED];
#pragma unroll
    for (int i = 0; i < MERGED; ++i) {
      const Winner hit = at(top + i * kStep);
      const Entry entry = make_entry(params, settle(params, hit.key), hit.index);
      popped[i] = top + i * kStep < end ? entry : 0;
    }
    sort_runs<MERGED>(popped, {~Entry(0)});
    best.absorb<MERGED>([&](int i) { return popped[i]; });
  }
};

__device__ inline void load_batch(const Row& row, u32 first, Bits (&loaded)[LOADS]) {
  const Bits* element = row.address(first);
#pragma unroll
  for (int i = 0; i < LOADS; ++i, element += row.stride()) loaded[i] = *element;
}

// The best of the batches that fall to `part`. The last part also takes what fills no batch.
__device__ inline Best stream(const Row& row, u32 part) {
  const KernelParams& params = row.params;
  const u32 batches = row.n / LOADS, leap = params.leap * kParts % batches;
  Best best;
  Stack stack;
#pragma unroll 4
  for (u32 i = batches * LOADS; i < row.n && part == kParts - 1; ++i) {
    stack.push(raw_key_of(params, row.at(i)), i);
  }
#pragma unroll 1
  for (u32 turn = part, batch = u32(params.leap) * part % batches;; turn += kParts) {
    const bool goes_on = turn < batches;
    const u32 first = batch * LOADS;
    Bits loaded[LOADS];  // which are on their way during the merge
    if (goes_on) load_batch(row, first, loaded);
#pragma unroll 1
    while (__any_sync(kAllLanes, stack.holds(goes_on ? MERGED : 1))) stack.pop_into(params, best);
    if (!goes_on) return best;

    const Hurdle hurdle(params, best.of[KEPT - 1], first);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const Key raw = raw_key_of(params, loaded[i]);
      if (hurdle.is_possible & (raw >= hurdle.raw_key)) stack.push(raw, first + i);
    }
    batch += batch + leap < batches ? leap : leap - batches;
  }
}

KERNEL(stream_columns, BLOCKS) {
  const u64 first_row = u64(blockIdx.x) * ROWS;
  const u32 part = threadIdx.x / ROWS;
  Best best = stream({params, smaller(first_row + threadIdx.x % ROWS, params.rows - 1)}, part);

  // These take the place of the stacks. An odd pitch spreads them over the banks.
  constexpr u32 kPitch = KEPT | 1;
  Winner* const mine = dynamic_shared<Winner>() + threadIdx.x * kPitch;
  __syncthreads();
#pragma unroll 1
  for (u32 half = kParts / 2;; half /= 2) {
    if (half <= part && part < larger(2 * half, 1u)) {
#pragma unroll
      for (int i = 0; i < KEPT; ++i) {
        mine[i] = {key_in(params, best.of[i]), u32(slot_in(params, best.of[i]))};
      }
    }
    __syncthreads();
    if (half == 0) break;
    const Winner* const theirs = mine + half * ROWS * kPitch;
    if (part >= half) continue;
    best.absorb<KEPT>([&](int i) { return make_entry(params, theirs[i].key, theirs[i].index); });
  }
  write_winners(params, first_row, 0, params.k, dynamic_shared<Winner>(), kPitch);
}

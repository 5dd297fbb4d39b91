// Short rows, by a tournament tree for each in shared memory. The whole block loads ROWS rows and
// builds their trees, and then one thread pulls a row's winners out of its tree, best first.
//
// A node holds the best key of each of its four children, and the LEAVES nodes at the bottom hold
// the row's keys. The trees are interleaved, so threads never meet in a bank, wherever they are.
#include "common/winners.cuh"
#include "tournaments/quads.cuh"

template <int Level> constexpr int kNodesAt = ((LEAVES - 1) >> 2 * Level) + 1;
template <int Level> constexpr int kNodesBelow = kNodesBelow<Level - 1> + kNodesAt<Level - 1>;
template <> constexpr int kNodesBelow<0> = 0;
constexpr int kRoot = LEVELS - 1;
constexpr int kSharers = THREADS / ROWS;  // the threads that load one row
constexpr int kOwned = (LEAVES + kSharers - 1) / kSharers;

// The block's dynamic shared memory. Rows that are contiguous pass through it first.
struct Forest {
  Keys nodes[kNodesBelow<LEVELS>][ROWS];

  // A row's winners on their way to the result. Their room is odd, which spreads them over the
  // banks.
  __device__ Winner* winners(const KernelParams& params, u32 row) {
    return reinterpret_cast<Winner*>(this + 1) + row * u32(params.capacity);
  }
};

__device__ inline Forest& forest() { return *dynamic_shared<Forest>(); }
template <int Level> __device__ Keys& node(u32 i) {
  return forest().nodes[kNodesBelow<Level> + i][threadIdx.x % ROWS];
}

// Where the card can, it copies to shared memory without a register, and so with many in flight.
__device__ inline void start_copy(Bits* shared, const Bits* global) {
#if __CUDA_ARCH__ >= 800 && KEY_BYTES >= 4
  const u32 to = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(KEY_BYTES));
#else
  *shared = *global;
#endif
}
__device__ inline void finish_copies() {
#if __CUDA_ARCH__ >= 800 && KEY_BYTES >= 4
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Neighbouring threads copy neighbouring elements, and leave them row by row in `staged`. Rows
// whose length would have many of them start in one bank are PADDED by one.
__device__ inline void stage_rows(const KernelParams& params, u64 first_row, Bits* staged) {
  const u32 n = params.n, count = smaller<u64>(params.rows - first_row, ROWS) * n;
  const Bits* const first = as_one_address(params.input + first_row * params.inner_stride);
  const Divider by_n(n);
  const i64 gap = params.inner_stride - n;
#pragma unroll 8
  for (u32 place = threadIdx.x; place < count; place += THREADS) {
    const u32 row = by_n(place);
    start_copy(staged + place + PADDED * row, first + place + (PACKED ? 0 : row * gap));
  }
  finish_copies();
  __syncthreads();
}

// Past the row's end stand the worst values, which lose every tie.
__device__ inline void plant_leaves(const Row& row, u64 first_row) {
  const KernelParams& params = row.params;
  const u32 n = row.n, first_leaf = threadIdx.x / ROWS * kOwned, first = first_leaf * kQuad;
  const Bits* element = row.address(first);
  if constexpr (!STRIDED) {
    stage_rows(params, first_row, dynamic_shared<Bits>());
    element = dynamic_shared<Bits>() + u32(row.number - first_row) * (n + PADDED) + first;
  }
  Bits loaded[kOwned * kQuad];
#pragma unroll
  for (int i = 0; i < kOwned * kQuad; ++i, element += row.stride()) {
    loaded[i] = i < int(n - first) ? *element : Bits(params.worst);
  }
  if (!STRIDED) __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    Keys keys;
#pragma unroll
    for (int j = 0; j < kQuad; ++j) keys.of[j] = key_of(params, loaded[i * kQuad + j]);
    if (first_leaf + i < LEAVES) node<0>(first_leaf + i) = keys;
  }
}

template <int Level> __device__ void grow_trees() {
  if (kSharers > 1) __syncthreads();
  if constexpr (Level < LEVELS) {
#pragma unroll
    for (u32 first = 0; first < kNodesAt<Level>; first += kSharers) {
      const u32 i = first + (kSharers > 1 ? threadIdx.x / ROWS : 0);
      if (i >= kNodesAt<Level>) break;
      Keys keys;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const bool exists = kNodesAt<Level - 1> % kQuad == 0 || i * kQuad + j < kNodesAt<Level - 1>;
        keys.of[j] = exists ? best_of(node<Level - 1>(i * kQuad + j)) : 0;
      }
      node<Level>(i) = keys;
    }
    grow_trees<Level + 1>();
  }
}

// Follows the winner's key down from a node, whose number its index holds so far, and strikes it
// out.
template <int Level> __device__ void strike(Keys& keys, Winner& winner) {
  const int turn = first_with(keys, winner.key);
  winner.index = winner.index * kQuad + turn;
  Key rest = 0;
  if constexpr (Level > 0) {
    Keys& stored = node<Level - 1>(winner.index);
    Keys child = stored;
    strike<Level - 1>(child, winner);
    stored = child;
    rest = best_of(child);
  }
#pragma unroll
  for (int j = 0; j < kQuad; ++j) keys.of[j] = j == turn ? rest : keys.of[j];
}

KERNEL(trees, BLOCKS) {
  const u64 first_row = u64(blockIdx.x) * ROWS;
  const Row row(params, smaller(first_row + threadIdx.x % ROWS, params.rows - 1));
  plant_leaves(row, first_row);
  grow_trees<1>();

  const u32 k = params.k, batch = params.capacity;
  Keys root = node<kRoot>(0);
  u32 next_worst = 0;
#pragma unroll 1
  for (u32 rank = 0; rank < k; rank += batch) {
    const u32 count = smaller<u32>(k - rank, batch);
#pragma unroll 1
    for (u32 i = 0; i < count && threadIdx.x < ROWS; ++i) {
      Winner winner{best_of(root), 0};
      strike<kRoot>(root, winner);
      if (!winner.key) {  // which looks like one that was struck out, so the tree cannot place it
        while (key_of(params, row.at(next_worst))) ++next_worst;
        winner.index = next_worst++;
      }
      forest().winners(params, threadIdx.x)[i] = winner;
    }
    __syncthreads();
    write_winners(params, first_row, rank, count, forest().winners(params, 0), batch);
    if (rank + count < k) __syncthreads();
  }
}

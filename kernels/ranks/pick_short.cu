// Finds the entries at given ranks of rows that some lanes of a warp hold in their registers.
//
// For many ranks or very short rows it SORTS, and otherwise it searches with pivots.
// With ACROSS the rows lie side by side, and a block turns them in shared memory.
// With MARKS the result is the mask of the only rank.
#if SORTS
#include "ranks/sorted_row.cuh"
using HeldRow = SortedRow;
#else
#include "ranks/pivoted_row.cuh"
using HeldRow = PivotedRow;
#endif

constexpr bool kTurns = ACROSS && LANES > 1;

__device__ inline u32 count_of(Items items) { return __popc(items) + __popc(u64(items) >> 32); }

template <class Test> __device__ Items items_that(Test test) {
  u32 words[2] = {};
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) add_if(test(i), words[i / 32], 1u << i % 32);
  return u64(words[1]) << 32 | words[0];
}

// They are rough, and what does not compete gets the key 0.
__device__ inline void read_keys(const Line& line, Share share, Key (&keys)[ITEMS]) {
  const u32 n = line.params.n;
  const Bits* const first = line.data + share.position(0) * line.stride;
  using Load = Neighbours<Bits, WIDTH>;
  Load loaded[ITEMS / WIDTH];
#pragma unroll
  for (int i = 0; i < ITEMS; i += WIDTH) {
    const Load* const address = reinterpret_cast<const Load*>(first + i * LANES * line.stride);
    loaded[i / WIDTH] = share.has(i, n) ? *address : Load{};
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const bool competes = share.has(i / WIDTH * WIDTH, n) && line.allows(share.position(i));
    Key key = line.rough_key(Key(loaded[i / WIDTH].of[i % WIDTH]) << kSpareBits);
    pin(key);
    keys[i] = competes ? key : 0;
  }
}

__device__ inline void write_marks(const Line& line, Share share, Items marked) {
  const i64 stride = WIDTH > 1 ? 1 : line.params.marks_stride;
  unsigned char* marks = line.marks() + share.position(0) * stride;
#pragma unroll
  for (int i = 0; i < ITEMS; i += WIDTH, marks += LANES * WIDTH * stride) {
    if (!share.has(i, line.params.n)) break;
    // The product moves each of four bits to a byte of its own.
    const u32 bytes = WIDTH == 1 ? marked >> i & 1 : (marked >> i & 15) * 0x204081 & 0x1010101;
    *reinterpret_cast<Unsigned<WIDTH>::Type*>(marks) = bytes;
  }
}

// Leaves in `reaching` only the `rank + 1` best entries, and returns the position of the last.
__device__ inline u32 break_ties(Share share, Items& reaching, Items tied, u32 rank) {
  const Items better = reaching & ~tied;
  u32 position = 0;
#pragma unroll 1
  for (u32 step = 1 << bit_width(LANES * ITEMS - 1) >> 1; step; step /= 2) {
    const u32 end = smaller<u32>(position + step, LANES * ITEMS);
    if (crew_sum(count_of(better | (reaching & share.before(end)))) <= rank) position = end;
  }
  reaching = better | (reaching & share.before(position + 1));
  return position;
}

// One search serves both ranks of a pair. In a sorted row, each lane can take a pair of its own.
__device__ inline void write_keys(const Line& line, const HeldRow& row, Share own, u32 count) {
  const RankParams& params = line.params;
  const int each = params.per_place, length = PLACES == 1 ? each : params.length;
  const int first = SORTS ? own.lane * each : 0, step = SORTS ? LANES * each : each;
#pragma unroll 1
  for (int target = first; target < length; target += step) {
    const u32 rank = params.rank(target, count);
    const auto [key, next] = row.keys_at(rank);
    if (own.number() >= params.rows || (!SORTS && own.lane > 0)) continue;
    count ? line.write(target, key) : line.pad(target);
    if (each == 1) continue;
    const bool is_same = params.rank(target + 1, count) == rank;
    count ? line.write(target + 1, is_same ? key : next) : line.pad(target + 1);
  }
}

RANK_KERNEL(pick_short, BLOCKS) {
  const Share own{threadIdx.x / LANES, threadIdx.x % LANES};
  const Share moved = kTurns ? Share{threadIdx.x % kRows, threadIdx.x / kRows} : own;
  const Line line(params, smaller(own.number(), params.rows - 1));
  const Line moved_line(params, smaller(moved.number(), params.rows - 1));
  const bool writes = !MARKS && own.number() < params.rows && own.lane == 0;

  Key keys[ITEMS];
  read_keys(moved_line, moved, keys);
  if constexpr (kTurns) {
    moved.store(keys);
    __syncthreads();
    own.load(keys);
  }
  Items competing = own.before(params.n);
  if constexpr (MASKED && !SKIPS_NAN) {
    competing = items_that([&](int i) {
      return own.has(i, params.n) && line.allows(own.position(i));
    });
  }
  u32 counted = SKIPS_NAN ? 0 : ITEMS;  // the search takes the zeros along, as the last keys
#pragma unroll
  for (int i = 0; SKIPS_NAN && i < ITEMS; ++i) add_if(params.is_counted(keys[i]), counted);
  const u32 own_count = SKIPS_NAN ? counted : count_of(competing);
  const u32 count = SKIPS_NAN || MASKED ? crew_sum(own_count) : params.n;
  if (writes) params.counts[line.number] = count;

  const HeldRow row{params, own, keys, counted};
  if constexpr (!INDEXED) return write_keys(line, row, own, count);
#pragma unroll 1
  for (int target = 0; target < (MARKS ? 1 : params.length); ++target) {
    const u32 rank = params.rank(target, count);
    const Pair pair = row.keys_at(rank);
    const Key cut = line.settled(pair.first);
    const Interval<Key> ties = line.rough_keys(cut, cut);
    Items reaching = competing & items_that([&](int i) { return keys[i] >= ties.low; });
    const bool may_tie = pair.second == pair.first || ties.low < ties.high;
    if (!MARKS || __any_sync(kAllLanes, may_tie)) {
      const Items tied = items_that([&](int i) { return keys[i] <= ties.high; });
      const Entry entry = entry_of(cut, break_ties(own, reaching, tied, rank));
      if (writes) count ? line.write(target, entry) : line.pad(target);
    }
    if constexpr (MARKS && kTurns) {
      __syncwarp();
      *reinterpret_cast<Items*>(own.quads()) = reaching;
      __syncthreads();
      reaching = *reinterpret_cast<const Items*>(moved.quads());
    }
    if (MARKS && moved.number() < params.rows) write_marks(moved_line, moved, reaching);
  }
}

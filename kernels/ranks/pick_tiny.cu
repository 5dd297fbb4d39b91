// Finds the entries at given ranks of rows of at most ITEMS elements. A thread sorts a whole row.
#include "ranks/network.cuh"

RANK_KERNEL(pick_tiny, 1) {
  const u64 number = thread_in_grid();
  if (number >= params.rows) return;
  const Line line(params, number);
  Entry entries[ITEMS];
  int count = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const Key key = i < params.n ? line.key_at(i) : 0;
    const bool counts = i < params.n && params.is_counted(key) && line.allows(i);
    entries[i] = counts ? entry_of(key, i) : 0;
    count += counts;
  }
  sort_items<1>(entries);

  params.counts[number] = count;
  for (int target = 0; target < params.length; ++target) {
    const Position rank = params.rank(target, count);
    Entry entry = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) entry = i == rank ? entries[i] : entry;
    count ? line.write(target, entry) : line.pad(target);
  }
}

// The full radix select, for any k: a team of blocks finds the exact threshold, and keeps what
// reaches it. It works on the candidates that an earlier kernel left, or else on the row itself.
// That is also the fallback where a sample misled the filter, so no winner is ever dropped.
#include "outbox.cuh"
#include "radix.cuh"
#include "team.cuh"

// Keeps the best of `source`, as the winners that follow the `certain` ones.
template <class Source>
__device__ void keep_best(const Row& row, const Source& source, Range range, Position certain) {
  const Job& job = row.job;
  const u32 rank = blockIdx.x % u32(job.blocks_per_row);
  // A barrier between blocks costs as much as one block's pass over this many entries.
  const bool alone = job.blocks_per_row == 1 || source.count <= ALONE_UP_TO;
  if (certain == job.k || (alone && rank > 0)) return;

  __shared__ Position written;
  if (threadIdx.x == 0) written = 0;
  Team team{rank, alone ? 1 : u32(job.blocks_per_row), tally_of(job, row.number)};
  if (alone) {
    const Range span = span_of(job, source);
    range = {larger(range.low, span.low), smaller(range.high, span.high)};
  }
  const Position wanted = job.k - certain;
  const Entry threshold = radix_threshold(source, team, range, wanted, wanted);

  auto winners = outbox(0, alone ? &written : &team.tally->written, [&](Position place, Entry entry) {
    if (place < wanted) row.keep(certain + place, entry);
  });
  for_each(source, team, [&](Entry entry) { winners.offer(entry, entry >= threshold); });
  winners.flush();
}

KERNEL(radix_select, BLOCKS) {
  const Row row(job, blockIdx.x / u32(job.blocks_per_row));
  Position certain = 0, count = job.capacity;
  Range range = all_entries(job);
  if (job.groups) {
    const Tally* tally = tally_of(job, row.number);
    certain = tally->certain;
    count = tally->candidates;
    range = job[job.brackets][row.number];
  }
  if (count <= job.capacity && certain <= job.k && job.k <= certain + count) {
    const Entry* candidates = job[job.candidates] + row.number * job.capacity;
    keep_best(row, list_of(candidates, count), range, certain);
  } else {
    const auto whole_row = entries(job.n, [&](Position i) { return row.entry(row.begin + i); });
    keep_best(row, whole_row, all_entries(job), 0);
  }
}

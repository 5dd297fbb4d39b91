// Corrects the marks that `filter` set by its guess, once `pick` has found each row's cut.
#include "ranks/source.cuh"

RANK_KERNEL(mend_marks, 1) {
  const u32 team = params.team, member = blockIdx.x % team;
  const Source source(params, blockIdx.x / team);
  const Line& line = source.line;
  const Position position = static_cast<const i64*>(params.indices)[line.number];
  const Entry cut = entry_of(key_of(params, params.values[line.number]), position);
  const Entry guess = params.filtered[line.number].guess();
  unsigned char* const marks = line.marks();
  source.for_each(member * THREADS + threadIdx.x, team * THREADS, [&](Entry entry) {
    if ((entry >= cut) != (entry >= guess)) marks[~Position(entry)] = entry >= cut;
  });
}

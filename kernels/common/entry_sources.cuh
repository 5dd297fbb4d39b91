// A source is anything to select from. `for_each_batch(team, visit)` shows `visit` every entry
// once, a small array at a time, among all the team's threads. Whole warps call `visit` together,
// with zeros where they run out.
#pragma once
#include "common/row.cuh"

// The threads of one block, as a team. `team.cuh` has the team of several blocks.
struct Block {
  __device__ Position thread() const { return threadIdx.x; }
  __device__ Position threads() const { return THREADS; }
  template <int N> __device__ void sum_histograms(Position (&)[N]) {}
};

// The entries `entry(0)` to `entry(count - 1)`.
template <class Get> struct EntrySource {
  static constexpr int kBatch = 4;
  Position count;
  Get entry;

  template <class Team, class Visit>
  __device__ void for_each_batch(const Team& team, Visit visit) const {
    const Position step = team.threads();
#pragma unroll 1
    for (Position first = team.thread(); first - lane_id() < count; first += kBatch * step) {
      // Reading the last entry again is cheaper than a branch, and lets the loads overlap.
      Entry batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = entry(smaller(first + i * step, count - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = first + i * step < count ? batch[i] : 0;
      visit(batch);
    }
  }
};

template <class Get> __device__ auto entries(Position count, Get entry) {
  return EntrySource<Get>{count, entry};
}

__device__ inline auto list_of(const Entry* list, Position count) {
  return entries(count, [list](Position i) { return list[i]; });
}

__device__ inline auto entries_of(const Row& row) {
  return entries(row.n, [&row](Position i) { return row.entry_at(i); });
}

// The elements in the row's vectors `vector(0)` to `vector(count - 1)`.
template <class Get> struct VectorSource {
  const Row& row;
  Position count;
  Get vector;

  template <class Team, class Visit>
  __device__ void for_each_batch(const Team& team, Visit visit) const {
    // Each vector is loaded a turn ahead of its use.
    Position next = vector(smaller(team.thread(), count - 1));
    Vector ahead = row.load(next);
#pragma unroll 1
    for (Position i = team.thread(); i - lane_id() < count; i += team.threads()) {
      const Position first = i < count ? next * kVector : row.end;
      const Vector loaded = ahead;
      if (i + team.threads() < count) ahead = row.load(next = vector(i + team.threads()));

      Entry batch[kVector];
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        const Entry entry = make_entry(row.params, key_of(row.params, loaded, j), first + j);
        batch[j] = row.competes(first + j) ? entry : 0;
      }
      visit(batch);
    }
  }
};

template <class Get> __device__ auto vectors_of(const Row& row, Position count, Get vector) {
  return VectorSource<Get>{row, count, vector};
}

template <class Source, class Team, class Visit>
__device__ void for_each(const Source& source, const Team& team, Visit visit) {
  source.for_each_batch(team, [&](const auto& batch) {
#pragma unroll
    for (const Entry entry : batch) visit(entry);
  });
}

// A thread's share of a row that lies in the registers of a cluster.
#pragma once
#include "common/cluster.cuh"
#include "common/row.cuh"

constexpr int kItems = LOADS * kVector;
constexpr u32 kVectors = CLUSTER * THREADS * LOADS;  // of the whole cluster

using Items = u32;  // a set of a thread's items
static_assert(kItems <= 8 * sizeof(Items));

using Keys = Interval<Key>;

struct Share {
  const Row& row;
  // The slot of the cluster's first item. A row that starts unaligned may not fit with the slots
  // before it. It then leaves them out, and has to be read by elements.
  const u32 first_slot = row.end > kVectors * kVector ? row.begin : 0;
  Key keys[kItems];  // what does not compete has the least key, as some competitors may too

  __device__ explicit Share(const Row& row) : row(row) {
    const KernelParams& params = row.params;
    if (first_slot > 0) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        keys[i] = key_of(params, row.competes(slot(i)) ? row.at(index(i)) : Bits(params.worst));
      }
      return;
    }
    Vector loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      loaded[i] = vector(i) < row.vectors() ? row.load(vector(i)) : Vector::of(params.worst);
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = key_of(params, loaded[i / kVector], i % kVector);
  }

  __device__ static u32 vector(u32 load) {
    return (load * CLUSTER + cluster_member()) * THREADS + threadIdx.x;
  }
  __device__ static Items in_load(int load) { return ((1u << kVector) - 1) << load * kVector; }

  template <class Test> __device__ Items where(Test test) const {
    Items items = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) add_if(test(keys[i]), items, 1u << i);
    return items;
  }

  __device__ Items competing() const {
    Items items = 0;
#pragma unroll 1
    for (int i = 0; i < kItems; ++i) items |= Items(row.competes(slot(i))) << i;
    return items;
  }

  // Registers cannot be indexed, so a list in shared memory gets only the items' indices.
  template <bool AreMany> __device__ void list(Items items, u32* indices) const {
    u32 first = index(0), next = __cvta_generic_to_shared(indices);
    pin(first);
    const auto add = [&](bool exists, u32 item) {
      if (exists) *static_cast<u32*>(__cvta_shared_to_generic(next)) = first + distance(item);
      add_if<u32>(exists, next, sizeof(u32));
    };
#pragma unroll
    for (int item = 0; AreMany && item < kItems; ++item) add(items >> item & 1, item);
#pragma unroll 1
    while (!AreMany && items) {
      const u32 item = bit_width(items) - 1;
      add(true, item);
      items ^= 1u << item;
    }
  }

  // The ends of the row's keys within `range`, or `range` itself if there are none. Only the best
  // of every `BestOf` keys counts, which lifts the low end above most of the row.
  template <int BestOf> __device__ Keys ends_within(Keys range) const {
    constexpr int kOwn = BestOf < kItems ? BestOf : kItems;
    // A key on the far side of an end wraps around, and so is furthest from it.
    Key gaps[] = {~Key(0), ~Key(0)};
#pragma unroll
    for (int first = 0; first < kItems; first += kOwn) {
      Key best = 0;
#pragma unroll
      for (int i = first; i < first + kOwn; ++i) best = larger(best, keys[i]);
      best = group_max<BestOf / kOwn>(best);
      gaps[0] = smaller(gaps[0], best - range.low), gaps[1] = smaller(gaps[1], range.high - best);
    }
    least_over_cluster(gaps);
    if (gaps[0] > range.high - range.low) return range;
    return {range.low + gaps[0], range.high - gaps[1]};
  }

 private:
  __device__ static u32 distance(u32 item) {  // from item 0
    return item / kVector * (CLUSTER * THREADS * kVector) + item % kVector;
  }
  __device__ u32 slot(u32 item) const {
    return first_slot + vector(0) * kVector + distance(item);
  }
  __device__ u32 index(u32 item) const { return slot(item) - row.begin; }
};

// A block reads nothing while it selects, so it has the cache fetch the row of a later block.
__device__ inline void prefetch_later_row(const Row& row) {
  const u64 number = row.number + row.params.lookahead;
  if (threadIdx.x > 0 || number == row.number || number >= row.params.rows) return;
  const Row later(row.params, number);
  if (later.vectors() > 2) later.prefetch_tile(1, later.vectors() - 2);  // the whole ones
}

// A warp's buffer for the entries that it adds to a list in global memory. Atomics on one address
// run at about one a nanosecond, so the warp reserves room for many entries at a time.
#pragma once
#include "common/warp.cuh"

constexpr int kOutbox = 1024 / sizeof(Entry);

// `store(place, entry)` fills the list, and `*length` counts on past its end.
template <class Store> struct Outbox {
  Entry* const buffer;
  Position* const length;
  Store store;
  int filled = 0;

  // The whole warp calls this together.
  __device__ void offer(Entry entry, bool wanted) {
    const u32 lanes = __ballot_sync(kAllLanes, wanted);
    if (wanted) buffer[filled + __popc(lanes & ((1u << lane_id()) - 1))] = entry;
    filled += __popc(lanes);
    if (filled <= kOutbox - kWarp) return;
    const Position reserved = lane_id() == 0 ? atomicAdd(length, Position(filled)) : 0;
    send(__shfl_sync(kAllLanes, reserved, 0));
  }

  __device__ void send(Position first) {
    __syncwarp();
#pragma unroll 1
    for (int i = lane_id(); i < filled; i += kWarp) store(first + i, buffer[i]);
    filled = 0;
    __syncwarp();
  }
};

// The whole block calls this last. All warps of all blocks get here at about the same time, so
// those of a block share one reservation in each list, and make the two at once.
template <class A, class B> __device__ void close(Outbox<A>& a, Outbox<B>& b) {
  __shared__ Position reserved[2];
  const u32 mine = a.filled | b.filled << 16;
  const u32 before = block_exclusive_sum(lane_id() == kWarp - 1 ? mine : 0);
  if (warp_id() == kWarps - 1 && lane_id() < 2) {
    const Position total = (before + mine) >> 16 * lane_id() & 0xffff;
    reserved[lane_id()] = total ? atomicAdd(lane_id() ? b.length : a.length, total) : 0;
  }
  __syncthreads();
  a.send(reserved[0] + (before & 0xffff));
  b.send(reserved[1] + (before >> 16));
}

// This warp's outbox number `which`, in dynamic shared memory.
template <class Store> __device__ Outbox<Store> outbox(int which, Position* length, Store store) {
  return {dynamic_shared<Entry>() + (which * kWarps + warp_id()) * kOutbox, length, store};
}

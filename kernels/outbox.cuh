// A warp's buffer for the entries that it adds to a list in global memory. Atomics on one address
// run at about one a nanosecond, so the warp reserves room for many entries at a time.
#pragma once
#include "warp.cuh"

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
    if (filled > kOutbox - kWarp) flush();
  }

  __device__ void flush() {
    if (filled == 0) return;
    __syncwarp();
    const Position reserved = lane_id() == 0 ? atomicAdd(length, Position(filled)) : 0;
    const Position first = __shfl_sync(kAllLanes, reserved, 0);
#pragma unroll 1
    for (int i = lane_id(); i < filled; i += kWarp) store(first + i, buffer[i]);
    filled = 0;
    __syncwarp();
  }
};

// This warp's outbox number `which`, in dynamic shared memory.
template <class Store> __device__ Outbox<Store> outbox(int which, Position* length, Store store) {
  return {dynamic_shared<Entry>() + (which * kWarps + warp_id()) * kOutbox, length, store};
}

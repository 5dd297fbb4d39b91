// How several threads share the reading of a row or a list.
#pragma once
#include "ranks/params.cuh"

template <class T, int N> struct alignas(N * sizeof(T)) Neighbours { T of[N]; };

// What the first look at an entry has shown. It takes no branch, and rare work is left for later.
struct Verdict { bool is_marked, follows_up; };

// `items[which]`, by a tree of choices that leaves the items in registers.
template <int Span, int First = 0, class T, int N>
__device__ T chosen(const T (&items)[N], u32 which) {
  if constexpr (Span == 1) {
    return items[First];
  } else {
    const T lower = chosen<Span / 2, First>(items, which);
    const T upper = chosen<Span / 2, First + Span / 2>(items, which);
    return which & Span / 2 ? upper : lower;
  }
}

constexpr Position kLastPosition = ~Position(0);

// This thread is number `own` of `count`, which take turns.
struct Readers {
  Position own, count;
  bool backwards = false;
  Position first_wanted = 0, last_wanted = kLastPosition;  // batches without these may be left out

  // The same shares from their other end, to find in the cache what was read last.
  __device__ Readers again() const { return {own, count, !backwards}; }

  __device__ Readers within(Position first, Position last) const {
    return {own, count, backwards, first, last};
  }

  // Calls `use(load(i, is_first_of_batch), i, note)` for this reader's share of `size` loads of
  // `Width` elements each. `use` calls `note(item, follows_up)` for each element in turn, and the
  // end of the batch calls `follow_up(item, i * Width + j)` where that asked for it.
  template <class Item, int Loads, int Width, class Load, class Use, class FollowUp, class Pause>
  __device__ void in_batches(Position size, Load load, Use use, FollowUp follow_up,
                             Pause pause) const {
    static_assert(Loads * Width <= 32);
    Position own = this->own;
    // Otherwise each pass keeps what follows from it in registers during the others. Strided rows
    // are quicker that way.
    if (!STRIDED) pin(own);
    const auto batch = [&](Position first, auto exists) {
      decltype(load(0, true)) loaded[Loads];
#pragma unroll
      for (int i = 0; i < Loads; ++i) {
        if (exists(first + i * count)) loaded[i] = load(first + i * count, i == 0);
      }
      Item items[Loads * Width] = {};
      u32 flags = 0;
#pragma unroll
      for (int i = 0; i < Loads; ++i) {
        int next = i * Width;
        const auto note = [&](Item item, bool follows_up) {
          add_if(follows_up, flags, 1u << next);
          items[next++] = item;
        };
        if (exists(first + i * count)) use(loaded[i], first + i * count, note);
      }
#pragma unroll 1
      while (flags) {
        const u32 which = bit_width(flags) - 1;
        flags ^= 1u << which;
        const Position i = first + which / Width * count;
        follow_up(chosen<Loads * Width>(items, which), i * Width + which % Width);
      }
      pause();
    };
    const Position step = Loads * count, whole = size / step * step;
    // The first load may start up to `Width` elements into the row.
    const Position begin = (larger<Position>(first_wanted / Width, 1) - 1) / step * step;
    const bool ends_early = last_wanted < kLastPosition && last_wanted / Width < whole;
    const Position end = ends_early ? last_wanted / Width / step * step + step : whole;
    if (whole < size && !ends_early) batch(whole + own, [&](Position i) { return i < size; });
#pragma unroll 1
    for (Position done = 0; begin + done < end; done += step) {
      batch((backwards ? end - step - done : begin + done) + own, [](Position) { return true; });
    }
  }
};

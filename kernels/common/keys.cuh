// Keys and entries. `dtopk/core/order.py` maps bits to keys, and the greater key ranks first.
//
// An entry is a key followed by the complement of its slot in the row. So the entries of a row are
// all distinct, ties go to the lower slot, and selection never has to think about them again.
// No entry is 0, which stands for none.
#pragma once
#include "common/warp.cuh"

constexpr int kKeyBits = 8 * sizeof(Key);
constexpr int kSpareBits = kKeyBits - 8 * sizeof(Bits);
constexpr int kPerWord = sizeof(Key) / sizeof(Bits);
constexpr int kVector = VECTOR_BYTES / sizeof(Bits);

// The elements that one load brings.
struct alignas(VECTOR_BYTES) Vector {
  static constexpr int kWords = kVector / kPerWord;
  Key words[kWords];

  __device__ static Vector of(Bits bits) {
    Vector vector;
#pragma unroll
    for (Key& word : vector.words) word = bits * (~Key(0) / Bits(~Bits(0)));
    return vector;
  }

  // Drops the first element, and adds `bits` as the last.
  __device__ void push(Bits bits) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Key next = i + 1 < kWords ? words[i + 1] : bits;
      // One shift could be the whole width.
      const Key rest = words[i] >> 1 >> (8 * sizeof(Bits) - 1);
      words[i] = rest | next << kSpareBits;
    }
  }

  __device__ void set(int i, Bits bits) {
    const int shift = i % kPerWord * 8 * sizeof(Bits);
    Key& word = words[i / kPerWord];
    word = (word & ~(Key(Bits(~Bits(0))) << shift)) | Key(bits) << shift;
  }

  // Element `i` in the top bits of a word, above whatever its neighbours leave there.
  __device__ Key on_top(int i) const {
    return words[i / kPerWord] << (kSpareBits - i % kPerWord * 8 * sizeof(Bits));
  }
};

__device__ inline Key flip_if_negative(const KernelParams& params, Key word) {
  if constexpr (sizeof(Bits) == 1) return word;  // no float is that narrow
  return word ^ (-(word >> (kKeyBits - 1)) & Key(params.negative_flip));
}

// The mask also clears what lies below the element, which would disturb the negation.
__device__ inline Key magnitude_of(const KernelParams& params, Key word) {
  const Key mask = sizeof(Bits) == 1 ? ~Key(0) << kSpareBits : Key(params.magnitude_mask);
  const Key masked = word & mask;
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Key) == 4) {  // `abs` of the least integer is undefined in C++, but not here
    u32 magnitude;
    asm("abs.s32 %0, %1;" : "=r"(magnitude) : "r"(u32(masked)));
    return magnitude;
  }
#endif
  return masked >> (kKeyBits - 1) ? -masked : masked;
}

// The key of the element in the top bits of `word`, still up there and not yet clamped. The flip
// and the rotation are one multiply-add, which leaves the busier integer unit free.
__device__ inline Key raw_key(const KernelParams& params, Key word) {
  word = BY_MAGNITUDE ? magnitude_of(params, word) : flip_if_negative(params, word);
  return word * Key(params.scale) + Key(params.offset);
}

__device__ inline Key raw_key_of(const KernelParams& params, Bits bits) {
  return raw_key(params, Key(bits) << kSpareBits);
}

__device__ inline Key settle(const KernelParams& params, Key raw) {
  if constexpr (sizeof(Bits) == 1) return raw >> kSpareBits;
  return smaller(larger(raw >> kSpareBits, Key(params.floor)), Key(params.ceiling));
}

__device__ inline Key key_of(const KernelParams& params, Bits bits) {
  return settle(params, raw_key_of(params, bits));
}

__device__ inline Key key_of(const KernelParams& params, const Vector& vector, int i) {
  return settle(params, raw_key(params, vector.on_top(i)));
}

// `settle` is monotone, so it can wait until after the maximum.
__device__ inline Key best_raw_key(const KernelParams& params, const Vector& vector) {
  Key best = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) best = larger(best, raw_key(params, vector.on_top(i)));
  return best;
}

// The inverse of `key_of`, for a key that the clamp has left alone, and not BY_MAGNITUDE.
__device__ inline Bits bits_of(const KernelParams& params, Key key) {
  const Key word = ((key << kSpareBits) - Key(params.offset)) * Key(params.scale);
  return flip_if_negative(params, word) >> kSpareBits;
}

__device__ inline Position slot_mask(const KernelParams& params) {
  return (Position(1) << int(params.slot_bits)) - 1;
}

__device__ inline Entry make_entry(const KernelParams& params, Key key, Position slot) {
  return Entry(key) << int(params.slot_bits) | (slot_mask(params) - slot);
}

__device__ inline Key key_in(const KernelParams& params, Entry entry) {
  return entry >> int(params.slot_bits);
}
__device__ inline Position slot_in(const KernelParams& params, Entry entry) {
  return ~entry & slot_mask(params);
}

__device__ inline Range all_entries(const KernelParams& params) {
  return {1, make_entry(params, params.ceiling, 0)};
}

// What the elements from slot `first` on need in order to reach `bound`. Past the bound's own slot,
// a tie with its key is no longer enough.
struct Hurdle {
  Key raw_key;
  bool is_possible;

  __device__ Hurdle(const KernelParams& params, Entry bound, Position first) {
    const bool is_past = first > slot_in(params, bound);
    const Key key = key_in(params, bound), needed = key + is_past;
    raw_key = needed <= Key(params.floor) ? 0 : needed << kSpareBits;
    is_possible = !is_past || key != Key(params.ceiling);
  }
};

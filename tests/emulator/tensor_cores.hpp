// The emulator's own kernels/neighbors/instructions.cuh, with the lanes' shares as PTX lays them
// out. A copy lands only when it is awaited, and a sum is cut off, not rounded, as tensor cores may
// do.
#include <cstdint>
#include <deque>

inline float from_half(unsigned short bits) {
  static const auto table = [] {
    std::vector<float> values(1 << 16);
    for (unsigned all = 0; all < values.size(); ++all) {
      _Float16 half;
      memcpy(&half, &all, sizeof(half));
      values[all] = half;
    }
    return values;
  }();
  return table[bits];
}

inline unsigned to_halves(float first, float second) {
  const _Float16 halves[] = {_Float16(first), _Float16(second)};
  unsigned pair;
  memcpy(&pair, halves, sizeof(pair));
  return pair;
}

inline void prefetch(const void*) {}
inline uint4 load_once(const void* from) { return *static_cast<const uint4*>(from); }

using SharedAddress = unsigned;

namespace emulator {

struct Copy { SharedAddress to; const void* from; int bytes; };  // of no bytes, it ends a group
thread_local std::deque<Copy> pending[THREADS];

inline char* shared(SharedAddress at) {
  return reinterpret_cast<char*>(dynamic_shared_memory) + at;
}

inline float cut_off(double x) {
  const float rounded = x;
  return std::abs(rounded) > std::abs(x) ? std::nextafter(rounded, 0.0f) : rounded;
}

}  // namespace emulator

inline SharedAddress shared_address(void* at) {
  return static_cast<char*>(at) - emulator::shared(0);
}

template <int kBytes> void start_copy(SharedAddress to, const void* from) {
  if (to % kBytes || reinterpret_cast<uintptr_t>(from) % kBytes) {
    emulator::fail("a misaligned copy");
  }
  memset(emulator::shared(to), emulator::kGarbage, kBytes);
  emulator::pending[threadIdx.x].push_back({to, from, kBytes});
}

inline void end_copy_group() { emulator::pending[threadIdx.x].push_back({}); }

template <int kUnfinishedGroups> void await_copies() {
  auto& copies = emulator::pending[threadIdx.x];
  int groups = 0;
  for (const auto& copy : copies) groups += copy.bytes == 0;
  for (; groups > kUnfinishedGroups; copies.pop_front()) {
    const auto [to, from, bytes] = copies.front();
    if (bytes) memcpy(emulator::shared(to), from, bytes);
    else --groups;
  }
}

inline void load_matrices(unsigned (&to)[4], SharedAddress row) {
  const auto* rows = emulator::exchange(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    memcpy(to + i, emulator::shared(rows[8 * i + lane / 4]) + lane % 4 * 4, 4);
  }
}

inline void multiply(float (&sums)[4], const unsigned (&left)[4], unsigned right_low,
                     unsigned right_high) {
  const unsigned own[] = {left[0], left[1], left[2], left[3], right_low, right_high};
  const auto* lanes = emulator::exchange(reinterpret_cast<uintptr_t>(own));
  const auto element = [&](int vector, int word, int column) {
    const auto* words = reinterpret_cast<const unsigned*>(lanes[4 * vector + column % 8 / 2]);
    return double(from_half(words[word] >> column % 2 * 16));
  };
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    double sum = sums[i];
    for (int column = 0; column < 16; ++column) {
      sum += element(lane / 4, column / 8 * 2 + i / 2, column) *
             element(lane % 4 * 2 + i % 2, 4 + column / 8, column);
    }
    sums[i] = emulator::cut_off(sum);
  }
  __syncwarp();  // the others may still be reading `own`
}

namespace emulator {

struct Product { float (*sums)[4]; SharedAddress left, right; };
thread_local std::vector<Product> started[THREADS];

inline double swizzled_half(SharedAddress first, int line, int column) {
  const SharedAddress plain = first + 128 * line + 2 * column;
  return from_half(*reinterpret_cast<unsigned short*>(shared(plain ^ plain / 128 % 8 * 16)));
}

}  // namespace emulator

inline void show_copies_to_groups() {}
template <class Sums> void begin_group_products(Sums&) {}
inline void end_group_products() {}

inline void start_group_product(float (&sums)[16][4], SharedAddress left, SharedAddress right) {
  emulator::started[threadIdx.x].push_back({sums, left, right});
}

// Products read shared memory as late as they may, which shows a buffer that is reused too soon.
template <class Sums> void await_group_products(Sums&) {
  const int lane = threadIdx.x % 32, first_left = threadIdx.x / 32 % 4 * 16 + lane / 4;
  for (const auto [sums, left, right] : emulator::started[threadIdx.x]) {
    for (int fragment = 0; fragment < 16; ++fragment) {
      for (int i = 0; i < 4; ++i) {
        double sum = sums[fragment][i];
        for (int column = 0; column < 16; ++column) {
          sum += emulator::swizzled_half(left, first_left + i / 2 * 8, column) *
                 emulator::swizzled_half(right, 8 * fragment + lane % 4 * 2 + i % 2, column);
        }
        sums[fragment][i] = emulator::cut_off(sum);
      }
    }
  }
  emulator::started[threadIdx.x].clear();
}

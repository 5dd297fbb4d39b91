// Just enough of CUDA to run the kernels on a CPU. Each thread of a block is a fibre, which runs
// until it must wait for others. That checks logic, barriers and bounds, but not races.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __noinline__
#define __grid_constant__
#define __align__(bytes)
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ thread_local  // blocks that run at the same time have a host thread each

using std::exp2, std::fmax;

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };
thread_local Index threadIdx, blockIdx, gridDim;
thread_local uint4 dynamic_shared_memory[256 * 1024 / sizeof(uint4)];

namespace emulator {

constexpr size_t kStackBytes = 32 * 1024;
constexpr int kGarbage = 0xA5;

struct Barrier { unsigned arrived, generation; };
struct Fibre { jmp_buf resume; bool started, done; unsigned arrivals_in_cluster; };
struct Warp { Barrier barrier; unsigned long long offered[2][32]; };

struct Block {
  void (*kernel)(const void*);
  const void* job;
  Fibre fibres[THREADS];
  Warp warps[THREADS / 32];
  Barrier barrier;
  unsigned voted_at[2];  // the barrier, counted from 1, at which some thread last voted yes
  jmp_buf scheduler;
  unsigned long progress;
};
thread_local Block* block;

// All the shared variables of a block lie at the same distances from its dynamic shared memory.
struct Cluster { unsigned members, arrivals; char* memories[8]; };
thread_local Cluster* cluster;

[[noreturn]] inline void fail(const char* message) {
  fprintf(stderr, "emulator: %s, in block %u\n", message, blockIdx.x);
  abort();
}

inline void wait(Barrier& barrier, unsigned threads) {
  const unsigned generation = barrier.generation;
  ++block->progress;
  if (++barrier.arrived == threads) barrier = {0, generation + 1};
  while (barrier.generation == generation) {
    if (!_setjmp(block->fibres[threadIdx.x].resume)) _longjmp(block->scheduler, 1);
  }
}

// Every lane offers a value, and sees those of all 32.
inline const unsigned long long* exchange(unsigned long long value) {
  Warp& warp = block->warps[threadIdx.x / 32];
  auto* offered = warp.offered[warp.barrier.generation % 2];
  offered[threadIdx.x % 32] = value;
  wait(warp.barrier, 32);
  return offered;
}

inline void fibre_main() {
  block->kernel(block->job);
  block->fibres[threadIdx.x].done = true;
  ++block->progress;
  _longjmp(block->scheduler, 1);
}

// A context only starts a fibre: switching by `_longjmp` spares a system call each time.
inline void run_until_it_waits(Fibre& fibre, char* stack) {
  if (_setjmp(block->scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, fibre_main, 0);
  setcontext(&context);
}

inline void run_block(void (*kernel)(const void*), const void* job, unsigned index, unsigned blocks,
                      size_t shared_bytes) {
  thread_local std::unique_ptr<char[]> stacks(new char[THREADS * kStackBytes]);
  const auto state = std::make_unique<Block>();
  block = state.get();
  block->kernel = kernel;
  block->job = job;
  blockIdx.x = index;
  gridDim.x = blocks;
  auto* shared = reinterpret_cast<unsigned char*>(dynamic_shared_memory);
  memset(shared, kGarbage, shared_bytes + 1024);

  for (bool running = true; running;) {
    const unsigned long progress = block->progress;
    running = false;
    for (unsigned turn = 0; turn < THREADS; ++turn) {
      // Odd blocks take turns backwards, so that no kernel can rely on one order.
      threadIdx.x = index % 2 ? THREADS - 1 - turn : turn;
      Fibre& fibre = block->fibres[threadIdx.x];
      if (fibre.done) continue;
      running = true;
      run_until_it_waits(fibre, stacks.get() + threadIdx.x * kStackBytes);
    }
    if (running && block->progress == progress) fail("threads wait for others that never come");
  }
  for (size_t i = shared_bytes; i < shared_bytes + 1024; ++i) {
    if (shared[i] != kGarbage) fail("a write past the end of shared memory");
  }
}

inline void launch(void (*kernel)(const void*), const void* job, unsigned blocks,
                   size_t shared_bytes, bool cooperative, unsigned members) {
  const unsigned together = cooperative ? blocks : members;
  Cluster shared;
  const auto run = [&](unsigned index) {
    cluster = &shared;
    if (members > 1) shared.memories[index % members] = (char*)dynamic_shared_memory;
    run_block(kernel, job, index, blocks, shared_bytes);
  };
  for (unsigned first = 0; first < blocks; first += together) {
    shared = {members};
    std::vector<std::thread> others;
    for (unsigned i = 1; i < together; ++i) others.emplace_back(run, first + i);
    run(first);
    for (auto& thread : others) thread.join();
  }
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block->barrier, THREADS); }
inline bool __syncthreads_or(bool condition) {
  const unsigned turn = emulator::block->barrier.generation + 1;
  unsigned& voted_at = emulator::block->voted_at[turn % 2];
  if (condition) voted_at = turn;
  __syncthreads();
  return voted_at == turn;
}
inline unsigned __syncthreads_count(bool condition) {
  static thread_local unsigned count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  count += condition;
  __syncthreads();
  const unsigned all = count;
  __syncthreads();
  return all;
}
inline void __cluster_barrier_arrive() {
  ++emulator::block->fibres[threadIdx.x].arrivals_in_cluster;
  __atomic_fetch_add(&emulator::cluster->arrivals, 1, __ATOMIC_SEQ_CST);
}
inline void __cluster_barrier_wait() {
  using namespace emulator;
  const unsigned due = block->fibres[threadIdx.x].arrivals_in_cluster * cluster->members * THREADS;
  while (__atomic_load_n(&cluster->arrivals, __ATOMIC_SEQ_CST) < due) {
    ++block->progress;  // or another block's
    if (threadIdx.x == 0) std::this_thread::yield();
    if (!_setjmp(block->fibres[threadIdx.x].resume)) _longjmp(block->scheduler, 1);
  }
}
inline void* __cluster_map_shared_rank(const void* own, unsigned member) {
  return emulator::cluster->memories[member] + ((char*)own - (char*)dynamic_shared_memory);
}
inline void __syncwarp() { emulator::exchange(0); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __nanosleep(unsigned) { std::this_thread::yield(); }

template <class T> T __shfl_sync(unsigned, T x, int lane, int width = 32) {
  return emulator::exchange(x)[(threadIdx.x % 32 & -width) + (lane & (width - 1))];
}
template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof(x));  // floats too
  memcpy(&x, emulator::exchange(bits) + (threadIdx.x % 32 ^ distance), sizeof(x));
  return x;
}
template <class T> T __shfl_up_sync(unsigned, T x, int distance) {
  const int lane = threadIdx.x % 32;
  return emulator::exchange(x)[lane < distance ? lane : lane - distance];
}
inline unsigned __ballot_sync(unsigned, bool condition) {
  const auto* votes = emulator::exchange(condition);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}
inline unsigned __match_any_sync(unsigned, unsigned long long x) {
  const auto* offered = emulator::exchange(x);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(offered[lane] == x) << lane;
  return lanes;
}
inline bool __any_sync(unsigned mask, bool condition) { return __ballot_sync(mask, condition); }

template <class T> T atomicAdd(T* at, T x) { return __atomic_fetch_add(at, x, __ATOMIC_SEQ_CST); }
// These serve only shared memory and blocks that take turns, whose fibres never run at once.
template <class T> T atomicMax(T* at, T x) { return std::exchange(*at, *at < x ? x : *at); }
template <class T> T atomicMin(T* at, T x) { return std::exchange(*at, *at < x ? *at : x); }
template <class T> T atomicCAS(T* at, T old, T x) { return std::exchange(*at, *at == old ? x : *at); }
template <class T> T atomicExch(T* at, T x) { return __atomic_exchange_n(at, x, __ATOMIC_SEQ_CST); }
template <class T> T __ldcg(const T* at) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }

inline size_t __cvta_generic_to_shared(const void* at) {
  return static_cast<const char*>(at) - reinterpret_cast<const char*>(dynamic_shared_memory);
}
// The offset is negative for a variable that lies before the dynamic memory.
inline void* __cvta_shared_to_generic(int offset) {
  return reinterpret_cast<char*>(dynamic_shared_memory) + offset;
}

inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

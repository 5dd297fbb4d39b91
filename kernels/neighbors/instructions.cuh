// The instructions that C++ cannot spell. The emulator of the tests brings its own.
#pragma once
#ifdef __CUDACC__

__device__ inline float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned to_halves(float first, float second) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair) : "f"(first), "f"(second));
#endif
  return pair;
}

__device__ inline void prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// What follows needs sm_80.

// Reads what will not be read again, past the cache that holds the queries.
__device__ inline uint4 load_once(const void* from) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
  return x;
}

using SharedAddress = unsigned;
__device__ inline SharedAddress shared_address(void* at) { return __cvta_generic_to_shared(at); }

template <int kBytes> __device__ void start_copy(SharedAddress to, const void* from) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
                 : "memory");
  }
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kUnfinishedGroups> __device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kUnfinishedGroups) : "memory");
}

// Four matrices of 8 x 8 halves. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void load_matrices(unsigned (&to)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// Adds the products of 16 left and 8 right vectors, of 16 halves each. Lane i has the sums of left
// vectors i / 4 and i / 4 + 8, each with right vectors i % 4 * 2 and the next.
__device__ inline void multiply(float (&sums)[4], const unsigned (&left)[4], unsigned right_low,
                                unsigned right_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// The rest needs sm_90a. A group of four warps reads shared memory past the path that copies take.
__device__ inline void show_copies_to_groups() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The compiler does not know that sums change in the background, and must not move their uses.
template <class Sums> __device__ void pin(Sums& sums) {
#pragma unroll
  for (auto& fragments : sums) {
#pragma unroll
    for (auto& four : fragments) {
      asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])::"memory");
    }
  }
}

template <class Sums> __device__ void begin_group_products(Sums& sums) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Says that vectors lie in lines of 128 bytes, whose pieces are swizzled in eights of lines.
__device__ inline unsigned long long describe_lines(SharedAddress first) {
  constexpr unsigned long long kSwizzled = 1ull << 62, kEightLines = (1024ull / 16) << 32;
  return kSwizzled | kEightLines | first / 16;
}

// As `multiply`, for 64 left vectors, of which each warp has 16, and 128 right ones.
__device__ inline void start_group_product(float (&sums)[16][4], SharedAddress left,
                                           SharedAddress right) {
#define FOUR(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "%64, %65, 1, 1, 1, 0, 0;"
      : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7), FOUR(8), FOUR(9),
        FOUR(10), FOUR(11), FOUR(12), FOUR(13), FOUR(14), FOUR(15)
      : "l"(describe_lines(left)), "l"(describe_lines(right)));
#undef FOUR
}

__device__ inline void end_group_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <class Sums> __device__ void await_group_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#endif

// The host's twin of codegen/cuda/ptx/mma.cuh. Descriptors and swizzles are plain C++ and under
// test, so the real header is included, with its instructions emptied and renamed.
#pragma once
#include "types.cuh"

#define asm(...)
#define volatile(...) ("")
#define mma_16x8x16 emptied_mma
#define wgmma_fence emptied_fence
#define wgmma_commit emptied_commit
#define wgmma_wait emptied_wait
#include "real/ptx/mma.cuh"
#undef asm
#undef volatile
#undef mma_16x8x16
#undef wgmma_fence
#undef wgmma_commit
#undef wgmma_wait

template <bool F16>
DEVICE void mma_16x8x16(float (&sums)[4], const Pair (&a)[4], Pair b0, Pair b1) { model::mma(sums, a, b0, b1, F16, false); }

using model::wgmma_commit, model::wgmma_fence;

template <int PENDING_GROUPS>
DEVICE void wgmma_wait() { model::wgmma_wait(PENDING_GROUPS); }

template <int SUMS, int SLICES, class A>
void wgmma_slices(float (&sums)[SUMS], const A (&a)[SLICES], const u64 (&b)[SLICES], bool accumulate, const char* text) {
  const bool f16 = __builtin_strstr(text, ".f16.f16"), fp8 = __builtin_strstr(text, ".e4m3.e4m3");
  for (int slice = 0; slice < SLICES; ++slice) model::wgmma(sums, 2 * SUMS, a[slice], b[slice], accumulate || slice > 0, f16, fp8);
}

// The only `asm volatile(...)` from here on is the body of a generated wgmma wrapper.
#define AS_TEXT(...) #__VA_ARGS__
#define volatile(...) (""); wgmma_slices(sums, a, b, ACCUMULATE, AS_TEXT(__VA_ARGS__))

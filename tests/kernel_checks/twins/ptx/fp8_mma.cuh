// The host's twin of codegen/cuda/ptx/fp8_mma.cuh.
#pragma once
#include "types.cuh"

DEVICE void mma_16x8x32_e4m3(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { model::mma(sums, a, b0, b1, false, true); }

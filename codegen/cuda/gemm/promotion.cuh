// What the main loops share that multiply E4M3 codes as they lie. Tensor cores may keep only 14 bits of
// such sums, so each group of 128 columns starts from zero, and is scaled and added in FP32.
#pragma once
#include "gemm/group_scales.cuh"
#include "gemm/mma_sync.cuh"

// One group of a warp's strip.
template <class C>
struct WeightGroup {
  static constexpr u32 UNIT_SLICES = 2, SLICES = GROUP_UNITS * UNIT_SLICES;
  static_assert(C::UNITS % GROUP_UNITS == 0 && C::STAGE_UNITS % GROUP_UNITS == 0);

  u32 codes[SLICES][4];
  float row_scales[2] = {C::SCALE_FOR_CODES, C::SCALE_FOR_CODES};

  template <class Units>
  DEVICE void load(const Units& own, u32 group, u32 slab) {
#pragma unroll
    for (u32 unit = 0; unit < GROUP_UNITS; ++unit) {
      typename C::Weights::Fragment fragment;
      C::Weights::read(fragment, own.stage, own.in_tile(slab), group * GROUP_UNITS + unit);
#pragma unroll
      for (u32 i = 0; i < 4 * UNIT_SLICES; ++i) codes[unit * UNIT_SLICES + i / 4][i % 4] = fragment.codes[i];
#pragma unroll
      for (int half = 0; unit == 0 && half < int(C::SCALE_WORDS); ++half) row_scales[half] *= __uint_as_float(fragment.scales[half]);
    }
  }

  // For the 8 tokens from `first`, of which lane 4g + t has 2t and 2t + 1 in row g, and then in row g + 8.
  DEVICE void promote(float* sums, const float* products, const Stage<C>& stage, u32 group, u32 first) const {
    u32 token_scales[2] = {__float_as_uint(1.0f), __float_as_uint(1.0f)};
    if constexpr (C::HAS_GROUP_SCALES) load_shared(token_scales, group_scale(stage, group, first + lane_index() % 4 * 2));
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      sums[first / 2 + i] = fmaf(products[i], row_scales[i / 2] * __uint_as_float(token_scales[i % 2]), sums[first / 2 + i]);
    }
  }
};

// What the main loops share that multiply E4M3 codes as they lie. Tensor cores may keep only 14 bits of
// such sums, so each group of 128 columns starts from zero, and is scaled and added in FP32.
#pragma once
#include "gemm/group_scales.cuh"
#include "gemm/mma_sync.cuh"

// One group of each of a warp's strips.
template <class C>
struct WeightGroup {
  static constexpr u32 UNIT_SLICES = 2, SLICES = GROUP_UNITS * UNIT_SLICES;
  static_assert(C::UNITS % GROUP_UNITS == 0 && C::STAGE_UNITS % GROUP_UNITS == 0);

  u32 group;  // within its stage
  u32 codes[C::WARPGROUP_SLABS][SLICES][4];

  template <class Units>
  DEVICE WeightGroup(const Units& own, u32 group) : group(group) {
#pragma unroll
    for (u32 i = 0; i < C::WARPGROUP_SLABS * GROUP_UNITS; ++i) {
      const u32 slab = i / GROUP_UNITS, unit = i % GROUP_UNITS;
      typename C::Weights::Fragment fragment;
      C::Weights::read(fragment, own.stage, own.in_tile(slab), group * GROUP_UNITS + unit);
#pragma unroll
      for (u32 word = 0; word < 4 * UNIT_SLICES; ++word) codes[slab][unit * UNIT_SLICES + word / 4][word % 4] = fragment.codes[word];
#pragma unroll
      for (u32 half = 0; unit == 0 && half < 2; ++half) row_scales[slab][half] = C::scale_of_codes(fragment.scales, half);
    }
  }

  // For the TOKENS tokens from `start`. Of each 8, lane 4g + t has 2t and 2t + 1 in row g, and then in row g + 8.
  template <int WIDTH, int TOKENS>
  DEVICE void promote(Sums<C, WIDTH>& sums, const Sums<C, TOKENS>& products, const Stage<C>& stage, u32 start) const {
#pragma unroll
    for (u32 first = 0; first < TOKENS; first += 8) {
      u32 token_scales[2] = {__float_as_uint(1.0f), __float_as_uint(1.0f)};
      if constexpr (C::HAS_GROUP_SCALES) load_shared(token_scales, group_scale(stage, group, lane_index() % 4 * 2) + (start + first) * sizeof(float));
#pragma unroll
      for (u32 i = 0; i < C::WARPGROUP_SLABS * 4; ++i) {
        const u32 slab = i / 4, at = first / 2 + i % 4;
        float& sum = sums[slab][start / 2 + at];
        sum = fmaf(products[slab][at], row_scale(slab, i % 4 / 2) * __uint_as_float(token_scales[i % 2]), sum);
      }
    }
  }

 private:
  // These products take time from the tensor cores, so equal scales have one name, and are multiplied once.
  DEVICE float row_scale(u32 slab, u32 half) const {
    return row_scales[C::SLABS_SHARE_SCALES ? 0 : slab][C::GATED || !C::ROWS_SHARE_SCALES ? half : 0];
  }

  float row_scales[C::WARPGROUP_SLABS][2];
};

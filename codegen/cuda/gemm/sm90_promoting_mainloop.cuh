// Multiplies E4M3 codes as they lie. The tensor cores keep only 14 bits of such sums, so each group
// of 128 columns starts from zero, and is scaled and added in FP32. Meanwhile another warpgroup has
// the tensor cores.
#pragma once
#include "gemm/group_scales.cuh"
#include "gemm/mma_sync.cuh"
#include "gemm/sm90_mainloop.cuh"

template <class C>
struct PromotingLoop {
  static constexpr u32 UNIT_SLICES = WgmmaLoop<C>::UNIT_SLICES, SLICES = GROUP_UNITS * UNIT_SLICES;
  static_assert(C::UNITS % GROUP_UNITS == 0 && C::STAGE_UNITS % GROUP_UNITS == 0 && C::SLICES_PER_GROUP == SLICES);

  template <int WIDTH>
  DEVICE static void multiply_tile(Sums<C, WIDTH>& sums, Stage<C>& stage, const Share<C>& share) { add_stages<WIDTH>(sums, stage, share); }

  template <int WIDTH, class Units>
  DEVICE static void multiply_stage(Sums<C, WIDTH>& sums, const Stage<C>&, const Units& own) {
    if constexpr (!C::Activations::IS_BULK) fence_async_proxy();  // the gather's copies are ordinary writes
#pragma unroll
    for (u32 i = 0; i < Units::COUNT / GROUP_UNITS * C::WARPGROUP_SLABS; ++i) {
      add_group<WIDTH>(sums[i % C::WARPGROUP_SLABS], own, i / C::WARPGROUP_SLABS, i % C::WARPGROUP_SLABS);
    }
  }

 private:
  template <int WIDTH, class Units>
  DEVICE static void add_group(float (&sums)[WIDTH / 2], const Units& own, u32 group, u32 slab) {
    typename C::Weights::Fragment fragments[GROUP_UNITS];
    Pair a[SLICES][4];
    u64 b[SLICES];
#pragma unroll
    for (u32 slice = 0; slice < SLICES; ++slice) {
      const u32 unit = group * GROUP_UNITS + slice / UNIT_SLICES;
      if (slice % UNIT_SLICES == 0) C::Weights::read(fragments[slice / UNIT_SLICES], own.stage, own.in_tile(slab), unit);
      b[slice] = WgmmaLoop<C>::operand_b(own, unit, slice % UNIT_SLICES);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) pin(a[slice][i] = fragments[slice / UNIT_SLICES].codes[slice % UNIT_SLICES * 4 + i]);
    }

    float products[WIDTH / 2];
    wgmma_fence();
    C::template wgmma<false>(products, a, b);
    wgmma_commit();
    float row_scales[2];
#pragma unroll
    for (u32 half = 0; half < 2; ++half) row_scales[half] = C::SCALE_FOR_CODES * (C::SCALE_WORDS > 0 ? __uint_as_float(fragments[0].scales[half * (C::SCALE_WORDS > 0)]) : 1.0f);
    wgmma_wait<0>();
#pragma unroll
    for (float& product : products) pin(product);

    // Of every 8 tokens, lane 4g + t has tokens 2t and 2t + 1 of row g, and then of row g + 8.
#pragma unroll
    for (u32 first = 0; first < WIDTH; first += 8) {
      u32 token_scales[2] = {__float_as_uint(1.0f), __float_as_uint(1.0f)};
      if constexpr (C::HAS_GROUP_SCALES) load_shared(token_scales, group_scale(own.stage, group, first + lane_index() % 4 * 2));
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        float& sum = sums[first / 2 + i];
        sum = fmaf(products[first / 2 + i], row_scales[i / 2] * __uint_as_float(token_scales[i % 2]), sum);
      }
    }
  }
};

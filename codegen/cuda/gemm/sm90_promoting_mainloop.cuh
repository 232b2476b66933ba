// FP8 wgmma, with the sums of `promotion.cuh`. While one warpgroup adds, another has the tensor cores.
#pragma once
#include "gemm/promotion.cuh"
#include "gemm/sm90_mainloop.cuh"

template <class C>
struct PromotingWgmmaLoop {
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
    using Group = WeightGroup<C>;
    Group weights;
    weights.load(own, group, slab);
    u64 b[Group::SLICES];
#pragma unroll
    for (u32 slice = 0; slice < Group::SLICES; ++slice) {
      b[slice] = WgmmaLoop<C>::operand_b(own, group * GROUP_UNITS + slice / Group::UNIT_SLICES, slice % Group::UNIT_SLICES);
#pragma unroll
      for (u32& word : weights.codes[slice]) pin(word);
    }

    float products[WIDTH / 2];
    wgmma_fence();
    C::template wgmma<false>(products, weights.codes, b);
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (float& product : products) pin(product);
#pragma unroll
    for (u32 first = 0; first < WIDTH; first += 8) weights.promote(sums, products + first / 2, own.stage, group, first);
  }
};

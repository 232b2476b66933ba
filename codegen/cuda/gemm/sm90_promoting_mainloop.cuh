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
    for (u32 group = 0; group < Units::COUNT / GROUP_UNITS; ++group) add_tokens<WIDTH, 0>(sums, own, WeightGroup<C>(own, group));
  }

 private:
  // Those from START on, a few at a time: the products of all would not fit beside the sums.
  template <int WIDTH, int START, class Units>
  DEVICE static void add_tokens(Sums<C, WIDTH>& sums, const Units& own, const WeightGroup<C>& weights) {
    using Group = WeightGroup<C>;
    constexpr int TOKENS = least(WIDTH - START, C::TOKENS_AT_ONCE);
    u64 b[Group::SLICES];
#pragma unroll
    for (u32 slice = 0; slice < Group::SLICES; ++slice) {
      b[slice] = WgmmaLoop<C>::operand_b(own, weights.group * GROUP_UNITS + slice / Group::UNIT_SLICES, slice % Group::UNIT_SLICES, START);
    }

    Sums<C, TOKENS> products;
    wgmma_fence();
#pragma unroll
    for (u32 slab = 0; slab < C::WARPGROUP_SLABS; ++slab) C::template wgmma<false>(products[slab], weights.codes[slab], b);
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (u32 i = 0; i < C::WARPGROUP_SLABS * TOKENS / 2; ++i) pin(products[i / (TOKENS / 2)][i % (TOKENS / 2)]);
    weights.template promote<WIDTH, TOKENS>(sums, products, own.stage, START);
    if constexpr (START + TOKENS < WIDTH) add_tokens<WIDTH, START + TOKENS>(sums, own, weights);
  }
};

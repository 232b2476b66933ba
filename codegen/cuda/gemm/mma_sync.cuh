// What the main loops share that are done with each stage before they start the next.
#pragma once
#include "gemm/share.cuh"

// What one mma.sync adds to: the sums of 8 tokens, which lie as they do under wgmma.
DEVICE float (&sums_of_tokens(float* sums, u32 first))[4] { return *reinterpret_cast<float(*)[4]>(sums + first / 2); }

template <int WIDTH, bool IS_FIRST_STAGE, class C>
DEVICE void add_next_stage(Sums<C, WIDTH>& sums, Stage<C>& stage, const Share<C>& share) {
  stage.wait_until_full();
  C::MainLoop::template multiply_stage<WIDTH>(sums, stage, OwnUnits<C, IS_FIRST_STAGE>{stage, share});
  // Without it, the release overtakes the last reads, and a bulk copy can overwrite what they are after.
  if constexpr (C::Weights::IS_BULK) fence_async_proxy();
  __syncwarp();  // every lane has read the stage
  stage.release();
  stage.advance();
}

// Starts from zero, and has the main loop's `multiply_stage` add each stage of a tile.
template <int WIDTH, class C>
DEVICE void add_stages(Sums<C, WIDTH>& sums, Stage<C>& stage, const Share<C>& share) {
#pragma unroll
  for (u32 i = 0; i < C::WARPGROUP_SLABS * WIDTH / 2; ++i) sums[i / (WIDTH / 2)][i % (WIDTH / 2)] = 0.0f;
  constexpr bool HAS_SHORT_STAGE = C::FIRST_STAGE_UNITS != C::STAGE_UNITS;
  if constexpr (HAS_SHORT_STAGE) add_next_stage<WIDTH, true>(sums, stage, share);
#pragma unroll 1
  for (u32 i = HAS_SHORT_STAGE; i < OwnStages<C>::count(); ++i) add_next_stage<WIDTH, false>(sums, stage, share);
}

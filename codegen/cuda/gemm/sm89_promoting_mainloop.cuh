// FP8 mma.sync, with the sums of `promotion.cuh`.
#pragma once
#include "gemm/promotion.cuh"
#include "ptx/fp8_mma.cuh"
#include "ptx/mma.cuh"

template <class C>
struct PromotingMmaLoop {
  template <int WIDTH>
  DEVICE static void multiply_tile(Sums<C, WIDTH>& sums, Stage<C>& stage, const Share<C>& share) { add_stages<WIDTH>(sums, stage, share); }

  template <int WIDTH, class Units>
  DEVICE static void multiply_stage(Sums<C, WIDTH>& sums, const Stage<C>& stage, const Units& own) {
#pragma unroll
    for (u32 group = 0; group < Units::COUNT / GROUP_UNITS; ++group) {
      const WeightGroup<C> weights(own, group);
#pragma unroll
      for (u32 first = 0; first < WIDTH; first += 8) {
        u32 b[GROUP_UNITS][4];
#pragma unroll
        for (u32 unit = 0; unit < GROUP_UNITS; ++unit) load_matrices(b[unit], own_chunk(own, group * GROUP_UNITS + unit) + first * C::PANEL_ROW_BYTES);
        Sums<C, 8> products = {};
#pragma unroll
        for (u32 slab = 0; slab < C::WARPGROUP_SLABS; ++slab) {
#pragma unroll
          for (u32 slice = 0; slice < WeightGroup<C>::SLICES; ++slice) {
            mma_16x8x32_e4m3(products[slab], weights.codes[slab][slice], b[slice / 2][slice % 2 * 2], b[slice / 2][slice % 2 * 2 + 1]);
          }
        }
        weights.template promote<WIDTH, 8>(sums, products, stage, first);
      }
    }
  }

 private:
  // What this lane gives to the ldmatrix of a unit of the first 8 tokens.
  template <class Units>
  DEVICE static SharedAddress own_chunk(const Units& own, u32 unit) {
    const u32 offset = own.activation_offset(unit), in_row = offset % C::PANEL_ROW_BYTES, token = lane_index() % 8;
    const u32 chunk = swizzled_chunk<C::PANEL_ROW_BYTES>(in_row / 16 + lane_index() / 8, token);
    return own.stage.activations() + offset - in_row + token * C::PANEL_ROW_BYTES + chunk * 16;
  }
};

// Casts weights in registers and multiplies them, while the previous group of wgmmas still runs.
#pragma once
#include "gemm/share.cuh"
#include "ptx/mma.cuh"

template <class C>
struct WgmmaLoop {
  // A wgmma takes a slice of 32 bytes from each token: 16 columns, or 32 in FP8.
  static constexpr u32 SLICE_BYTES = 32, UNIT_SLICES = C::UNIT_ROW_BYTES / SLICE_BYTES;
  static constexpr u32 GROUPS_PER_UNIT = UNIT_SLICES / C::SLICES_PER_GROUP;

  // Multiplies one stage, and releases the one before it as soon as its last wgmma has retired.
  template <int WIDTH, bool IS_FIRST_STAGE>
  DEVICE static void multiply_stage(Sums<C, WIDTH>& sums, const Stage<C>& stage, const Stage<C>& previous, const Share<C>& share) {
    stage.wait_until_full();
    if constexpr (!C::Activations::IS_BULK) fence_async_proxy();  // the gather's copies are ordinary writes
    const OwnUnits<C, IS_FIRST_STAGE> own = {stage, share};
    if constexpr (C::CODE_BITS == 16) {
      multiply_in_place<WIDTH>(sums, own, previous);
    } else {
      cast_and_multiply<WIDTH>(sums, own, previous);
    }
  }

  template <class Units>
  DEVICE static u64 operand_b(const Units& own, u32 unit, u32 slice, u32 first_token = 0) {
    const u32 offset = own.activation_offset(unit, slice * SLICE_BYTES) + first_token * C::PANEL_ROW_BYTES;
    return wgmma_descriptor<C::PANEL_ROW_BYTES>(descriptor_start(own.stage.activations()) + offset / 16);
  }

  // 16-bit weights need no cast, so wgmma reads them from the ring.
  template <int WIDTH, bool IS_FIRST_STAGE>
  DEVICE static void multiply_in_place(Sums<C, WIDTH>& sums, const OwnUnits<C, IS_FIRST_STAGE>& own, const Stage<C>& previous) {
    wgmma_fence();
#pragma unroll
    for (u32 i = 0; i < OwnUnits<C, IS_FIRST_STAGE>::COUNT * C::WARPGROUP_SLABS; ++i) {
      const u32 unit = i / C::WARPGROUP_SLABS, slab = i % C::WARPGROUP_SLABS;
      const u32 weights = descriptor_start(C::Weights::unit_at(own.stage, own.in_tile(slab), own.position(unit)));
      u64 a[UNIT_SLICES], b[UNIT_SLICES];
#pragma unroll
      for (u32 slice = 0; slice < UNIT_SLICES; ++slice) {
        a[slice] = unswizzled_descriptor(weights + 2 * slice * BLOCK_BYTES_8X8 / 16, BLOCK_BYTES_8X8, 8 * BLOCK_BYTES_8X8);
        if (own.is_spare(unit)) a[slice] = unswizzled_descriptor(descriptor_start(dynamic_shared_memory() + C::ZEROS_AT), 0, 0);
        b[slice] = operand_b(own, unit, slice);
      }
      if (IS_FIRST_STAGE && unit == 0) {
        C::template wgmma<false>(sums[slab], a, b);
      } else {
        C::template wgmma<true>(sums[slab], a, b);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    if constexpr (!IS_FIRST_STAGE) previous.release();
  }

  template <int WIDTH, bool IS_FIRST_STAGE>
  DEVICE static void cast_and_multiply(Sums<C, WIDTH>& sums, const OwnUnits<C, IS_FIRST_STAGE>& own, const Stage<C>& previous) {
    // With one group per loop iteration, ptxas casts into registers that a wgmma is still reading.
    static_assert(C::STAGE_UNITS / C::SPLIT_K * GROUPS_PER_UNIT >= 2);
    constexpr u32 UNITS = OwnUnits<C, IS_FIRST_STAGE>::COUNT;
    typename C::Weights::Fragment fragments[UNITS][C::WARPGROUP_SLABS];
    own.load(fragments[0], 0);
#pragma unroll
    for (u32 group = 0; group < UNITS * GROUPS_PER_UNIT; ++group) {
      const u32 unit = group / GROUPS_PER_UNIT;
      if ((group + 1) % GROUPS_PER_UNIT == 0 && unit + 1 < UNITS) own.load(fragments[unit + 1], unit + 1);

      Pair a[C::WARPGROUP_SLABS][C::SLICES_PER_GROUP][4];
      u64 b[C::SLICES_PER_GROUP];
#pragma unroll
      for (u32 i = 0; i < C::SLICES_PER_GROUP; ++i) {
        const u32 slice = (group * C::SLICES_PER_GROUP + i) % UNIT_SLICES;
        b[i] = operand_b(own, unit, slice);
#pragma unroll
        for (u32 slab = 0; slab < C::WARPGROUP_SLABS; ++slab) {
          own.cast(fragments[unit][slab], unit, slice, a[slab][i]);
#pragma unroll
          for (Pair& pair : a[slab][i]) pin(pair);
        }
      }

      wgmma_fence();
#pragma unroll
      for (u32 slab = 0; slab < C::WARPGROUP_SLABS; ++slab) {
        if (IS_FIRST_STAGE && group == 0) {
          C::template wgmma<false>(sums[slab], a[slab], b);
        } else {
          C::template wgmma<true>(sums[slab], a[slab], b);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (!IS_FIRST_STAGE && group == 0) previous.release();
    }
  }

  // The first stage stands outside the loop: it overwrites the sums, it may be short, and ptxas
  // serialises the wgmmas of a kernel with many widths unless it does.
  template <int WIDTH>
  DEVICE static void multiply_tile(Sums<C, WIDTH>& sums, Stage<C>& stage, const Share<C>& share) {
    Stage<C> previous = stage;
    multiply_stage<WIDTH, true>(sums, stage, previous, share);
    stage.advance();
#pragma unroll 1
    for (u32 i = 1; i < OwnStages<C>::count(); ++i) {
      multiply_stage<WIDTH, false>(sums, stage, previous, share);
      previous = stage;
      stage.advance();
    }
    wgmma_wait<0>();
    previous.release();
#pragma unroll
    for (u32 slab = 0; slab < C::WARPGROUP_SLABS; ++slab) {
#pragma unroll
      for (u32 i = 0; i < WIDTH / 2; ++i) pin(sums[slab][i]);
    }
  }
};

// Fills the ring by cp.async, 16 bytes per thread.
#pragma once
#include "gemm/group_scales.cuh"
#include "gemm/staged_units.cuh"
#include "gemm/tile_queue.cuh"

// COPIERS threads copy `bytes`, which are at most MOST_BYTES.
template <u32 COPIERS, u32 MOST_BYTES>
DEVICE void copy_together(SharedAddress target, const u8* source, u32 bytes, u32 thread) {
  target += thread * 16, source += thread * 16;
  const int left = bytes - thread * 16;
#pragma unroll
  for (int byte = 0; byte < MOST_BYTES; byte += COPIERS * 16) {
    if (byte < left) copy_16_async(target + byte, source + byte);
  }
}

// Weights have threads to themselves so that they can start before the activations exist.
template <class C>
struct CopiedWeights : StagedUnits<C> {
  using StagedUnits<C>::SLAB_BYTES;
  static constexpr bool IS_BULK = false;
  static constexpr u32 THREADS = 64, ARRIVALS = THREADS;

  DEVICE static void load(const Call<C>& call, u32 thread) {
    C::before_loading_weights();
    Stage<C> stage;
    for (TileQueue<C> queue(call); !queue.is_empty();) {
      const Tile tile = queue.pop();
      const u32 slabs = min(C::TILE_SLABS, C::SLABS - tile.first_slab);
      const u8* weights = call.packed + slab_offset<C>(tile.expert(), tile.first_slab);
      fill_stages(stage, [&](u32 first_unit, u32 units) {
#pragma unroll
        for (u32 slab = 0; slab < C::TILE_SLABS; ++slab) {
          if (slab >= slabs) break;
          const u8* source = weights + (slab * C::UNITS + first_unit) * C::UNIT_BYTES;
          const SharedAddress target = stage.weights() + slab * SLAB_BYTES;
          copy_together<THREADS, SLAB_BYTES>(target, source, units * C::UNIT_BYTES, thread);
        }
        arrive_after_copies(stage.full_barrier());
      });
    }
    finish_copies();
  }
};

// The first GEMM stored its results as the panels that the main loop reads.
template <class C>
struct CopiedPanels {
  static constexpr bool IS_BULK = false;
  static constexpr u32 ARRIVALS = ACTIVATION_THREADS<C>;

  DEVICE static void load(const Call<C>& call, u32 thread) {
    C::before_reading_tiles();
    TileQueue<C> queue(call);
    C::before_loading_activations();
    Stage<C> stage;
    while (!queue.is_empty()) {
      const Tile tile = queue.pop();
      const u64 panel_stride = u64(tile.experts_rows) * C::PANEL_STEP_BYTES;
      const u8* source = call.intermediate + tile.place_in(C::panels_of(OwnStages<C>::first_unit()), C::INTERMEDIATE_PANELS) * C::PANEL_ROW_BYTES;
      fill_stages(stage, [&](u32, u32 units) {
        if constexpr (C::HAS_GROUP_SCALES) copy_group_scales_of_panels<ACTIVATION_THREADS<C>>(stage, thread, tile.count(), units, source, panel_stride);
#pragma unroll 2
        for (u32 panel = 0; panel < C::panels_of(units); ++panel, source += panel_stride) {
          const SharedAddress target = stage.activations() + panel * C::PANEL_BYTES;
          copy_together<ACTIVATION_THREADS<C>, C::PANEL_BYTES>(target, source, tile.count() * C::PANEL_ROW_BYTES, thread);
        }
        arrive_after_copies(stage.full_barrier());
      });
    }
    finish_copies();
  }
};

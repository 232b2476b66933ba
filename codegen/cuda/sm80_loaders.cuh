// Fills the ring by cp.async, 16 bytes per thread.
#pragma once
#include "ring.cuh"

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
DEVICE void load_weights(const Call& call, u32 thread) {
  before_loading_weights();
  Stage stage;
  for (TileQueue queue(call); !queue.is_empty();) {
    const Tile tile = queue.pop();
    const u32 slabs = min(TILE_SLABS, Matrix::SLABS - tile.first_slab);
    const u8* weights = call.packed + slab_offset<Matrix>(tile.expert(), tile.first_slab);
    fill_stages(stage, [&](u32 first_unit, u32 units) {
#pragma unroll
      for (u32 slab = 0; slab < TILE_SLABS; ++slab) {
        if (slab >= slabs) break;
        const u8* source = weights + (slab * Matrix::UNITS + first_unit) * UNIT_BYTES<Matrix>;
        const SharedAddress target = stage.weights() + slab * STAGE_SLAB_BYTES;
        copy_together<WEIGHT_THREADS, STAGE_SLAB_BYTES>(target, source, units * UNIT_BYTES<Matrix>, thread);
      }
      arrive_after_copies(stage.full_barrier());
    });
  }
  finish_copies();
}

// The first GEMM stored its results as the panels that the main loop reads.
DEVICE void load_intermediate(const Call& call, u32 thread) {
  before_reading_tiles();
  TileQueue queue(call);
  before_loading_activations();
  Stage stage;
  while (!queue.is_empty()) {
    const Tile tile = queue.pop();
    const u64 panel_stride = u64(tile.experts_rows) * PANEL_ROW_BYTES;
    const u8* source = call.intermediate + tile.place_in(0, INTERMEDIATE_PANELS) * PANEL_ROW_BYTES;
    fill_stages(stage, [&](u32, u32 units) {
#pragma unroll 2
      for (u32 panel = 0; panel < panels_of(units); ++panel, source += panel_stride) {
        const SharedAddress target = stage.activations() + panel * PANEL_BYTES;
        copy_together<ACTIVATION_THREADS, PANEL_BYTES>(target, source, tile.count() * PANEL_ROW_BYTES, thread);
      }
      arrive_after_copies(stage.full_barrier());
    });
  }
  finish_copies();
}

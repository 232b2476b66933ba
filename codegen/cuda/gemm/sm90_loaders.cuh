// Fills the ring by bulk copies, which one thread issues.
#pragma once
#include "gemm/group_scales.cuh"
#include "gemm/staged_units.cuh"
#include "gemm/tile_queue.cuh"

// The memory idles for a few microseconds between two kernels. To fill that gap, each of the first
// blocks reads BYTES of some slot's `Next` matrix into L2; which bytes hardly matters.
template <class Next, u32 BYTES, class C>
DEVICE void prefetch_some_weights(const Call<C>& call) {
  constexpr u32 BLOCKS = 132;  // one for each SM of an H100
  constexpr u32 PIECES = u64(Next::SLABS) * Next::UNITS * Next::UNIT_BYTES / BYTES;
  if constexpr (PIECES > 0) {
    if (blockIdx.x >= BLOCKS || lane_index() != 0) return;
    const u32 expert = call.local_expert(blockIdx.x % call.slots());
    const u64 piece = (blockIdx.x + blockIdx.x / call.slots()) % PIECES;
    if (expert < C::LOCAL_EXPERTS) prefetch_to_l2(call.packed + slab_offset<Next>(expert, 0) + piece * BYTES, BYTES);
  }
}

// Weights have a warp to themselves so that they can start before the activations exist.
template <class C>
struct BulkWeights : StagedUnits<C> {
  using StagedUnits<C>::SLAB_BYTES;
  static constexpr bool IS_BULK = true;
  static constexpr u32 THREADS = 32, ARRIVALS = 1;

  static constexpr bool PREFETCHES = C::IS_ROUTED && C::IS_FIRST;

  // For one warp, while the slots are being sorted.
  template <u32 BYTES>
  DEVICE static void prefetch(const Call<C>& call) {
    C::before_prefetching();
    if constexpr (PREFETCHES) prefetch_some_weights<C, BYTES>(call);
    __syncwarp();
  }

  DEVICE static void load(const Call<C>& call, u32) {
    if constexpr (C::SORT_BYTES == 0) prefetch<48 * 1024>(call);

    C::before_loading_weights();
    Stage<C> stage;
    for (TileQueue<C> queue(call); !queue.is_empty();) {
      const Tile tile = queue.pop();
      const u32 slabs = min(C::TILE_SLABS, C::SLABS - tile.first_slab);
      const u8* weights = call.packed + slab_offset<C>(tile.expert(), tile.first_slab);
      // Dense tiles that share weights run side by side.
      const u64 policy = !C::IS_ROUTED || tile.count() == tile.experts_rows ? evict_first_policy() : evict_unchanged_policy();
      fill_stages(stage, [&](u32 first_unit, u32 units) {
        if (lane_index() != 0) return;
        const u32 bytes = units * C::UNIT_BYTES;
        arrive_expecting(stage.full_barrier(), slabs * bytes);
#pragma unroll
        for (u32 slab = 0; slab < C::TILE_SLABS; ++slab) {
          if (slab >= slabs) break;
          const u8* source = weights + (slab * C::UNITS + first_unit) * C::UNIT_BYTES;
          bulk_load(stage.weights() + slab * SLAB_BYTES, source, bytes, stage.full_barrier(), policy);
        }
      });
    }
    if constexpr (PREFETCHES) prefetch_some_weights<typename C::LastMatrix, 48 * 1024>(call);
  }
};

// The first GEMM stored its results as the panels that wgmma reads. One warp loads them.
template <class C>
struct BulkPanels {
  static constexpr bool IS_BULK = true;
  static constexpr u32 ARRIVALS = C::HAS_GROUP_SCALES ? 1 + 32 : 1;

  DEVICE static void load(const Call<C>& call, u32 thread) {
    if (warp_uniform(thread) != 0) return;
    C::before_reading_tiles();
    TileQueue<C> queue(call);
    C::before_loading_activations();
    Stage<C> stage;
    while (!queue.is_empty()) {
      const Tile tile = queue.pop();
      const u32 bytes = tile.count() * C::PANEL_ROW_BYTES;
      const u64 panel_stride = u64(tile.experts_rows) * C::PANEL_STEP_BYTES;
      const u8* source = call.intermediate + tile.place_in(C::panels_of(OwnStages<C>::first_unit()), C::INTERMEDIATE_PANELS) * C::PANEL_ROW_BYTES;
      fill_stages(stage, [&](u32, u32 units) {
        const u32 panels = C::panels_of(units);
        if (lane_index() == 0) {
          arrive_expecting(stage.full_barrier(), panels * bytes);
#pragma unroll
          for (u32 panel = 0; panel < C::panels_of(C::STAGE_UNITS); ++panel) {
            if (panel >= panels) break;
            bulk_load(stage.activations() + panel * C::PANEL_BYTES, source + panel * panel_stride, bytes, stage.full_barrier());
          }
        }
        if constexpr (C::HAS_GROUP_SCALES) {
          copy_group_scales_of_panels<32>(stage, thread, tile.count(), units, source, panel_stride);
          arrive_after_copies(stage.full_barrier());
        }
        source += panels * panel_stride;
      });
    }
    if constexpr (C::HAS_GROUP_SCALES) finish_copies();
  }
};

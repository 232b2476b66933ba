// The warps that fill the ring. They run ahead into the next tile, so it never drains.
#pragma once
#include "sm90_ring.cuh"

// The memory idles for a few microseconds between two kernels. To fill that gap, each of the first
// blocks reads BYTES of some slot's `Next` matrix into L2; which bytes hardly matters.
template <class Next, u32 BYTES>
DEVICE void prefetch_some_weights(const Call& call) {
  constexpr u32 BLOCKS = 132;
  constexpr u32 PIECES = u64(Next::SLABS) * Next::UNITS * UNIT_BYTES<Next> / BYTES;
  if constexpr (PIECES > 0) {
    if (blockIdx.x >= BLOCKS || lane_index() != 0) return;
    const u32 expert = call.local_expert(blockIdx.x % call.slots());
    const u64 piece = (blockIdx.x + blockIdx.x / call.slots()) % PIECES;
    if (expert < LOCAL_EXPERTS) prefetch_to_l2(call.packed + slab_offset<Next>(expert, 0) + piece * BYTES, BYTES);
  }
}

// One warp. It has a warp to itself so that it can start before the activations exist.
DEVICE void load_weights(const Call& call) {
  before_prefetching();
  if constexpr (Matrix::IS_FIRST) prefetch_some_weights<GateUp, 48 * 1024>(call);
  __syncwarp();

  before_loading_weights();
  Stage stage;
  for (TileQueue queue(call); !queue.is_empty();) {
    const Tile tile = queue.pop();
    const u32 slabs = min(TILE_SLABS, Matrix::SLABS - tile.first_slab);
    const u8* weights = call.packed + slab_offset<Matrix>(tile.expert(), tile.first_slab);
    const u64 policy = tile.count() == tile.experts_rows ? evict_first_policy() : evict_normal_policy();
    fill_stages(stage, [&](u32 first_unit, u32 units) {
      if (lane_index() != 0) return;
      const u32 bytes = units * UNIT_BYTES<Matrix>;
      arrive_expecting(stage.full_barrier(), slabs * bytes);
#pragma unroll
      for (u32 slab = 0; slab < TILE_SLABS; ++slab) {
        if (slab >= slabs) break;
        const u8* source = weights + (slab * Matrix::UNITS + first_unit) * UNIT_BYTES<Matrix>;
        bulk_load(stage.weights() + slab * STAGE_SLAB_BYTES, source, bytes, stage.full_barrier(), policy);
      }
    });
  }
  if constexpr (Matrix::IS_FIRST) prefetch_some_weights<Down, 32 * 1024>(call);
}

// GATHER_THREADS threads copy each token's row of the input, 8 threads to a row. Rows past the
// tile's count keep whatever they held: tokens do not mix, and those results are never stored.
DEVICE void gather_input(const Call& call, u32 thread) {
  constexpr u32 ROWS_PER_PASS = GATHER_THREADS / 8;
  constexpr u32 PASSES = ceil_div(TILE_TOKENS, ROWS_PER_PASS);
  constexpr u32 INPUT_BYTES = HIDDEN * sizeof(Value);
  const u32 first_row = thread / 8, chunk = thread % 8;
  const u32 warps_first_row = warp_uniform(first_row);

  before_loading_activations();
  Stage stage;
  for (TileQueue queue(call); !queue.is_empty();) {
    const Tile tile = queue.pop();
    // A warp copies four rows or none, so the last row may be copied again.
    const u32 passes = (tile.count() + ROWS_PER_PASS - 1 - warps_first_row) / ROWS_PER_PASS;
    u32 row_starts[PASSES];
#pragma unroll
    for (u32 pass = 0; pass < PASSES; ++pass) {
      const u32 row = tile.first_row() + min(pass * ROWS_PER_PASS + first_row, tile.count() - 1);
      row_starts[pass] = load_produced(call.token_of_row + row);
    }
    // The limit keeps a row that the sort left unwritten, after a race on the ids, within the input.
#pragma unroll
    for (u32& start : row_starts) start = min(start, call.tokens - 1) * (call.input_stride / 8);

    fill_stages(stage, [&](u32 first_unit, u32 units) {
#pragma unroll 1
      for (u32 unit = 0; unit < units; ++unit) {
        const u32 byte = (first_unit + unit) * PANEL_ROW_BYTES + chunk * 16;
        // Columns past the input meet zero weights, and must be finite.
        const bool present = HIDDEN % UNIT_COLUMNS == 0 || byte < INPUT_BYTES;
        const u8* column = reinterpret_cast<const u8*>(call.input) + (present ? byte : 0);
        const SharedAddress panel = stage.activations() + unit * PANEL_BYTES + first_row * PANEL_ROW_BYTES;
#pragma unroll
        for (u32 pass = 0; pass < PASSES; ++pass) {
          if (pass >= passes) break;
          const u32 row = pass * ROWS_PER_PASS;
          const SharedAddress target = panel + row * PANEL_ROW_BYTES + swizzled_chunk<128>(chunk, first_row + row % 8) * 16;
          copy_16_or_zeros_async(target, offset_by_chunks(column, row_starts[pass]), present);
        }
      }
      arrive_after_copies(stage.full_barrier());
    });
  }
  // Shared memory must outlive the copies into it.
  commit_copies();
  wait_for_copies<0>();
}

// One warp. The first GEMM stored its results as the panels that wgmma reads.
DEVICE void load_intermediate(const Call& call) {
  before_reading_tiles();
  TileQueue queue(call);
  before_loading_activations();
  Stage stage;
  while (!queue.is_empty()) {
    const Tile tile = queue.pop();
    const u32 bytes = tile.count() * PANEL_ROW_BYTES;
    const u64 panel_stride = u64(tile.experts_rows) * PANEL_ROW_BYTES;
    const u8* source = call.intermediate + tile.place_in(0, Matrix::UNITS * PANELS_PER_UNIT) * PANEL_ROW_BYTES;
    fill_stages(stage, [&](u32, u32 units) {
      const u32 panels = units * PANELS_PER_UNIT;
      if (lane_index() == 0) {
        arrive_expecting(stage.full_barrier(), panels * bytes);
#pragma unroll
        for (u32 panel = 0; panel < STAGE_UNITS * PANELS_PER_UNIT; ++panel) {
          if (panel >= panels) break;
          bulk_load(stage.activations() + panel * PANEL_BYTES, source + panel * panel_stride, bytes, stage.full_barrier());
        }
      }
      source += panels * panel_stride;
    });
  }
}

// The shared memory of the wgmma GEMM: a ring of stages, each with the weights and activations of
// TILE_K columns, and a buffer per math warpgroup for its results.
#pragma once
#include "tile_queue.cuh"

constexpr u32 MATH_WARPGROUPS = MATH_WARPS / 4;
constexpr u32 WARPGROUP_SLABS = TILE_SLABS / MATH_WARPGROUPS;
constexpr u32 GATHER_THREADS = 96;

// A tile's first stage is the short one, if its units do not divide evenly.
constexpr u32 STAGE_UNITS = TILE_K / UNIT_COLUMNS;
constexpr u32 STAGES_PER_TILE = ceil_div(Matrix::UNITS, STAGE_UNITS);
constexpr u32 FIRST_STAGE_UNITS = Matrix::UNITS - (STAGES_PER_TILE - 1) * STAGE_UNITS;

// Activations lie in panels of one swizzled row per token. Those of the intermediate are 32 channels
// wide, because a gated slab yields that many.
constexpr u32 INTERMEDIATE_ROW_BYTES = 64;
constexpr u32 PANEL_ROW_BYTES = Matrix::IS_FIRST ? 128 : INTERMEDIATE_ROW_BYTES;
constexpr u32 PANEL_BYTES = TILE_TOKENS * PANEL_ROW_BYTES;
constexpr u32 PANELS_PER_UNIT = UNIT_COLUMNS * sizeof(Value) / PANEL_ROW_BYTES;

constexpr u32 STAGE_ACTIVATION_BYTES = STAGE_UNITS * PANELS_PER_UNIT * PANEL_BYTES;
constexpr u32 STAGE_SLAB_BYTES = STAGE_UNITS * UNIT_BYTES<Matrix>;
constexpr u32 STAGE_WEIGHT_BYTES = TILE_SLABS * STAGE_SLAB_BYTES;
constexpr u32 SLAB_CHANNELS = Matrix::GATED ? SLAB_ROWS / 2 : SLAB_ROWS;
constexpr u32 WARPGROUP_RESULT_BYTES = TILE_TOKENS * WARPGROUP_SLABS * SLAB_CHANNELS * sizeof(Value);

// Activations come first, since swizzled panels must be aligned to 8 of their rows.
constexpr u32 RESULTS_AT = STAGES * STAGE_ACTIVATION_BYTES;
constexpr u32 WEIGHTS_AT = RESULTS_AT + MATH_WARPGROUPS * WARPGROUP_RESULT_BYTES;
constexpr u32 BARRIERS_AT = WEIGHTS_AT + STAGES * STAGE_WEIGHT_BYTES;
static_assert(BARRIERS_AT + 2 * STAGES * sizeof(u64) <= SHARED_BYTES);
static_assert(STAGES >= 2, "a stage is released only once the next one is in use");

// A position in the ring. Each thread keeps its own.
struct Stage {
  u32 index = 0, parity = 0;

  DEVICE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }

  DEVICE SharedAddress activations() const { return dynamic_shared_memory() + index * STAGE_ACTIVATION_BYTES; }
  DEVICE SharedAddress weights() const { return dynamic_shared_memory() + WEIGHTS_AT + index * STAGE_WEIGHT_BYTES; }
  DEVICE SharedAddress full_barrier() const { return dynamic_shared_memory() + BARRIERS_AT + index * sizeof(u64); }
  DEVICE SharedAddress empty_barrier() const { return full_barrier() + STAGES * sizeof(u64); }

  DEVICE void wait_until_full() const { wait_for_phase(full_barrier(), parity); }
  DEVICE void wait_until_empty() const { wait_for_phase(empty_barrier(), parity ^ 1); }

  // Every math warp calls this once per stage.
  DEVICE void release() const {
    if (lane_index() == 0) arrive(empty_barrier());
  }
};

DEVICE void init_ring() {
  if (threadIdx.x < STAGES) {
    const Stage stage = {threadIdx.x};
    init_barrier(stage.full_barrier(), 1 + (Matrix::IS_FIRST ? GATHER_THREADS : 1));
    init_barrier(stage.empty_barrier(), MATH_WARPS);
    fence_async_proxy();
  }
  __syncthreads();
}

// Calls `fill(first_unit, units)` for each stage of a tile, once that stage is free.
template <class Fill>
DEVICE void fill_stages(Stage& stage, Fill fill) {
#pragma unroll 1
  for (u32 unit = 0, units = FIRST_STAGE_UNITS; unit < Matrix::UNITS; unit += units, units = STAGE_UNITS) {
    stage.wait_until_empty();
    fill(unit, units);
    __syncwarp();  // a lane with nothing to copy must not fall a whole ring behind
    stage.advance();
  }
}

// A grouped GEMM on wgmma, with the weights as operand A so that a tile can be as few as 8 tokens.
// The last warpgroup loads; the others each multiply their own rows by the same activations.
#pragma once
#include "sm90_loaders.cuh"
#include "sm90_results.cuh"

static_assert(THREADS == (MATH_WARPGROUPS + 1) * 128);

// Each width has its own sums and its own copy of the epilogue: where they meet in shared
// registers, ptxas serialises the wgmmas.
template <int WIDTH>
DEVICE void compute_tile(const Results& results, Stage& stage, u32 own_weights) {
  Sums<WIDTH> sums;
  multiply_tile<WIDTH>(sums, stage, own_weights);
  results.stage<WIDTH>(sums);
}

// Takes the narrowest width that holds `tokens`.
template <int... WIDTH>
DEVICE void compute_tile(Widths<WIDTH...>, u32 tokens, const Results& results, Stage& stage, u32 own_weights) {
  (void)(((tokens <= WIDTH || WIDTH == TILE_TOKENS) && (compute_tile<WIDTH>(results, stage, own_weights), true)) || ...);
}

DEVICE void multiply_tiles(const Call& call, u32 warpgroup) {
  const u32 own_weights = warpgroup * WARPGROUP_SLABS * STAGE_SLAB_BYTES;
  before_reading_tiles();
  TileQueue queue(call);
  before_storing();
  Stage stage;
  while (!queue.is_empty()) {
    const Tile tile = queue.pop();
    if (Matrix::SLABS % TILE_SLABS != 0 && tile.first_slab + warpgroup * WARPGROUP_SLABS >= Matrix::SLABS) {
      skip_tile(stage);
      continue;
    }
    const Results results(call, tile, warpgroup);
    compute_tile(TileWidths(), tile.count(), results, stage, own_weights);
    results.store();
  }
  wait_for_bulk_stores();
}

DEVICE void gemm(const Call& call) {
  init_ring();
  const u32 warp = warp_uniform(threadIdx.x / 32);
  if (warp < MATH_WARPS) {
    if constexpr (MATH_REGISTERS > LOADER_REGISTERS) take_registers_up_to<MATH_REGISTERS>();
    multiply_tiles(call, warp / 4);
  } else {
    if constexpr (MATH_REGISTERS > LOADER_REGISTERS) release_registers_down_to<LOADER_REGISTERS>();
    if (warp == MATH_WARPS) {
      load_weights(call);
    } else if (Matrix::IS_FIRST) {
      gather_input(call, threadIdx.x - (MATH_WARPS + 1) * 32);
    } else if (warp == MATH_WARPS + 1) {
      load_intermediate(call);
    }
  }
}

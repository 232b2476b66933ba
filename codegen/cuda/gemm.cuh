// A grouped GEMM with the weights as operand A, so that a tile can be as few as 8 tokens. The last
// warpgroup loads; the others each multiply their own share by the same activations.
//
// The generated file has included its choice of loaders, main loop and results.
#pragma once
#include "gather.cuh"

// Each width has its own sums and its own copy of the epilogue: where they meet in shared
// registers, ptxas serialises the wgmmas.
template <int WIDTH>
DEVICE void compute_tile(const Results& results, Stage& stage, const Share& share) {
  Sums<WIDTH> sums;
  multiply_tile<WIDTH>(sums, stage, share);
  if constexpr (SPLIT_K > 1) share.add_splits<WIDTH>(sums);
  if (share.split == 0) results.write<WIDTH>(sums);
}

// Takes the narrowest width that holds `tokens`.
template <int... WIDTH>
DEVICE void compute_tile(Widths<WIDTH...>, u32 tokens, const Results& results, Stage& stage, const Share& share) {
  (void)(((tokens <= WIDTH || WIDTH == TILE_TOKENS) && (compute_tile<WIDTH>(results, stage, share), true)) || ...);
}

template <class TileResults>
DEVICE void multiply_tiles(const Call& call, u32 warpgroup) {
  before_reading_tiles();
  TileQueue queue(call);
  before_storing();
  Stage stage;
  while (!queue.is_empty()) {
    const Tile tile = queue.pop();
    const Share share(warpgroup, tile);
    if (share.is_past_the_end()) {
      skip_tile(stage);
      continue;
    }
    const TileResults results(call, tile, share);
    compute_tile(TileWidths(), tile.count(), results, stage, share);
    if (share.split == 0) results.finish_tile();
  }
  Results::finish_kernel();
}

template <class TileResults = Results>
DEVICE void gemm(const Call& call) {
  init_ring();
  const u32 warp = warp_uniform(threadIdx.x / 32);
  if (warp < MATH_WARPS) {
    if constexpr (MATH_REGISTERS > LOADER_REGISTERS) take_registers_up_to<MATH_REGISTERS>();
    multiply_tiles<TileResults>(call, warp / 4);
  } else {
    if constexpr (MATH_REGISTERS > LOADER_REGISTERS) release_registers_down_to<LOADER_REGISTERS>();
    const u32 loader = threadIdx.x - MATH_WARPS * 32;
    if (warp < MATH_WARPS + WEIGHT_THREADS / 32) {
      load_weights(call, loader);
    } else if (Matrix::IS_FIRST) {
      gather_input(call, loader - WEIGHT_THREADS);
    } else {
      load_intermediate(call, loader - WEIGHT_THREADS);
    }
  }
}

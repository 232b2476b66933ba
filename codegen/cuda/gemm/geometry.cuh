// The configuration of a tiled GEMM: what the generated `Config` chooses, and what follows from that.
//
// `Config` inherits from a matrix of `layer.cuh`. It adds the tile, the map of shared memory, a
// `before_<phase>()` for each dependency wait, and the five parts that GEMMs differ in.
#pragma once
#include "call.cuh"
#include "pack/packed.cuh"

template <class Config>
struct TiledGemm : Config {
  // The tiles of tokens, and which token each of their rows holds.
  using Tiles = typename Config::template Tiles<TiledGemm>;
  // Fills the ring with weights, and reads them from there. Nothing else knows how they lie.
  using Weights = typename Config::template Weights<TiledGemm>;
  // Fills the ring with activations, on the threads of the last warpgroup that `Weights` leaves.
  using Activations = typename Config::template Activations<TiledGemm>;
  // Multiplies a warpgroup's share of a tile.
  using MainLoop = typename Config::template MainLoop<TiledGemm>;
  // Turns its sums into results, and stores them.
  using Results = typename Config::template Results<TiledGemm>;

  static constexpr u32 TILE_SLABS = Config::TILE_ROWS / SLAB_ROWS;
  static constexpr u32 ROW_TILES = ceil_div(Config::SLABS, TILE_SLABS);
  static constexpr u32 MATH_WARPGROUPS = Config::MATH_WARPS / 4;
  static constexpr u32 ROW_GROUPS = MATH_WARPGROUPS / Config::SPLIT_K;
  static constexpr u32 WARPGROUP_SLABS = TILE_SLABS / ROW_GROUPS;
  static_assert(Config::THREADS == (MATH_WARPGROUPS + 1) * 128);

  // A tile's first stage is the short one, if its units do not divide evenly.
  static constexpr u32 STAGE_UNITS = Config::TILE_K / UNIT_COLUMNS;
  static constexpr u32 STAGES_PER_TILE = ceil_div(Config::UNITS, STAGE_UNITS);
  static constexpr u32 FIRST_STAGE_UNITS = Config::UNITS - (STAGES_PER_TILE - 1) * STAGE_UNITS;
  static_assert(STAGE_UNITS % Config::SPLIT_K == 0);

  // Activations lie in panels of one swizzled row per token.
  static constexpr u32 PANEL_ROW_BYTES = Config::IS_FIRST ? 128 : INTERMEDIATE_ROW_BYTES;
  static constexpr u32 PANEL_BYTES = Config::TILE_TOKENS * PANEL_ROW_BYTES;
  static constexpr u32 OPERAND_BYTES = Config::IS_FP8 ? 1 : 2;
  static constexpr u32 UNIT_ROW_BYTES = UNIT_COLUMNS * OPERAND_BYTES;
  static constexpr u32 UNIT_ACTIVATION_BYTES = Config::TILE_TOKENS * UNIT_ROW_BYTES;
  static constexpr u32 INTERMEDIATE_PANELS = Config::UNITS * UNIT_COLUMNS * 2 / INTERMEDIATE_ROW_BYTES;
  // For each of an expert's rows, from one panel of the intermediate to the next that has operands.
  static constexpr u32 PANEL_STEP_BYTES = INTERMEDIATE_ROW_BYTES * 2 / OPERAND_BYTES;
  static_assert(STAGE_UNITS * UNIT_ROW_BYTES % PANEL_ROW_BYTES == 0 && (Config::SPLIT_K == 1 || UNIT_ROW_BYTES >= PANEL_ROW_BYTES));

  __host__ __device__ static constexpr u32 panels_of(u32 units) {
    return UNIT_ROW_BYTES < PANEL_ROW_BYTES ? ceil_div(units, PANEL_ROW_BYTES / UNIT_ROW_BYTES) : units * (UNIT_ROW_BYTES / PANEL_ROW_BYTES);
  }

  // For every 8 tokens a warp has MATRICES blocks of 8 channels, each one chunk of a token's row.
  static constexpr u32 RESULTS_PER_PAIR = Config::GATED ? 1 : 2;
  static constexpr u32 MATRICES = WARPGROUP_SLABS * RESULTS_PER_PAIR;
  static constexpr u32 SLAB_CHUNKS = STRIPS_PER_SLAB * RESULTS_PER_PAIR;

  // Results lie in panels too.
  using ResultValue = Choose<Config::IS_LAST, typename Config::OutputValue, typename Config::Value>;
  static constexpr u32 RESULT_ROW_CHUNKS = Config::IS_LAST ? (Config::IS_ROUTED ? WARPGROUP_SLABS : 1) * SLAB_CHUNKS : INTERMEDIATE_ROW_BYTES / 16;
  static constexpr u32 RESULT_ROW_BYTES = RESULT_ROW_CHUNKS * 8 * sizeof(ResultValue);
  static constexpr u32 RESULT_PANELS = ceil_div(Config::SLABS * SLAB_CHUNKS, RESULT_ROW_CHUNKS);
  static constexpr u32 OWN_PANELS = WARPGROUP_SLABS * SLAB_CHUNKS / RESULT_ROW_CHUNKS;
};

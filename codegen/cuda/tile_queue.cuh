// Which tiles a block works on. A tile is a token tile times TILE_ROWS weight rows, and tiles are
// dealt out in turn, so every warp derives the same sequence with no communication.
#pragma once
#include "call.cuh"
#include "constants.cuh"

constexpr u32 TILE_SLABS = TILE_ROWS / SLAB_ROWS;
constexpr u32 ROW_TILES = ceil_div(Matrix::SLABS, TILE_SLABS);

struct Tile : TokenTile {
  u32 first_slab;
};

DEVICE bool shares_factor_with_row_tiles(u32 number) {
  bool shares = false;
#pragma unroll
  for (u32 factor = 2; factor <= ROW_TILES; ++factor) shares |= ROW_TILES % factor == 0 && number % factor == 0;
  return shares;
}

// All lanes of a warp use the queue together.
class TileQueue {
 public:
  DEVICE explicit TileQueue(const Call& call) : list(call.tile_lists[Matrix::IS_FIRST ? 0 : 1]), index(blockIdx.x) {
    // The grid is no larger than the list's capacity, so both loads can be in flight at once.
    upcoming = load_produced(list.tiles + index / ROW_TILES);
    end = warp_uniform(load_produced(list.length)) * ROW_TILES;

    // The fewest blocks that need no further wave: they share all the memory bandwidth to the end,
    // which a thin last wave could not use.
    blocks = end > gridDim.x ? ceil_div(end, ceil_div(end, gridDim.x)) : gridDim.x;
    // With a common factor, the same blocks would get a matrix's short last tile every time.
    if constexpr (Matrix::SLABS % TILE_SLABS != 0) {
      while (blocks < gridDim.x && shares_factor_with_row_tiles(blocks)) ++blocks;
    }
    if (blockIdx.x >= blocks) index = end;
  }

  DEVICE bool is_empty() const { return index >= end; }

  DEVICE Tile pop() {
    const Tile tile = {
        {warp_uniform(upcoming.x), warp_uniform(upcoming.y), warp_uniform(upcoming.z), warp_uniform(upcoming.w)},
        index % ROW_TILES * TILE_SLABS};
    index += blocks;
    if (!is_empty()) upcoming = load_produced(list.tiles + index / ROW_TILES);
    return tile;
  }

 private:
  const TileList& list;
  u32 index, end, blocks;
  uint4 upcoming;
};

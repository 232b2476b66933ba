// A row of the first GEMM's results, for the kernels that quantize them where they lie.
//
// There is a team for every row that a tile could have, or with no routing for every token. One with no row waits all the same: once
// every block has ended, the next kernel takes the first GEMM to be complete.
#pragma once
#include "call.cuh"
#include "ptx/mma.cuh"
#include "quantize/teams.cuh"

template <class C>
struct IntermediateRow {
  static constexpr u32 ROW_BYTES = INTERMEDIATE_ROW_BYTES, ROW_CHUNKS = ROW_BYTES / 16;
  static constexpr u32 PANELS = C::LastMatrix::UNITS * 8 / ROW_CHUNKS;

  const Call<C>& call;
  TokenTile tile;
  u32 in_tile;
  bool exists;

  // Returns once the results may be read.
  DEVICE IntermediateRow(const Call<C>& call, u32 block) : call(call) {
    C::before_reading_routes();
    if constexpr (C::IS_ROUTED) {
      const TileList& list = call.tile_lists[0];
      const u32 blocks_per_tile = list.most_tokens / Team<C>::PER_BLOCK, index = block / blocks_per_tile;
      in_tile = Team<C>::row(block % blocks_per_tile);
      const uint4 words = load_produced(list.tiles + index);
      tile = {words.x, words.y, words.z, words.w};
      exists = index < load_produced(list.length) && in_tile < tile.count();
    } else {
      tile = {0, call.tokens, 0, 0}, in_tile = Team<C>::row(block);
      exists = in_tile < call.tokens;
    }
    C::before_quantizing();
  }

  DEVICE u8* start_in(u32 panel) const { return call.intermediate + (tile.place_in(panel, PANELS) + in_tile) * ROW_BYTES; }
  DEVICE u8* chunk_in(u32 panel, u32 chunk) const { return start_in(panel) + swizzled_chunk<ROW_BYTES>(chunk % ROW_CHUNKS, in_tile) * 16; }
};

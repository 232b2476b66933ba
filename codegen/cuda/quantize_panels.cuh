// Turns the first GEMM's results into codes for `sm120_mainloop.cuh`, where they lie. Their padding
// is zeros, and stays so. A unit spans two panels, which need not be one warpgroup's, so that GEMM
// cannot do it.
//
// There is a block for every row that a tile could have. One with no row waits all the same: once
// every block has ended, the next kernel takes the first GEMM to be complete.
#pragma once
#include "quantize_row.cuh"

DEVICE void quantize_panels(const Call& call) {
  constexpr u32 ROW_BYTES = INTERMEDIATE_ROW_BYTES, ROW_CHUNKS = ROW_BYTES / 16, PANELS = Down::UNITS * 8 / ROW_CHUNKS;
  const TileList& list = call.tile_lists[0];
  const u32 index = blockIdx.x / list.most_tokens, row = blockIdx.x % list.most_tokens;
  before_reading_routes();
  const uint4 words = load_produced(list.tiles + index);
  const TokenTile tile = {words.x, words.y, words.z, words.w};
  const bool exists = index < load_produced(list.length) && row < tile.count();
  before_quantizing();
  if (!exists) return;
  auto place = [&](u32 chunk) {
    const u64 panel_row = tile.place_in(chunk / ROW_CHUNKS, PANELS) + row;
    return reinterpret_cast<Value*>(call.intermediate + panel_row * ROW_BYTES + swizzled_chunk<ROW_BYTES>(chunk % ROW_CHUNKS, row) * 16);
  };
  quantize_row<INTERMEDIATE>(encode_scale(call, tile.expert(), 1), place, place);
}

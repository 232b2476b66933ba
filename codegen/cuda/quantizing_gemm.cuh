// A first GEMM that quantizes the intermediate as it finishes each tile. A row of a panel is whole
// blocks, and the swizzle keeps a block's chunks together, so chunks are taken as they lie.
#pragma once
#include "gemm.cuh"
#include "quantize_chunk.cuh"

class QuantizedResults : public Results {
 public:
  DEVICE QuantizedResults(const Call& call, const Tile& tile, const Share& share) : Results(call, tile, share) {}

  DEVICE void finish_tile() const {
    const float scale = encode_scale(call, tile.expert(), 1);
    const u32 chunks = tile.count() * RESULT_ROW_CHUNKS;
    sync_warpgroup();
#pragma unroll 1
    for (u32 chunk = threadIdx.x % 128; chunk - lane_index() < chunks; chunk += 128) {
      Chunk<Value> values[OWN_PANELS] = {};
#pragma unroll
      for (u32 panel = 0; panel < OWN_PANELS; ++panel) {
        if (chunk < chunks) read_back(panel, chunk, values[panel]);
      }
#pragma unroll
      for (Chunk<Value>& own : values) own = quantize_chunk(own, scale);
#pragma unroll
      for (u32 panel = 0; panel < OWN_PANELS; ++panel) {
        if (chunk < chunks) overwrite(panel, chunk, values[panel]);
      }
    }
    Results::finish_tile();
  }
};

DEVICE void quantizing_gemm(const Call& call) { gemm<QuantizedResults>(call); }

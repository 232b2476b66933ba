// The results of a first GEMM that quantizes the intermediate as it finishes each tile. A row of a panel
// is whole blocks, and the swizzle keeps a block's chunks together, so chunks are taken as they lie.
#pragma once
#include "gemm/share.cuh"
#include "quantize/chunk.cuh"

// `Results` is what stores them.
template <class C, class Results>
class QuantizedResults : public Results {
  using Results::call, Results::tile, Results::sync_warpgroup, Results::read_back, Results::overwrite;

 public:
  DEVICE QuantizedResults(const Call<C>& call, const Tile& tile, const Share<C>& share) : Results(call, tile, share) {}

  DEVICE void finish_tile() const {
    const float scale = encode_scale(call, tile.expert(), 1);
    const u32 chunks = tile.count() * C::RESULT_ROW_CHUNKS;
    sync_warpgroup();
#pragma unroll 1
    for (u32 first = warp_uniform(threadIdx.x % 128); first < chunks; first += 128) {
      const u32 chunk = first + lane_index();
      ValueChunk<C> values[C::OWN_PANELS] = {};
#pragma unroll
      for (u32 panel = 0; panel < C::OWN_PANELS; ++panel) {
        if (chunk < chunks) read_back(panel, chunk, values[panel]);
      }
#pragma unroll
      for (ValueChunk<C>& own : values) own = quantize_chunk<C>(own, scale);
#pragma unroll
      for (u32 panel = 0; panel < C::OWN_PANELS; ++panel) {
        if (chunk < chunks) overwrite(panel, chunk, values[panel]);
      }
    }
    Results::finish_tile();
  }
};

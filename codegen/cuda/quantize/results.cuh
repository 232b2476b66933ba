// The results of a first GEMM that rotates and quantizes the intermediate as it finishes each tile. A
// team is the warpgroups that share a run of the rotation, and most often one.
#pragma once
#include "gemm/share.cuh"
#include "quantize/chunk.cuh"

// `Results` is what stores them.
template <class C, class Results>
class QuantizedResults : public Results {
  using Results::call, Results::tile, Results::row_group, Results::sync_warpgroup, Results::read_back, Results::overwrite;

  static constexpr u32 ROW_CHUNKS = C::RESULT_ROW_CHUNKS, OWN_CHUNKS = C::OWN_PANELS * ROW_CHUNKS;
  static constexpr u32 TEAM_WARPGROUPS = 1 + (C::INTERMEDIATE_ROTATION ? C::INTERMEDIATE_ROTATION / 8 - 1 : 0) / OWN_CHUNKS;
  static constexpr u32 TEAM_THREADS = 128 * TEAM_WARPGROUPS, TEAM_CHUNKS = OWN_CHUNKS * TEAM_WARPGROUPS;
  static_assert(C::ROW_GROUPS % TEAM_WARPGROUPS == 0 && (TEAM_WARPGROUPS == 1 || C::SPLIT_K == 1));

 public:
  DEVICE QuantizedResults(const Call<C>& call, const Tile& tile, const Share<C>& share) : Results(call, tile, share) {}

  // Neighbouring lanes take a token's chunks in order, and a thread has one in flight for each of its panels.
  DEVICE void finish_tile() const {
    const float scale = encode_scale(call, tile.expert(), 1);
    const u32 in_row = lane_index() % TEAM_CHUNKS, panel = in_row / ROW_CHUNKS - row_group % TEAM_WARPGROUPS * C::OWN_PANELS;
    sync_team();
#pragma unroll 1
    for (u32 first = warp_uniform(threadIdx.x % TEAM_THREADS) / TEAM_CHUNKS; first < tile.count(); first += 128 / ROW_CHUNKS) {
      auto token = [&](u32 i) { return first + i * 128 / OWN_CHUNKS + lane_index() / TEAM_CHUNKS; };
      auto chunk = [&](u32 i) { return token(i) * ROW_CHUNKS + swizzled_chunk<C::RESULT_ROW_BYTES>(in_row % ROW_CHUNKS, token(i)); };
      ValueChunk<C> values[C::OWN_PANELS] = {};
#pragma unroll
      for (u32 i = 0; i < C::OWN_PANELS; ++i) {
        if (token(i) < tile.count()) read_back(panel, chunk(i), values[i]);
      }
#pragma unroll
      for (ValueChunk<C>& own : values) own = quantize_chunk<C, C::INTERMEDIATE_ROTATION>(own, scale);
#pragma unroll
      for (u32 i = 0; i < C::OWN_PANELS; ++i) {
        if (token(i) < tile.count()) overwrite(panel, chunk(i), values[i]);
      }
    }
    if constexpr (TEAM_WARPGROUPS > 1) {
      if constexpr (C::Weights::IS_BULK) fence_async_proxy();
      sync_team();
    }
    Results::finish_tile();
  }

 private:
  DEVICE void sync_team() const {
    if constexpr (TEAM_WARPGROUPS == 1) return sync_warpgroup();
    sync_threads<TEAM_THREADS>(1 + C::MATH_WARPGROUPS + row_group / TEAM_WARPGROUPS);
  }
};

// Adds each token's expert results, weighted, in FP32 and in slot order.
//
// The second GEMM leaves them in panels (see call.cuh), with each row's 16-byte chunks swizzled as
// they were in its shared memory.
#pragma once
#include "call.cuh"

constexpr u32 CHUNKS = HIDDEN / 8;
constexpr u32 BLOCKS_PER_TOKEN = ceil_div(CHUNKS, THREADS);
constexpr u32 SLOTS_IN_FLIGHT = TOP_K < 8 ? TOP_K : 8;

DEVICE void sum(const Call& call) {
  const u32 token = blockIdx.x / BLOCKS_PER_TOKEN;
  const u32 chunk = blockIdx.x % BLOCKS_PER_TOKEN * THREADS + threadIdx.x;
  const u32 panel_chunks = call.partial_panel_chunks;
  const u32 panel = chunk / panel_chunks, chunk_in_panel = chunk % panel_chunks;

  before_reading_routes();
  float sums[8] = {};
#pragma unroll 1
  for (u32 first = 0; first < TOP_K; first += SLOTS_IN_FLIGHT) {
    ResultPlace places[SLOTS_IN_FLIGHT] = {};
    float weights[SLOTS_IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      if (first + i >= TOP_K || chunk >= CHUNKS) continue;
      const uint2 words = load_produced(call.place_of_slot + token * TOP_K + first + i);
      places[i] = {words.x, words.y};
      weights[i] = load_produced(call.weights + token * TOP_K + first + i);
    }

    before_summing();
    uint4 values[SLOTS_IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      const auto [in_first_panel, rows_and_swizzle] = places[i];
      const u64 row = in_first_panel + panel * (rows_and_swizzle / 8);
      const u64 at = row * panel_chunks + swizzled_chunk<128>(chunk_in_panel, rows_and_swizzle);
      if (rows_and_swizzle != 0) values[i] = load_produced(reinterpret_cast<const uint4*>(call.partials) + at);
    }
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      // The weight of a slot with no row may be anything, and 0 * NaN is not 0.
      const float weight = places[i].panel_rows_and_swizzle != 0 ? weights[i] : 0.0f;
      const Pair pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[2 * j] = fmaf(weight, low_value(pairs[j]), sums[2 * j]);
        sums[2 * j + 1] = fmaf(weight, high_value(pairs[j]), sums[2 * j + 1]);
      }
    }
  }

  if (chunk < CHUNKS) {
    reinterpret_cast<uint4*>(call.output + u64(token) * call.output_stride)[chunk] = {
        round_pair(sums[0], sums[1]), round_pair(sums[2], sums[3]), round_pair(sums[4], sums[5]),
        round_pair(sums[6], sums[7])};
  }
}

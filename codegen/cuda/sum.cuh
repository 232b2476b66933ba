// Adds each token's expert results, weighted, in FP32 and in slot order.
//
// The second GEMM leaves them as [block of channels][row][16-byte chunk], with a row's chunks
// swizzled: the image of a warpgroup's tile in shared memory, so that one bulk copy stores it.
#pragma once
#include "call.cuh"

constexpr u32 CHUNKS = HIDDEN / 8;
constexpr u32 BLOCKS_PER_TOKEN = ceil_div(CHUNKS, THREADS);
constexpr u32 SLOTS_IN_FLIGHT = TOP_K < 8 ? TOP_K : 8;

DEVICE void sum(const Call& call) {
  const u32 token = blockIdx.x / BLOCKS_PER_TOKEN;
  const u32 chunk = blockIdx.x % BLOCKS_PER_TOKEN * THREADS + threadIdx.x;
  const u32 block_chunks = call.partial_block_chunks;
  const u32 chunk_in_block = chunk & (block_chunks - 1);
  const uint4* block = reinterpret_cast<const uint4*>(call.partials) + u64(chunk - chunk_in_block) * call.slots();

  before_reading_routes();
  float sums[8] = {};
#pragma unroll 1
  for (u32 first = 0; first < TOP_K; first += SLOTS_IN_FLIGHT) {
    u32 rows[SLOTS_IN_FLIGHT];
    float weights[SLOTS_IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      const bool wanted = first + i < TOP_K && chunk < CHUNKS;
      rows[i] = wanted ? load_produced(call.row_of_slot + token * TOP_K + first + i) : NO_ROW;
      weights[i] = wanted ? load_produced(call.weights + token * TOP_K + first + i) : 0.0f;
    }

    before_summing();
    uint4 values[SLOTS_IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      if (rows[i] == NO_ROW) continue;
      values[i] = load_produced(block + u64(rows[i]) * block_chunks + swizzled_chunk<128>(chunk_in_block, rows[i]));
    }
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      // The weight of a slot with no row may be anything, and 0 * NaN is not 0.
      const float weight = rows[i] == NO_ROW ? 0.0f : weights[i];
      const bf16x2 pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[2 * j] = fmaf(weight, low_half(pairs[j]), sums[2 * j]);
        sums[2 * j + 1] = fmaf(weight, high_half(pairs[j]), sums[2 * j + 1]);
      }
    }
  }

  if (chunk < CHUNKS) {
    reinterpret_cast<uint4*>(call.output + u64(token) * call.output_stride)[chunk] = {
        round_to_bf16x2(sums[0], sums[1]), round_to_bf16x2(sums[2], sums[3]), round_to_bf16x2(sums[4], sums[5]),
        round_to_bf16x2(sums[6], sums[7])};
  }
}

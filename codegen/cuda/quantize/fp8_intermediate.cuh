// Turns the first GEMM's results into E4M3 where they lie: a unit's codes take the first of its two
// panels, and a scale of its group the second.
#pragma once
#include "quantize/fp8_rows.cuh"
#include "quantize/intermediate_row.cuh"

template <class C>
DEVICE void fp8_intermediate(const Call<C>& call) {
  static_assert(Team<C>::WARPS == 1, "only a warp may store its codes over its values");
  // Backwards, since L2 holds what the first GEMM wrote last, and the second starts at the front.
  const IntermediateRow<C> row(call, gridDim.x - 1 - blockIdx.x);
  if (!row.exists) return;

  const u32 lane = lane_index();
  const u8* values = row.chunk_in(lane / row.ROW_CHUNKS, lane);
  u8* codes = row.chunk_in(lane / (2 * row.ROW_CHUNKS) * 2, lane / 2) + lane % 2 * 8;
  const u32 chunks_per_pass = row.tile.experts_rows * 32;
  auto load = [&](u32 pass) { return load_chunk(reinterpret_cast<const typename C::Value*>(values + u64(pass) * chunks_per_pass * 16)); };
  auto target = [&](u32 pass) { return reinterpret_cast<uint2*>(codes + u64(pass) * chunks_per_pass * 16); };
  u8* scales = row.start_in(lane / row.ROW_CHUNKS + 1);
  auto scale_target = [&](u32 pass) { return reinterpret_cast<float*>(scales + u64(pass) * chunks_per_pass * 16); };
  const float scale = quantize_row_to_fp8<C, C::LastMatrix::UNITS * 64, C::INTERMEDIATE_ROTATION, false>(encode_scale(call, 0, 1), load, target, scale_target);
  if (lane == 0) call.weight_of_row[row.tile.first_row() + row.in_tile] = scale;
}

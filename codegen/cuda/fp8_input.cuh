// Writes the first GEMM's input into the workspace: in each token's row its E4M3 codes, and then its
// scale, which the sort passes on. A row that goes to no local expert is neither read nor written.
#pragma once
#include "fp8_rows.cuh"

DEVICE void fp8_input(const QuantizeCall& call) {
  const u32 token = blockIdx.x * ROWS_PER_BLOCK + warp_uniform(threadIdx.x / 32);
  before_quantizing();
  if (token >= call.tokens || !has_local_expert(call, token)) return;

  const Value* source = call.input + u64(token) * call.input_stride + 8 * lane_index();
  auto from_values = [&](u32 pass) { return load_chunk(source + 256 * pass); };
  auto from_codes = [&](u32 pass) { return decoded(load_given(call, token, 32 * pass + lane_index())); };
  u8* row = reinterpret_cast<u8*>(call.quantized_input + u64(token) * HIDDEN);
  auto target = [&](u32 pass) { return reinterpret_cast<uint2*>(row) + 32 * pass + lane_index(); };
  // Rounding by block first gives the bits that the same input would, had the host quantized it.
  const float scale =
      call.input_scales ? quantize_row_to_fp8<HIDDEN, false>(from_codes, target) : quantize_row_to_fp8<HIDDEN, true>(from_values, target);
  if (lane_index() == 0) *reinterpret_cast<float*>(row + HIDDEN) = scale;
}

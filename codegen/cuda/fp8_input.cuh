// Writes the first GEMM's input into the workspace: in each token's row its E4M3 codes, and then its
// scale, which the sort passes on. A row that goes to no local expert is neither read nor written.
#pragma once
#include "fp8_rows.cuh"

DEVICE void fp8_input(const QuantizeCall& call) {
  const u32 token = blockIdx.x * ROWS_PER_BLOCK + warp_uniform(threadIdx.x / 32);
  before_quantizing();
  if (token >= call.tokens || !has_local_expert(call, token)) return;

  auto from_values = [&](u32 slice) {
    return load_slice(slice, [&](u32 chunk) { return call.input + u64(token) * call.input_stride + 8 * chunk; });
  };
  auto from_codes = [&](u32 slice) {
    Slice values;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) values.halves[i] = decoded(load_given(call, token, 2 * slice + i));
    return values;
  };
  u8* row = reinterpret_cast<u8*>(call.quantized_input + u64(token) * HIDDEN);
  auto target = [&](u32 slice) { return reinterpret_cast<uint4*>(row) + slice; };
  // Rounding by block first gives the bits that the same input would, had the host quantized it.
  const float scale =
      call.input_scales ? quantize_row_to_fp8<HIDDEN, false>(from_codes, target) : quantize_row_to_fp8<HIDDEN, true>(from_values, target);
  if (lane_index() == 0) *reinterpret_cast<float*>(row + HIDDEN) = scale;
}

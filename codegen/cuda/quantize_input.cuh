// Writes the first GEMM's input into the workspace, from the host's 16-bit values or from its codes
// and scales. A row that goes to no local expert is neither read nor written.
#pragma once
#include "quantize_row.cuh"

DEVICE void decode_input(const QuantizeCall& call, u32 token, float encode_scale, Value* target) {
  auto load = [&](u32 chunk) { return load_given(call, token, chunk); };
  auto convert = [&](const Given& given) { return quantize_given(given, encode_scale); };
  convert_row<HIDDEN>(load, convert, [&](u32 chunk) { return target + 8 * chunk; });
}

DEVICE void quantize_input(const QuantizeCall& call) {
  const u32 row = blockIdx.x, token = INPUT_SCALES_PER_EXPERT ? row / TOP_K : row;
  before_quantizing();
  u32 expert = 0;
  if constexpr (INPUT_SCALES_PER_EXPERT) {
    expert = warp_uniform(call.local_expert(row));
    if (expert >= LOCAL_EXPERTS) return;
  } else if (!has_local_expert(call, token)) {
    return;
  }

  const float scale = encode_scale(call, expert, 0);
  Value* target = call.quantized_input + u64(row) * HIDDEN;
  if (call.input_scales) return decode_input(call, token, scale, target);
  const Value* source = call.input + u64(token) * call.input_stride;
  quantize_row<HIDDEN>(scale, [&](u32 chunk) { return source + 8 * chunk; }, [&](u32 chunk) { return target + 8 * chunk; });
}

// A team writes a row of the first GEMM's input into the workspace, from the host's 16-bit values or
// from its codes and scales. A row that goes to no local expert is neither read nor written.
#pragma once
#include "quantize_row.cuh"

DEVICE void write_input_row(const QuantizeCall& call, u32 row) {
  u32 expert = 0;
  if constexpr (INPUT_SCALES_PER_EXPERT) {
    expert = warp_uniform(call.local_expert(row));
    if (expert >= LOCAL_EXPERTS) return;
  } else if (!has_local_expert(call, row)) {
    return;
  }

  const u32 token = row / INPUT_ROWS;
  const float scale = encode_scale(call, expert, 0);
  Value* values = call.quantized_input + u64(row) * HIDDEN;
  auto target = [&](u32 chunk) { return values + 8 * chunk; };
  if (call.input_scales) {
    auto load = [&](u32 chunk) { return load_given(call, token, chunk); };
    return convert_row<HIDDEN>(load, [&](const Given& given) { return quantize_given(given, scale); }, target);
  }
  const Value* source = call.input + u64(token) * call.input_stride;
  quantize_row<HIDDEN>(scale, [&](u32 chunk) { return source + 8 * chunk; }, target);
}

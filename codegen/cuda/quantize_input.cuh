// Writes the first GEMM's input into the workspace, from the host's 16-bit values or from its codes
// and scales. A row that goes to no local expert is neither read nor written.
#pragma once
#include "quantize_row.cuh"

DEVICE void decode_input(const QuantizeCall& call, u32 token, float encode_scale, Value* target) {
  using Given = Quantized<GIVEN_FORMAT>;
  const u8* codes = reinterpret_cast<const u8*>(call.input) + u64(token) * call.input_stride;
  auto load = [&](u32 chunk) {
    Given given;
    if constexpr (Given::WORDS == 1) {
      given.codes[0] = load_produced(reinterpret_cast<const u32*>(codes) + chunk);
    } else {
      const uint2 words = load_produced(reinterpret_cast<const uint2*>(codes) + chunk);
      given.codes[0] = words.x, given.codes[Given::WORDS - 1] = words.y;
    }
    const u64 at = scale_offset(call.input_scale_layout, token, chunk / Given::BLOCK_LANES, call.input_scale_stride);
    given.scale = load_produced(call.input_scales + at);
    return given;
  };
  auto convert = [&](const Given& given) {
    return GIVEN_FORMAT == ACTIVATIONS ? operand(given) : quantize_chunk(decoded(given), encode_scale);
  };
  convert_row<HIDDEN>(load, convert, [&](u32 chunk) { return target + 8 * chunk; });
}

DEVICE void quantize_input(const QuantizeCall& call) {
  const u32 row = blockIdx.x, token = INPUT_SCALES_PER_EXPERT ? row / TOP_K : row;
  before_quantizing();
  u32 expert = 0;
  if constexpr (INPUT_SCALES_PER_EXPERT) {
    expert = warp_uniform(call.local_expert(row));
    if (expert >= LOCAL_EXPERTS) return;
  } else {
    const bool is_local = lane_index() < TOP_K && call.local_expert(token * TOP_K + lane_index()) < LOCAL_EXPERTS;
    if (__ballot_sync(ALL_LANES, is_local) == 0) return;
  }

  const float scale = encode_scale(call, expert, 0);
  Value* target = call.quantized_input + u64(row) * HIDDEN;
  if (call.input_scales) return decode_input(call, token, scale, target);
  const Value* source = call.input + u64(token) * call.input_stride;
  quantize_row<HIDDEN>(scale, [&](u32 chunk) { return source + 8 * chunk; }, [&](u32 chunk) { return target + 8 * chunk; });
}

// A team writes a token's row of the first GEMM's input into the workspace: its E4M3 codes, and then
// its scales. A row that goes to no local expert is neither read nor written.
#pragma once
#include "quantize/chunk.cuh"
#include "quantize/fp8_rows.cuh"

template <class C>
struct Fp8Input {
  DEVICE static void write(const QuantizeCall<C>& call, u32 token) {
    if (!has_local_expert(call, token)) {
      // If another stream changes the ids, the team's warps may disagree. None is then left waiting.
      if constexpr (C::Quantizer::SPANS_ROW || !C::Quantizer::HAS_FP32_SCALES) Team<C>::largest(0);
      return;
    }

    const auto* source = call.input_row(token) + 8 * Team<C>::thread();
    auto from_values = [&](u32 pass) { return load_chunk(source + 8 * C::TEAM_THREADS * pass); };
    auto from_codes = [&](u32 pass) { return decoded<C>(load_given(call, token, C::TEAM_THREADS * pass + Team<C>::thread())); };
    u8* row = reinterpret_cast<u8*>(call.quantized_input + u64(token) * C::HIDDEN);
    auto target = [&](u32 pass) { return reinterpret_cast<uint2*>(row) + C::TEAM_THREADS * pass + Team<C>::thread(); };
    float* scales = reinterpret_cast<float*>(row + C::HIDDEN);
    auto scale_target = [&](u32 pass) { return scales + 1 + (C::TEAM_THREADS * pass + Team<C>::thread()) / 16; };
    const float calibrated = encode_scale(call, 0, 0);
    // Rounding by block first gives the bits that the same input would, had the host quantized it.
    const float scale = call.has_codes() ? quantize_row_to_fp8<C, C::HIDDEN, 0, false>(calibrated, from_codes, target, scale_target)
                                         : quantize_row_to_fp8<C, C::HIDDEN, C::INPUT_ROTATION, true>(calibrated, from_values, target, scale_target);
    if (Team<C>::thread() == 0) scales[0] = scale;
  }
};

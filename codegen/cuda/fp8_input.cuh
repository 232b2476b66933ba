// A team writes a token's row of the first GEMM's input into the workspace: its E4M3 codes, and then
// its scale. A row that goes to no local expert is neither read nor written.
#pragma once
#include "fp8_rows.cuh"

DEVICE void write_input_row(const QuantizeCall& call, u32 token) {
  if (!has_local_expert(call, token)) {
    // If another stream changes the ids, the team's warps may disagree. None is then left waiting.
    largest_in_team(0);
    return;
  }

  const Value* source = call.input + u64(token) * call.input_stride + 8 * thread_in_team();
  auto from_values = [&](u32 pass) { return load_chunk(source + 8 * TEAM_THREADS * pass); };
  auto from_codes = [&](u32 pass) { return decoded(load_given(call, token, TEAM_THREADS * pass + thread_in_team())); };
  u8* row = reinterpret_cast<u8*>(call.quantized_input + u64(token) * HIDDEN);
  auto target = [&](u32 pass) { return reinterpret_cast<uint2*>(row) + TEAM_THREADS * pass + thread_in_team(); };
  // Rounding by block first gives the bits that the same input would, had the host quantized it.
  const float scale =
      call.input_scales ? quantize_row_to_fp8<HIDDEN, false>(from_codes, target) : quantize_row_to_fp8<HIDDEN, true>(from_values, target);
  if (thread_in_team() == 0) *reinterpret_cast<float*>(row + HIDDEN) = scale;
}

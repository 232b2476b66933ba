// A team writes a row of the first GEMM's input into the workspace, from the host's 16-bit values or
// from its codes and scales. A row that goes to no local expert is neither read nor written.
#pragma once
#include "quantize/row.cuh"

template <class C>
struct ValueInput {
  DEVICE static void write(const QuantizeCall<C>& call, u32 row) {
    u32 expert = 0;
    if constexpr (C::INPUT_SCALES_PER_EXPERT) {
      expert = warp_uniform(call.local_expert(row));
      if (expert >= C::LOCAL_EXPERTS) return;
    } else if (!has_local_expert(call, row)) {
      // If another stream changes the ids, the team's warps may disagree. None is then left waiting.
      if constexpr (C::Quantizer::SPANS_ROW) Team<C>::largest(0);
      return;
    }

    const u32 token = row / C::INPUT_ROWS;
    const float scale = encode_scale(call, expert, 0);
    auto* values = call.quantized_input + u64(row) * C::HIDDEN;
    auto target = [&](u32 chunk) { return values + 8 * chunk; };
    if (call.has_codes()) {
      auto load = [&](u32 chunk) { return load_given(call, token, chunk); };
      const float outer = outer_scale<C, C::HIDDEN, 0>(scale, [&](u32 chunk) { return decoded<C>(load(chunk)); });
      return convert_row<C, C::HIDDEN>(load, [&](const Given<C>& given) { return quantize_given<C>(given, outer); }, target);
    }
    const auto* source = call.input_row(token);
    quantize_row<C, C::HIDDEN, C::INPUT_ROTATION>(scale, [&](u32 chunk) { return source + 8 * chunk; }, target);
  }
};

// What the kernels that quantize a layer's activations share. A block takes one row, and leaves
// each code times its scale as a 16-bit value, which is what the GEMMs read. NVFP4's global scale
// is part of their multipliers.
#pragma once
#include "block_format.cuh"
#include "call.cuh"
#include "output.cuh"

// `QuantizeArguments` in Rust mirrors it.
struct QuantizeCall : Call {
  Value* quantized_input;  // dense, with a row per token, or per slot if each expert has input scales
  const u8* input_scales;  // if there are any, `input` holds codes and its stride counts bytes
  u32 input_scale_stride;
  ScaleLayout input_scale_layout;
};

// NVFP4's G for the input of the first or the second GEMM.
DEVICE float encode_scale(const Call& call, u32 expert, u32 gemm) {
  if constexpr (!HAS_INPUT_SCALES) return 1.0f;
  return __uint_as_float(load_constant(call.packed + ENCODE_SCALES_AT + (2 * expert + gemm) * sizeof(float)));
}

DEVICE Chunk<Value> quantize_chunk(const Chunk<Value>& chunk, float encode_scale) {
  float values[8];
#pragma unroll
  for (u32 i = 0; i < 8; ++i) values[i] = chunk[i];
  Quantized<ACTIVATIONS>::of(values, encode_scale).decode(values);
  return Chunk<Value>::of(values);
}

// Stores `convert(load(chunk))` at `target(chunk)` for each chunk of 8 values. Whole warps call
// `convert`, and lanes past the row's end bring zeros.
template <u32 WIDTH, class Load, class Convert, class Target>
DEVICE void convert_row(Load load, Convert convert, Target target) {
  constexpr u32 CHUNKS = WIDTH / 8, PASSES = ceil_div(CHUNKS, THREADS), IN_FLIGHT = PASSES < 4 ? PASSES : 4;
#pragma unroll 1
  for (u32 first = 0; first < CHUNKS; first += IN_FLIGHT * THREADS) {
    decltype(load(0u)) loaded[IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const u32 chunk = first + i * THREADS + threadIdx.x;
      if (chunk < CHUNKS) loaded[i] = load(chunk);
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const u32 chunk = first + i * THREADS + threadIdx.x;
      if (chunk - lane_index() >= CHUNKS) break;
      const Chunk<Value> converted = convert(loaded[i]);
      if (chunk < CHUNKS) converted.store(target(chunk));
    }
  }
}

template <u32 WIDTH, class Source, class Target>
DEVICE void quantize_row(float encode_scale, Source source, Target target) {
  auto load = [&](u32 chunk) {
    Chunk<Value> values;
    values.load(source(chunk));
    return values;
  };
  convert_row<WIDTH>(load, [&](const Chunk<Value>& values) { return quantize_chunk(values, encode_scale); }, target);
}

// What the kernels that rotate and quantize a layer's activations share. They leave each code times its scale
// as a 16-bit value, which is what the GEMMs multiply, or with KEEPS_CODES what `gemm/sm120_mainloop.cuh`
// reads. A calibrated scale is part of the GEMMs' multipliers.
#pragma once
#include "call.cuh"
#include "cast/small_floats.cuh"
#include "quantize/block_format.cuh"
#include "quantize/hadamard.cuh"

// `QuantizeArguments` in Rust mirrors it.
template <class C>
struct QuantizeCall : Call<C> {
  typename C::Value* quantized_input;  // dense, with a row per token, or per slot if each expert has input scales
  const u8* input_scales;  // if there are any, `input` holds codes and its stride counts bytes
  u32 input_scale_stride;
  ScaleLayout input_scale_layout;

  DEVICE bool has_codes() const { return C::TAKES_CODES && input_scales; }
};

// G, the reciprocal of the calibrated scale of the input of the first or the second GEMM.
template <class C>
DEVICE float encode_scale(const Call<C>& call, u32 expert, u32 gemm) {
  if constexpr (!C::HAS_INPUT_SCALES) return 1.0f;
  return __uint_as_float(load_constant(call.packed + C::ENCODE_SCALES_AT + (2 * expert + gemm) * sizeof(float)));
}

// The whole warp must take part.
template <class C>
DEVICE bool has_local_expert(const Call<C>& call, u32 token) {
  const bool is_local = lane_index() < C::TOP_K && call.local_expert(token * C::TOP_K + lane_index()) < C::LOCAL_EXPERTS;
  return __ballot_sync(ALL_LANES, is_local) != 0;
}

template <class C>
using Given = Quantized<C::GIVEN_FORMAT>;

// 8 values of an input that the host has quantized.
template <class C>
DEVICE Given<C> load_given(const QuantizeCall<C>& call, u32 token, u32 chunk) {
  const u8* codes = reinterpret_cast<const u8*>(call.input) + u64(token) * call.input_stride;
  Given<C> given;
  if constexpr (Given<C>::WORDS == 1) {
    given.codes[0] = load_produced(reinterpret_cast<const u32*>(codes) + chunk);
  } else {
    const uint2 words = load_produced(reinterpret_cast<const uint2*>(codes) + chunk);
    given.codes[0] = words.x, given.codes[Given<C>::WORDS - 1] = words.y;
  }
  const u64 at = scale_offset(call.input_scale_layout, token, chunk / Given<C>::BLOCK_LANES, call.input_scale_stride);
  given.scale = load_produced(call.input_scales + at);
  return given;
}

template <class C, BlockFormat FORMAT>
DEVICE ValueChunk<C> decoded(const Quantized<FORMAT>& quantized) {
  float values[8];
  quantized.decode(values);
  return ValueChunk<C>::of(values);
}

// Eight lanes hold a unit of NVFP4. The MMA's scales have no sign, so a host's goes into its codes.
template <class C>
DEVICE ValueChunk<C> arranged_codes(u32 codes, u32 scale) {
  const u32 lane = lane_index();
  if (scale & E4m3::SIGN) codes ^= 0x88888888;
  const u32 other = __shfl_xor_sync(ALL_LANES, codes, 1);
  const u64 block = lane % 2 ? (u64(codes) << 32 | other) >> 8 : u64(other) << 32 | codes;
  u32 transposed = 0;
#pragma unroll
  for (u32 i = 0; i < 8; ++i) transposed |= (u32(block >> (i % 4 * 16 + i / 4 * 4)) & 0xF) << 4 * i;

  u32 scales = (scale & ~E4m3::SIGN) << lane % 8 / 2 * 8;
  scales |= __shfl_xor_sync(ALL_LANES, scales, 2);
  scales |= __shfl_xor_sync(ALL_LANES, scales, 4);
  ValueChunk<C> chunk;
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 word = __shfl_xor_sync(ALL_LANES, transposed, i);
    chunk.words[i] = lane % 4 == 0 ? word : scales;
  }
  return chunk;
}

// What the GEMM reads in the place of a lane's 8 values. The whole warp must take part.
template <class C, BlockFormat FORMAT>
DEVICE ValueChunk<C> operand(const Quantized<FORMAT>& quantized) {
  if constexpr (C::KEEPS_CODES) return arranged_codes<C>(quantized.codes[0], quantized.scale);
  return decoded<C>(quantized);
}

template <class Value>
DEVICE void unpack(const Chunk<Value>& chunk, float (&values)[8]) {
#pragma unroll
  for (u32 i = 0; i < 8; ++i) values[i] = chunk[i];
}

// The bits of the largest magnitude in chunks `thread`, `thread + threads`, ... of a row, once
// it is rotated. The whole warp must take part.
template <u32 CHUNKS, u32 ROTATION, class Load>
DEVICE u32 largest_in_chunks(Load load, u32 thread, u32 threads) {
  u32 largest = 0;
#pragma unroll 4
  for (u32 chunk = thread; chunk - (ROTATION ? lane_index() : 0) < CHUNKS; chunk += threads) {
    float values[8];
    unpack(rotated<ROTATION>(chunk < CHUNKS ? load(chunk) : decltype(load(0u)){}), values);
    largest = max(largest, largest_in_lanes<1>(values));
  }
  return largest;
}

// `outer` is G, or where the quantizer SPANS_ROW, the row's largest magnitude.
template <class C, u32 ROTATION = 0>
DEVICE ValueChunk<C> quantize_chunk(const ValueChunk<C>& chunk, float outer) {
  float values[8];
  unpack(rotated<ROTATION>(chunk), values);
  if constexpr (C::KEEPS_CODES) return operand<C>(C::Quantizer::of(values, outer));
  C::Quantizer::round(values, outer);
  return ValueChunk<C>::of(values);
}

template <class C>
DEVICE ValueChunk<C> quantize_given(const Given<C>& given, float outer) {
  return C::GIVEN_ARE_OWN ? operand<C>(given) : quantize_chunk<C>(decoded<C>(given), outer);
}

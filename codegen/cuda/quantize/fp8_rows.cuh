// Quantizes a row of activations for FP8 wgmma. A team takes a row.
//
// Beside MXFP4 weights the sums have no block scales, so the row gets one power of two: the largest of
// its MXFP8 scales. A value that is a normal E4M3 under that is the same as in MXFP8.
#pragma once
#include "cast/small_floats.cuh"
#include "quantize/row.cuh"
#include "values.cuh"

// For the larger of two BF16 magnitudes.
DEVICE u32 mxfp8_scale(bf16x2 magnitudes) {
  const u32 largest = max(magnitudes << 16, magnitudes & 0xFFFF0000);
  return largest < 0x7F800000 ? ue8m0_at_least(__uint_as_float(largest) * (1.0f / E4m3::LARGEST)) : 0xFF;
}

// Magnitudes order as their bits do, and this way a NaN wins.
template <class Value>
DEVICE u32 largest_magnitudes(const Chunk<Value>& values, u32 so_far) {
#pragma unroll
  for (u32 word : values.words) so_far = max_u16x2(so_far, word & 0x7FFF7FFF);
  return so_far;
}

// As MXFP8 leaves them. A block is four lanes, and the whole warp must take part. `quantize_chunk`
// gives the same in a third more time, since it also saturates and takes the largest in FP32.
DEVICE Chunk<Bf16> rounded_by_block(const Chunk<Bf16>& values) {
  u32 largest = largest_magnitudes(values, 0);
  largest = max_u16x2(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
  const u32 scale = mxfp8_scale(max_u16x2(largest, __shfl_xor_sync(ALL_LANES, largest, 2)));
  const float factor = decode_ue8m0(u8(254 - scale)), size = decode_ue8m0(scale);
  float rounded[8];
#pragma unroll
  for (u32 i = 0; i < 8; ++i) {
    // The last bit of this shift is the last bit of the value as an E4M3.
    const float value = values[i] * factor;
    const float shift = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7F800000), 0x1p-6f) * 0x1.8p20f;
    rounded[i] = (value + shift - shift) * size;
  }
  return Chunk<Bf16>::of(rounded);
}

// `cast/fp8.cuh` leaves 16 columns of weights in the order 0, 8, 1, 9, ..., so two lanes interleave
// their codes. The even one gets the first half. The whole warp must take part.
template <class Scaled>
DEVICE uint2 interleaved_codes(Scaled scaled) {
  auto pair = [&](u32 i) { return u32(round_to_e4m3x2(scaled(i), scaled(i + 1))); };
  const u32 front = pair(0) | pair(2) << 16, back = pair(4) | pair(6) << 16;
  const bool is_odd = lane_index() % 2;
  const u32 others = __shfl_xor_sync(ALL_LANES, is_odd ? front : back, 1);
  const u32 of_even = is_odd ? others : front, of_odd = is_odd ? back : others;
  return {permute_bytes(of_even, of_odd, 0x5140), permute_bytes(of_even, of_odd, 0x7362)};
}

// Stores the codes of a row, and returns their scale. In each pass a thread has the chunk
// `TEAM_THREADS * pass + thread`, so that a warp's loads use whole sectors. A warp's codes may be
// stored over any of its values of the same pass.
template <class C, u32 WIDTH, bool ROUNDS_BY_BLOCK, class Load, class Target>
DEVICE float under_a_power_of_two(Load load, Target target) {
  constexpr u32 CHUNKS = WIDTH / 8, PASSES = ceil_div(CHUNKS, C::TEAM_THREADS);
  // Larger teams are in the sort's kernel, whose threads have 64 registers.
  constexpr u32 HELD = PASSES <= (Team<C>::WARPS == 1 ? 16 : 8) ? PASSES : 8;
  auto exists = [](u32 pass) { return C::TEAM_THREADS * pass + Team<C>::thread() < CHUNKS; };
  Chunk<Bf16> held[HELD];
  auto hold = [&](u32 first) {
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) held[i] = exists(first + i) ? load(first + i) : Chunk<Bf16>{};
    if constexpr (ROUNDS_BY_BLOCK) {
#pragma unroll
      for (Chunk<Bf16>& values : held) values = rounded_by_block(values);
    }
  };

  u32 largest = 0;
#pragma unroll 1
  for (u32 first = 0; first < PASSES; first += HELD) {
    hold(first);
#pragma unroll
    for (const Chunk<Bf16>& values : held) largest = largest_magnitudes(values, largest);
  }
  const u32 scale = Team<C>::largest(mxfp8_scale(largest));
  const float factor = decode_ue8m0(u8(254 - scale));

#pragma unroll 1
  for (u32 first = 0; first < PASSES; first += HELD) {
    if constexpr (HELD < PASSES) hold(first);  // a long row is read again, from L2
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      const uint2 codes = interleaved_codes([&](u32 index) { return held[i][index] * factor; });
      if (exists(first + i)) *target(first + i) = codes;
    }
  }
  return decode_ue8m0(scale);
}

// The same under the scales of `Fp8Quantizer`. Those of groups go to `scale_target(pass)`, and the row's is then 1.
template <class C, u32 WIDTH, class Load, class Target, class ScaleTarget>
DEVICE float under_fp32_scales(float encode_scale, Load load, Target target, ScaleTarget scale_target) {
  using Quantizer = typename C::Quantizer;
  constexpr u32 CHUNKS = WIDTH / 8, PASSES = ceil_div(CHUNKS, C::TEAM_THREADS), IN_FLIGHT = least(PASSES, 4);
  auto exists = [](u32 pass) { return C::TEAM_THREADS * pass + Team<C>::thread() < CHUNKS; };
  const float outer = outer_scale<C, WIDTH>(encode_scale, [&](u32 chunk) { return load(chunk / C::TEAM_THREADS); });
  float row_scale = 1.0f;
#pragma unroll 1
  for (u32 first = 0; first < PASSES; first += IN_FLIGHT) {
    ValueChunk<C> held[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) held[i] = exists(first + i) ? load(first + i) : ValueChunk<C>{};
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      float values[8];
      unpack(held[i], values);
      const Quantizer own(values, outer);
      const uint2 codes = interleaved_codes([&](u32 index) { return own.scaled(values[index]); });
      if (exists(first + i)) *target(first + i) = codes;
      if (Quantizer::SPANS_GROUPS && exists(first + i) && lane_index() % (Quantizer::GROUP / 8) == 0) *scale_target(first + i) = own.scale;
      if (Quantizer::SPANS_ROW) row_scale = own.scale;
    }
  }
  return row_scale;
}

// Stores the codes of a row as its layer's activations are, and returns what they all are multiplied by.
template <class C, u32 WIDTH, bool ROUNDS_BY_BLOCK, class Load, class Target, class ScaleTarget>
DEVICE float quantize_row_to_fp8(float encode_scale, Load load, Target target, ScaleTarget scale_target) {
  if constexpr (C::Quantizer::HAS_FP32_SCALES) {
    return under_fp32_scales<C, WIDTH>(encode_scale, load, target, scale_target);
  } else {
    return under_a_power_of_two<C, WIDTH, ROUNDS_BY_BLOCK>(load, target);
  }
}

// Quantizes a row of activations for an FP8 main loop. A team takes a row.
//
// Those loops have no scales per 32, so a row of MXFP8 gets one power of two: the largest of its
// scales. A value that is a normal E4M3 under that is the same as in MXFP8.
#pragma once
#include "cast/small_floats.cuh"
#include "quantize/row.cuh"
#include "values.cuh"

DEVICE u32 mxfp8_scale(float largest) { return __float_as_uint(largest) < 0x7F800000 ? ue8m0_at_least(largest * (1.0f / E4m3::LARGEST)) : 0xFF; }

DEVICE u32 larger_half(u32 magnitudes) { return max(magnitudes & 0xFFFF, magnitudes >> 16); }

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
  const u32 scale = mxfp8_scale(low_half(larger_half(max_u16x2(largest, __shfl_xor_sync(ALL_LANES, largest, 2)))));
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

// Four of the 16 codes of two chunks, in the order that `cast/fp8.cuh` leaves the weights in: 0, 8, 1, 9, ...
// `front` and `back` have four of each chunk's, of which this takes the first or the second two.
DEVICE u32 interleaved(u32 front, u32 back, u32 pair) { return permute_bytes(front, back, pair ? 0x7362 : 0x5140); }

// The codes of four values, from `first` on.
template <class Quantizer, class Values>
DEVICE u32 four_codes(const Quantizer& own, const Values& values, u32 first) {
  auto pair = [&](u32 i) { return u32(round_to_e4m3x2(own.scaled(values[first + i]), own.scaled(values[first + i + 1]))); };
  return pair(0) | pair(2) << 16;
}

// Two lanes trade their codes, and the even one gets the first half. The whole warp must take part.
template <class Quantizer, class Values>
DEVICE uint2 codes_of_lane(const Quantizer& own, const Values& values) {
  const u32 front = four_codes(own, values, 0), back = four_codes(own, values, 4);
  const bool is_odd = lane_index() % 2;
  const u32 others = __shfl_xor_sync(ALL_LANES, is_odd ? front : back, 1);
  const u32 of_even = is_odd ? others : front, of_odd = is_odd ? back : others;
  return {interleaved(of_even, of_odd, 0), interleaved(of_even, of_odd, 1)};
}

// A row of MXFP8 under the largest of its scales.
struct PowerOfTwoQuantizer {
  float scale, factor;

  DEVICE PowerOfTwoQuantizer(const float (&)[8], float largest) {
    const u32 byte = mxfp8_scale(largest);
    scale = decode_ue8m0(byte), factor = decode_ue8m0(u8(254 - byte));
  }

  DEVICE float scaled(float value) const { return value * factor; }
};

// Stores the codes of a row as its layer's activations are, and returns what they all are multiplied
// by. The scales of groups go to `scale_target(pass)`.
//
// In each pass a thread has the chunk `TEAM_THREADS * pass + thread`, so that a warp's loads use whole
// sectors. A warp's codes may be stored over any of its values of the same pass.
template <class C, u32 WIDTH, u32 ROTATION, bool ROUNDS_BY_BLOCK, class Load, class Target, class ScaleTarget>
DEVICE float quantize_row_to_fp8(float encode_scale, Load load, Target target, ScaleTarget scale_target) {
  constexpr bool IS_MXFP8 = !C::Quantizer::HAS_FP32_SCALES, SPANS_ROW = IS_MXFP8 || C::Quantizer::SPANS_ROW;
  constexpr u32 CHUNKS = WIDTH / 8, PASSES = ceil_div(CHUNKS, C::TEAM_THREADS);
  // Larger teams are in the sort's kernel, whose threads have 64 registers.
  constexpr u32 HELD = !SPANS_ROW ? least(PASSES, 4) : PASSES <= (Team<C>::WARPS == 1 ? 16 : 8) ? PASSES : 8;
  auto exists = [](u32 pass) { return C::TEAM_THREADS * pass + Team<C>::thread() < CHUNKS; };
  ValueChunk<C> held[HELD];
  auto hold = [&](u32 first) {
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) held[i] = exists(first + i) ? load(first + i) : ValueChunk<C>{};
#pragma unroll
    for (ValueChunk<C>& values : held) values = rotated<ROTATION>(values);
    if constexpr (IS_MXFP8 && ROUNDS_BY_BLOCK) {
#pragma unroll
      for (Chunk<Bf16>& values : held) values = rounded_by_block(values);
    }
  };

  float outer = encode_scale, row_scale = 1.0f;
  if constexpr (SPANS_ROW) {
    u32 magnitudes = 0;
#pragma unroll 1
    for (u32 first = 0; first < PASSES; first += HELD) {
      hold(first);
#pragma unroll
      for (const ValueChunk<C>& values : held) magnitudes = largest_magnitudes(values, magnitudes);
    }
    outer = C::Value::low_value(Team<C>::largest(larger_half(magnitudes)));
  }

#pragma unroll 1
  for (u32 first = 0; first < PASSES; first += HELD) {
    if constexpr (!SPANS_ROW || HELD < PASSES) hold(first);  // a long row is read again, from L2
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      float values[8];
      unpack(held[i], values);
      const Choose<IS_MXFP8, PowerOfTwoQuantizer, typename C::Quantizer> own(values, outer);
      const uint2 codes = codes_of_lane(own, values);
      if (exists(first + i)) *target(first + i) = codes;
      if constexpr (SPANS_ROW) {
        row_scale = own.scale;
      } else if (own.SPANS_GROUPS && exists(first + i) && lane_index() % (own.GROUP / 8) == 0) {
        *scale_target(first + i) = own.scale;
      }
    }
  }
  return row_scale;
}

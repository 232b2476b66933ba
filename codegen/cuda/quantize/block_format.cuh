// Quantizes activations to NVFP4, MXFP8 and MXFP4, and reads them back. It knows nothing of a layer.
//
// A lane holds 8 consecutive values of a row, so a block is 2 or 4 neighbouring lanes. Arithmetic is
// IEEE FP32, and rounding is to the nearest even code and saturates. A block that holds a NaN or an
// infinity gets a NaN scale, which no product can hide.
#pragma once
#include "ptx/arithmetic.cuh"
#include "cast/small_floats.cuh"

enum class BlockFormat : u32 { NvFp4, MxFp8, MxFp4 };
enum class ScaleLayout : u32 { Linear, Swizzled128x4, Swizzled8x4 };

// `stride` is the bytes from one row to the next, or in a swizzled layout the padded scales of a row.
DEVICE u64 scale_offset(ScaleLayout layout, u32 row, u32 column, u32 stride) {
  if (layout == ScaleLayout::Swizzled128x4) {
    return u64(row / 128 * 128) * stride + column / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4;
  }
  if (layout == ScaleLayout::Swizzled8x4) return u64(row / 8 * 8) * stride + column / 4 * 32 + row % 8 * 4 + column % 4;
  return u64(row) * stride + column;
}

// IEEE's 1 / x for 2^-125 < x < 2^125. These are the steps that ptxas takes there, without its
// subroutine for other values: any call serialises a kernel's wgmmas.
DEVICE float nearest_reciprocal(float x) {
  const float estimate = approximate_reciprocal(x);
  return fmaf(estimate, fmaf(-x, estimate, 1.0f), estimate);
}

// The bits of the largest magnitude in so many neighbouring lanes. Magnitudes order as their bits do,
// and this way a NaN wins.
template <u32 LANES>
DEVICE u32 largest_in_lanes(const float (&values)[8]) {
  u32 largest = 0;
#pragma unroll
  for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
#pragma unroll
  for (u32 flip = 1; flip < LANES; flip *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, flip));
  return largest;
}

// In the place of a quantizer, where a layer only rotates or decodes.
struct Unquantized {
  static constexpr bool SPANS_ROW = false;
  DEVICE static void round(float (&)[8], float) {}
};

// One lane's 8 values, and the scale of their block.
template <BlockFormat FORMAT>
struct Quantized {
  using Element = Choose<FORMAT == BlockFormat::MxFp8, E4m3, E2m1>;
  static constexpr bool IS_NVFP4 = FORMAT == BlockFormat::NvFp4, SPANS_ROW = false, HAS_FP32_SCALES = false;
  static constexpr u32 BLOCK = IS_NVFP4 ? 16 : 32, BLOCK_LANES = BLOCK / 8;
  static constexpr u32 BYTES = Element::BITS, WORDS = BYTES / 4;
  static constexpr u32 NAN_SCALE = IS_NVFP4 ? 0x7F : 0xFF;

  u32 codes[WORDS];  // as memory holds them: the first value is in the lowest bits
  u32 scale;

  // The whole warp must take part; lanes past the end of a row bring zeros. `encode_scale` is
  // NVFP4's G, the reciprocal of ModelOpt's input scale.
  DEVICE static u32 scale_of(const float (&values)[8], float encode_scale) {
    const u32 largest = largest_in_lanes<BLOCK_LANES>(values);
    const float ideal = __uint_as_float(largest) * (1.0f / Element::LARGEST);
    return largest >= 0x7F800000 ? NAN_SCALE : IS_NVFP4 ? E4m3::encode(encode_scale * ideal) : ue8m0_at_least(ideal);
  }

  DEVICE static float value_of(u32 scale) { return IS_NVFP4 ? E4m3::decode(scale) : decode_ue8m0(scale); }

  // What multiplies a value before it is rounded to a code.
  DEVICE static float factor_of(u32 scale, float encode_scale) {
    if constexpr (!IS_NVFP4) return decode_ue8m0(u8(254 - scale));
    return scale == 0 ? 0.0f : nearest_reciprocal(value_of(scale) * nearest_reciprocal(encode_scale));
  }

  DEVICE static Quantized of(const float (&values)[8], float encode_scale) {
    Quantized result = {{}, scale_of(values, encode_scale)};
    if (result.scale == NAN_SCALE) return result;
    const float factor = factor_of(result.scale, encode_scale);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) result.codes[i * Element::BITS / 32] |= Element::encode(values[i] * factor) << i * Element::BITS % 32;
    return result;
  }

  // Each code times the block's scale. For NVFP4 that is still G times the value.
  DEVICE void decode(float (&values)[8]) const {
#pragma unroll
    for (u32 i = 0; i < 8; ++i) values[i] = Element::decode(codes[i * Element::BITS / 32] >> i * Element::BITS % 32) * value_of(scale);
  }

  // The same as `of` and then `decode`.
  DEVICE static void round(float (&values)[8], float encode_scale) {
    const u32 scale = scale_of(values, encode_scale);
    const float factor = factor_of(scale, encode_scale);
#pragma unroll
    for (float& value : values) value = Element::round(value * factor) * value_of(scale);
  }

  // `row` is aligned to 8 bytes, and this lane has its values from 8 * `chunk` on.
  DEVICE void store_codes(u8* row, u32 chunk) const {
    if constexpr (WORDS == 1) {
      reinterpret_cast<u32*>(row)[chunk] = codes[0];
    } else {
      reinterpret_cast<uint2*>(row)[chunk] = {codes[0], codes[1]};
    }
  }
};

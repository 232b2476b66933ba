// Quantizes activations to E4M3 under FP32 scales. It knows nothing of a layer.
//
// A lane holds 8 consecutive values of a row. A NaN or an infinity makes NaNs of all that share its scale.
#pragma once
#include "quantize/block_format.cuh"

enum class Fp8Span : u32 { Group, Row, Layer };

// IEEE's x / y, given the nearest reciprocal of y.
DEVICE float nearest_quotient(float x, float y, float reciprocal) {
  const float estimate = x * reciprocal;
  return fmaf(fmaf(-estimate, y, x), reciprocal, estimate);
}

template <Fp8Span SPAN>
class Fp8Quantizer {
 public:
  static constexpr u32 GROUP = 128;
  static constexpr bool HAS_FP32_SCALES = true, SPANS_GROUPS = SPAN == Fp8Span::Group;
  static constexpr bool SPANS_ROW = SPAN == Fp8Span::Row, IS_CALIBRATED = SPAN == Fp8Span::Layer;

  // What a code is worth. The reciprocal of a calibrated scale is part of the GEMM's multipliers.
  float scale = 1.0f;

  // From the largest magnitude that shares the scale, or the reciprocal of the calibrated scale.
  DEVICE explicit Fp8Quantizer(float extent) : reciprocal(extent) {
    if constexpr (!IS_CALIBRATED) {
      scale = nearest_quotient(max_or_nan(extent, 1e-10f), E4m3::LARGEST, 1.0f / E4m3::LARGEST);
      reciprocal = nearest_reciprocal(scale);
    }
  }

  // `outer` is that extent, unless a lane can tell it from its neighbours. The whole warp must take part.
  DEVICE Fp8Quantizer(const float (&values)[8], float outer)
      : Fp8Quantizer(SPANS_GROUPS ? __uint_as_float(largest_in_lanes<GROUP / 8>(values)) : outer) {}

  // What is rounded to a code. An infinity becomes a NaN, and so does not saturate.
  DEVICE float scaled(float value) const { return IS_CALIBRATED ? fmaf(value, reciprocal, value - value) : nearest_quotient(value, scale, reciprocal); }

  // Replaces each value by its code times the scale.
  DEVICE static void round(float (&values)[8], float outer) {
    const Fp8Quantizer own(values, outer);
#pragma unroll
    for (float& value : values) value = E4m3::round(own.scaled(value)) * (IS_CALIBRATED ? value - value + 1.0f : own.scale);
  }

 private:
  float reciprocal;
};

// What turns an expert's sums into the values that a GEMM stores.
#pragma once
#include "packed.cuh"

// For rows g and g + 8.
template <class Matrix>
struct RowConstants {
  Pair biases = 0;
  bf16x2 factors = 0;  // see `lift_rows.cuh`

  DEVICE void load(const u8* packed, u32 expert, u32 pair, bool with_biases = true) {
    const u8* at = packed + pair_offset<Matrix>(expert, pair);
    if (HAS_BIAS && with_biases) biases = load_constant(at + Matrix::BIASES_AT);
    if (LIFTS_ROWS) factors = load_constant(at + Matrix::ROW_FACTORS_AT);
  }
};

template <class Matrix>
struct ExpertConstants {
  float multipliers[2];
  float parameters[EPILOGUE_PARAMETERS + 1];  // an array cannot be empty

  DEVICE void load(const u8* packed, u32 expert) {
    auto field = [&](u32 index) { return __uint_as_float(load_constant(packed + record_offset(expert, index))); };
    multipliers[0] = field(Matrix::PROJECTION);
    multipliers[1] = Matrix::GATED ? field(Matrix::PROJECTION + 1) : multipliers[0];
    if constexpr (Matrix::IS_FIRST) {
#pragma unroll
      for (int i = 0; i < EPILOGUE_PARAMETERS; ++i) parameters[i] = field(FIRST_PARAMETER_FIELD + i);
    }
  }

  DEVICE float true_value(float sum, u32 half, const RowConstants<Matrix>& rows) const {
    const float multiplier = LIFTS_ROWS ? multipliers[half] * (half ? high_half(rows.factors) : low_half(rows.factors)) : multipliers[half];
    if constexpr (!HAS_BIAS) return sum * multiplier;
    return fmaf(sum, multiplier, half ? high_value(rows.biases) : low_value(rows.biases));
  }

  // What a GEMM stores for row g + 8 * half, given the true values of its pair.
  DEVICE float output(u32 pair, u32 half, float low, float high) const {
    const float own = half ? high : low;
    if constexpr (Matrix::IS_LAST) return own;
    // Padding is a factor in the second GEMM, so it must be finite whatever the epilogue makes of 0.
    if (INTERMEDIATE % UNIT_COLUMNS != 0 && channel_of<Matrix>(pair, half) >= INTERMEDIATE) return 0.0f;
    return Matrix::GATED ? epilogue(low, high, parameters) : epilogue(0.0f, own, parameters);
  }
};

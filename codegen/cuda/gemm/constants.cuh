// What turns an expert's sums into the values that a GEMM stores.
#pragma once
#include "call.cuh"
#include "pack/packed.cuh"

// For rows g and g + 8.
template <class C>
struct RowConstants {
  Pair biases = 0;
  bf16x2 factors = 0;  // see `pack/lift_rows.cuh`

  DEVICE void load(const Call<C>& call, u32 expert, u32 pair, bool with_biases = true) {
    const u8* at = call.packed + pair_offset<C>(expert, pair);
    if (C::HAS_BIAS && with_biases) biases = load_constant(at + C::BIASES_AT);
    if (C::LIFTS_ROWS) factors = load_constant(at + C::ROW_FACTORS_AT);
  }
};

template <class C>
struct ExpertConstants {
  float multipliers[2];
  float parameters[C::EPILOGUE_PARAMETERS + 1];  // an array cannot be empty

  DEVICE void load(const Call<C>& call, u32 expert) {
    if constexpr (C::BORROWS_WEIGHTS) {
      multipliers[0] = multipliers[1] = C::Weights::Fragment::SHORTFALL;
#pragma unroll
      for (int i = 0; C::IS_FIRST && i < C::EPILOGUE_PARAMETERS; ++i) parameters[i] = load_produced(borrowed_by(call).parameters[i] + expert);
    } else {
      load_record(call, expert);
    }
  }

  DEVICE void load_record(const Call<C>& call, u32 expert) {
    auto field = [&](u32 index) { return __uint_as_float(load_constant(call.packed + record_offset<C>(expert, index))); };
    multipliers[0] = field(C::PROJECTION);
    multipliers[1] = C::GATED ? field(C::PROJECTION + 1) : multipliers[0];
    if constexpr (C::IS_FIRST) {
#pragma unroll
      for (int i = 0; i < C::EPILOGUE_PARAMETERS; ++i) parameters[i] = field(C::FIRST_PARAMETER_FIELD + i);
    }
  }

  DEVICE float true_value(float sum, u32 half, const RowConstants<C>& rows) const {
    float multiplier = multipliers[half];
    if constexpr (C::LIFTS_ROWS) multiplier *= half ? high_half(rows.factors) : low_half(rows.factors);
    if constexpr (!C::HAS_BIAS) return sum * multiplier;
    return fmaf(sum, multiplier, half ? C::Value::high_value(rows.biases) : C::Value::low_value(rows.biases));
  }

  // What a GEMM stores for row g + 8 * half, given the true values of its pair.
  DEVICE float output(u32 pair, u32 half, float low, float high) const {
    const float own = half ? high : low;
    // Padding is a factor in the second GEMM, so it must be finite whatever the epilogue makes of 0.
    if (!C::IS_LAST && C::INTERMEDIATE != C::LastMatrix::UNITS * UNIT_COLUMNS && channel_of<C>(pair, half) >= C::INTERMEDIATE) return 0.0f;
    if constexpr (C::IS_LAST) {
      return own;
    } else if constexpr (C::GATED) {
      return C::epilogue(low, high, parameters);
    } else {
      return C::epilogue(own, parameters);
    }
  }
};

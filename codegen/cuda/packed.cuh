// Reads the packed weights; `codegen/src/packing.rs` describes their layout.
#pragma once
#include "layer.cuh"

constexpr u32 SLAB_ROWS = 64;
constexpr u32 STRIP_ROWS = 16;
constexpr u32 STRIPS_PER_SLAB = SLAB_ROWS / STRIP_ROWS;
constexpr u32 UNIT_COLUMNS = 64;
constexpr u32 SLICES_PER_UNIT = 4;
constexpr u32 STRIP_CODE_BYTES = STRIP_ROWS * UNIT_COLUMNS / 2;
constexpr u32 UNIT_CODE_BYTES = STRIPS_PER_SLAB * STRIP_CODE_BYTES;

template <class Matrix>
constexpr u32 STRIP_SCALE_BYTES = 8 * Matrix::SCALE_WORDS * 4;
template <class Matrix>
constexpr u32 UNIT_BYTES = UNIT_CODE_BYTES + STRIPS_PER_SLAB * STRIP_SCALE_BYTES<Matrix>;

template <class Matrix>
DEVICE u64 slab_offset(u32 expert, u32 slab) {
  return Matrix::UNITS_AT + u64(expert * Matrix::SLABS + slab) * (Matrix::UNITS * UNIT_BYTES<Matrix>);
}

// A pair is rows g and g + 8 of a strip, numbered 8 * strip + g through the whole matrix.
template <class Matrix>
DEVICE u64 bias_offset(u32 expert, u32 pair) {
  return Matrix::BIASES_AT + (u64(expert) * Matrix::SLABS * (SLAB_ROWS / 2) + pair) * sizeof(bf16x2);
}

DEVICE u64 record_offset(u32 expert, u32 field) { return RECORDS_AT + (expert * RECORD_FIELDS + field) * sizeof(float); }

// The output channel of row g + 8 * half. A gated pair is one channel's gate and up.
template <class Matrix>
DEVICE u32 channel_of(u32 pair, u32 half) {
  return Matrix::GATED ? pair : pair / 8 * STRIP_ROWS + pair % 8 + 8 * half;
}

// One lane's share of a strip's unit: four slices of 16 x 16 weights, and their scales.
template <class Matrix>
struct Fragment {
  u32 codes[SLICES_PER_UNIT];
  u32 scales[Matrix::SCALE_WORDS];

  DEVICE void load(SharedAddress strip_codes, SharedAddress strip_scales) {
    load_shared(codes, strip_codes + lane_index() * sizeof(codes));
    load_shared(scales, strip_scales + lane_index() / 4 * sizeof(scales));
  }

  DEVICE void cast(int slice, bf16x2 (&a)[4]) const {
    Matrix::cast(codes[slice], Matrix::scale_pair(scales, slice), a);
  }
};

// What turns one expert's sums into true values, and the parameters of its epilogue.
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

  DEVICE float true_value(float sum, u32 half, bf16x2 biases) const {
    if constexpr (!HAS_BIAS) return sum * multipliers[half];
    return fmaf(sum, multipliers[half], half ? high_half(biases) : low_half(biases));
  }

  // What a GEMM stores for row g + 8 * half, given the true values of its pair.
  DEVICE float output(u32 pair, u32 half, float low, float high) const {
    const float own = half ? high : low;
    if constexpr (!Matrix::IS_FIRST) return own;
    // Padding is a factor in the second GEMM, so it must be finite whatever the epilogue makes of 0.
    if (INTERMEDIATE % UNIT_COLUMNS != 0 && channel_of<Matrix>(pair, half) >= INTERMEDIATE) return 0.0f;
    return Matrix::GATED ? epilogue(low, high, parameters) : epilogue(0.0f, own, parameters);
  }
};

template <class Matrix>
DEVICE bf16x2 load_biases(const u8* packed, u32 expert, u32 pair) {
  return HAS_BIAS ? load_constant(packed + bias_offset<Matrix>(expert, pair)) : 0;
}

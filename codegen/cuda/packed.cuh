// Reads the packed weights; `codegen/src/packing.rs` describes their layout.
#pragma once
#include "layer.cuh"

constexpr u32 SLAB_ROWS = 64;
constexpr u32 STRIP_ROWS = 16;
constexpr u32 STRIPS_PER_SLAB = SLAB_ROWS / STRIP_ROWS;
constexpr u32 UNIT_COLUMNS = 64;
constexpr u32 SLICES_PER_UNIT = 4;

template <class Matrix>
constexpr u32 STRIP_CODE_BYTES = STRIP_ROWS * UNIT_COLUMNS * Matrix::CODE_BITS / 8;
template <class Matrix>
constexpr u32 UNIT_CODE_BYTES = STRIPS_PER_SLAB * STRIP_CODE_BYTES<Matrix>;
template <class Matrix>
constexpr u32 STRIP_SCALE_BYTES = 8 * Matrix::SCALE_WORDS * 4;
template <class Matrix>
constexpr u32 UNIT_BYTES = UNIT_CODE_BYTES<Matrix> + STRIPS_PER_SLAB * STRIP_SCALE_BYTES<Matrix>;

template <class Matrix>
DEVICE u64 slab_offset(u32 expert, u32 slab) {
  return Matrix::UNITS_AT + u64(expert * Matrix::SLABS + slab) * (Matrix::UNITS * UNIT_BYTES<Matrix>);
}

// A pair of rows is rows g and g + 8 of a strip, numbered 8 * strip + g through the whole matrix.
template <class Matrix>
DEVICE u64 bias_offset(u32 expert, u32 pair) {
  return Matrix::BIASES_AT + (u64(expert) * Matrix::SLABS * (SLAB_ROWS / 2) + pair) * sizeof(Pair);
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

  DEVICE void cast(int slice, Pair (&a)[4]) const {
    Matrix::cast(codes[slice], Matrix::scale_pair(scales, slice), a);
  }
};

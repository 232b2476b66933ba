// Rewrites the host's tensors into the packed layout, once. A first step finds each matrix's
// largest scale, which the others are stored relative to; see `codegen/src/cast.rs`.
#pragma once
#include "packed.cuh"

static_assert(THREADS == STRIPS_PER_SLAB * 32, "a block packs one unit at a time");

enum class PackStep : u32 { ScanGateUp, ScanDown, PackGateUp, PackDown, CopyParameter };
enum class Fault : u32 { None, ScaleOutOfRange, GlobalScaleNotFinite, ScaleNotFinite };

// The tensors of one projection, from expert `first_expert` on. `PackArguments` in Rust mirrors these.
struct HostTensors {
  const u8* weights;
  const u8* scales;
  const bf16* biases;
  const float* global_scales;  // or the parameter to copy
  u64 global_scale_stride;
};

struct PackCall {
  u8* packed;
  HostTensors halves[2];  // of rows g and of rows g + 8: the gate and the up, or one projection twice
  u32 first_expert;
  u32 experts;
  PackStep step;
  u32 parameter;
};

DEVICE void report(const PackCall& call, Fault fault, u32 projection, u32 expert) {
  atomicMax(reinterpret_cast<u32*>(call.packed + STATUS_AT), u32(fault) << 24 | projection << 16 | expert);
}

DEVICE u32 exponent_field(float value) { return __float_as_uint(value) >> 23 & 0xFF; }

// One projection of one expert, as the host stores it.
template <class Matrix>
struct HostMatrix {
  const PackCall& call;
  u32 index;  // among the experts of this call
  u32 half;

  DEVICE const HostTensors& tensors() const { return call.halves[half]; }
  DEVICE u32 expert() const { return call.first_expert + index; }
  DEVICE u32 projection() const { return Matrix::PROJECTION + (Matrix::GATED ? half : 0); }
  DEVICE u32 tensor_row(u32 row) const { return Matrix::first_row(half) + row * Matrix::ROW_STEP; }
  DEVICE u64 flat_row(u32 row) const { return u64(index) * Matrix::TENSOR_ROWS + tensor_row(row); }

  DEVICE float scale(u32 row, u32 block) const {
    const u64 at = index * Matrix::SCALES_PER_EXPERT + Matrix::scale_offset(tensor_row(row), block);
    return Matrix::decode_scale(tensors().scales, at);
  }

  // The 16 nibbles of a row's slice.
  DEVICE u64 slice(u32 row, u32 column) const {
    return *reinterpret_cast<const u64*>(tensors().weights + (flat_row(row) * Matrix::COLUMNS + column) / 2);
  }

  DEVICE u32* largest_exponent() const {
    return reinterpret_cast<u32*>(call.packed + LARGEST_EXPONENTS_AT) + expert() * FIRST_PARAMETER_FIELD + projection();
  }

  // The power of two that lifts the largest scale to the top of BF16's range.
  DEVICE int lift() const { return 254 - max(Matrix::LEAST_LARGEST_EXPONENT, *largest_exponent()); }
};

template <class Matrix>
DEVICE void scan_scales(const PackCall& call) {
  constexpr u32 HALVES = Matrix::GATED ? 2 : 1, BLOCKS = Matrix::COLUMNS / Matrix::BLOCK;
  constexpr u32 JOBS_PER_MATRIX = ceil_div(Matrix::ROWS, STRIP_ROWS);
  for (u32 job = blockIdx.x; job < call.experts * HALVES * JOBS_PER_MATRIX; job += gridDim.x) {
    const HostMatrix<Matrix> matrix = {call, job / JOBS_PER_MATRIX / HALVES, job / JOBS_PER_MATRIX % HALVES};
    const u32 first_row = job % JOBS_PER_MATRIX * STRIP_ROWS;
    u32 largest = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < STRIP_ROWS * BLOCKS; i += THREADS) {
      largest = max(largest, exponent_field(matrix.scale(first_row + i / BLOCKS, i % BLOCKS)));
    }
    largest = __reduce_max_sync(ALL_LANES, largest);
    if (lane_index() != 0) continue;
    if (largest == 0xFF) report(call, Fault::ScaleNotFinite, matrix.projection(), matrix.expert());
    atomicMax(matrix.largest_exponent(), largest);
  }
}

// The factor that undoes the lift and applies the global scale.
template <class Matrix>
DEVICE void write_multiplier(const HostMatrix<Matrix>& matrix) {
  float global = 1.0f;
  if constexpr (Matrix::HAS_GLOBAL_SCALE) {
    const float stored = matrix.tensors().global_scales[matrix.index * matrix.tensors().global_scale_stride];
    global = Matrix::GLOBAL_SCALE_DIVIDES ? 1.0f / stored : stored;
    if (!isfinite(stored) || !isfinite(global)) {
      report(matrix.call, Fault::GlobalScaleNotFinite, matrix.projection(), matrix.expert());
    }
  }
  const float multiplier = scalbnf(global, Matrix::code_exponent(0) - matrix.lift());
  if (!isfinite(multiplier)) report(matrix.call, Fault::ScaleOutOfRange, matrix.projection(), matrix.expert());
  *reinterpret_cast<float*>(matrix.call.packed + record_offset(matrix.expert(), matrix.projection())) = multiplier;
}

// Adds this lane's part of one row to its fragment. Padding gets zero scales and zero weights.
template <class Matrix>
DEVICE void pack_row(const HostMatrix<Matrix>& matrix, u32 row, u32 unit, Fragment<Matrix>& fragment) {
  constexpr u64 EVERY_NIBBLE = 0x1111111111111111;
  constexpr u64 ZEROS = Matrix::ZERO_CODE * EVERY_NIBBLE;
  const int lift = matrix.lift();
#pragma unroll
  for (u32 slice = 0; slice < SLICES_PER_UNIT; ++slice) {
    const u32 column = unit * UNIT_COLUMNS + slice * 16;
    const bool is_padding = row >= Matrix::ROWS || column >= Matrix::COLUMNS;
    float scale = is_padding ? 0.0f : matrix.scale(row, column / Matrix::BLOCK);
    u64 nibbles = scale == 0.0f ? ZEROS : matrix.slice(row, column) ^ Matrix::CODE_FLIP * EVERY_NIBBLE;
    if (Matrix::SIGN_BIT != 0 && scale < 0.0f) nibbles ^= Matrix::SIGN_BIT * EVERY_NIBBLE, scale = -scale;

    // Far enough below the largest scale, products would underflow. That may happen only to
    // weights too small to matter.
    const bool has_weights = (nibbles & ~(Matrix::SIGN_BIT * EVERY_NIBBLE)) != ZEROS;
    const int exponent = exponent_field(scale);
    if (has_weights && exponent + lift < 254 - SCALE_SPREAD_LIMIT && exponent >= 127 + NEGLIGIBLE_SCALE_EXPONENT) {
      report(matrix.call, Fault::ScaleOutOfRange, matrix.projection(), matrix.expert());
    }

    const float lifted = scalbnf(scale, lift + Matrix::code_exponent(matrix.half) - Matrix::code_exponent(0));
    Matrix::put_scale(fragment.scales, slice, (__float_as_uint(lifted) >> 16) << (16 * matrix.half));
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 nibble = nibbles >> 4 * (lane_index() % 4 * 2 + i / 2 * 8 + i % 2) & 0xF;
      fragment.codes[slice] |= Matrix::place(nibble, matrix.half + i / 2 * 2, i % 2);
    }
  }
}

template <class Matrix>
DEVICE void pack_matrix(const PackCall& call) {
  const u64 units = u64(call.experts) * Matrix::SLABS * Matrix::UNITS;
  for (u64 job = blockIdx.x; job < units; job += gridDim.x) {
    const u32 unit = job % Matrix::UNITS, slab = job / Matrix::UNITS % Matrix::SLABS;
    const u32 index = job / Matrix::UNITS / Matrix::SLABS, expert = call.first_expert + index;
    const u32 pair_in_slab = threadIdx.x / 4, pair = slab * (SLAB_ROWS / 2) + pair_in_slab;

    Fragment<Matrix> fragment = {};
    bf16x2 biases = 0;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const HostMatrix<Matrix> matrix = {call, index, half};
      const u32 row = channel_of<Matrix>(pair, half);
      pack_row(matrix, row, unit, fragment);
      if (unit != 0) continue;
      if (HAS_BIAS && row < Matrix::ROWS) biases |= u32(matrix.tensors().biases[matrix.flat_row(row)]) << (16 * half);
      if (slab == 0 && threadIdx.x == 0) write_multiplier(matrix);
    }

    u8* target = call.packed + slab_offset<Matrix>(expert, slab) + unit * UNIT_BYTES<Matrix>;
    reinterpret_cast<uint4*>(target)[threadIdx.x] = {fragment.codes[0], fragment.codes[1], fragment.codes[2], fragment.codes[3]};
    if (threadIdx.x % 4 != 0) continue;
#pragma unroll
    for (u32 i = 0; i < Matrix::SCALE_WORDS; ++i) {
      reinterpret_cast<u32*>(target + UNIT_CODE_BYTES<Matrix>)[pair_in_slab * Matrix::SCALE_WORDS + i] = fragment.scales[i];
    }
    if (HAS_BIAS && unit == 0) *reinterpret_cast<bf16x2*>(call.packed + bias_offset<Matrix>(expert, pair)) = biases;
  }
}

DEVICE void copy_parameter(const PackCall& call) {
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < call.experts; i += gridDim.x * THREADS) {
    const u64 at = record_offset(call.first_expert + i, FIRST_PARAMETER_FIELD + call.parameter);
    *reinterpret_cast<float*>(call.packed + at) = call.halves[0].global_scales[i];
  }
}

DEVICE void pack(const PackCall& call) {
  switch (call.step) {
    case PackStep::ScanGateUp: return scan_scales<HostGateUp>(call);
    case PackStep::ScanDown: return scan_scales<HostDown>(call);
    case PackStep::PackGateUp: return pack_matrix<HostGateUp>(call);
    case PackStep::PackDown: return pack_matrix<HostDown>(call);
    case PackStep::CopyParameter: return copy_parameter(call);
  }
}

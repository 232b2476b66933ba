// The packer's work on scales. A first step finds each matrix's largest, which the others are
// stored relative to; see `codegen/src/cast`.
#pragma once
#include "cast/groups.cuh"
#include "pack/host_matrix.cuh"

constexpr int FP32_BIAS = 127;

DEVICE u32 exponent_field(float value) { return __float_as_uint(value) >> 23 & 0xFF; }

// For each projection of an expert, the exponent field of its largest scale.
template <class Matrix>
DEVICE u32* largest_fields(const PackCall& call, u32 expert) {
  return reinterpret_cast<u32*>(call.packed + Matrix::LARGEST_EXPONENTS_AT) + expert * Matrix::FIRST_PARAMETER_FIELD;
}

template <class Matrix>
DEVICE void forget_scales(const PackCall& call) {
  for (u32 i = threadIdx.x; i < call.experts * Matrix::FIRST_PARAMETER_FIELD; i += PACK_THREADS) {
    largest_fields<Matrix>(call, call.first_expert)[i] = 0;
  }
}

template <class Matrix>
DEVICE void scan_scales(const PackCall& call) {
  constexpr u32 HALVES = Matrix::GATED ? 2 : 1, BLOCKS = HostMatrix<Matrix>::BLOCKS_PER_ROW;
  constexpr u32 JOBS_PER_MATRIX = ceil_div(Matrix::ROWS, STRIP_ROWS);
  for (u32 job = blockIdx.x; job < call.experts * HALVES * JOBS_PER_MATRIX; job += gridDim.x) {
    const HostMatrix<Matrix> matrix = {call, job / JOBS_PER_MATRIX / HALVES, job / JOBS_PER_MATRIX % HALVES};
    const u32 first_row = job % JOBS_PER_MATRIX * STRIP_ROWS;
    u32 largest = 0, zero_points = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < STRIP_ROWS * BLOCKS; i += PACK_THREADS) {
      const HostBlock block = matrix.block(min(first_row + i / BLOCKS, Matrix::ROWS - 1), i % BLOCKS);
      largest = max(largest, exponent_field(block.scale));
      zero_points |= block.zero_point;
      if constexpr (Matrix::HAS_OFFSETS) {
        // An offset counts as the scale of weights that are as large.
        largest = max(largest, max(exponent_field(block.offset), Matrix::CODE_BITS) - Matrix::CODE_BITS);
        if (!isfinite(block.offset)) matrix.report(PackFault::OffsetNotFinite);
      }
    }
    if (zero_points >> Matrix::CODE_BITS) matrix.report(PackFault::ZeroPointTooLarge);
    largest = __reduce_max_sync(ALL_LANES, largest);
    if (lane_index() != 0) continue;
    if (largest == 0xFF) matrix.report(PackFault::ScaleNotFinite);
    atomicMax(largest_fields<Matrix>(call, matrix.expert()) + matrix.projection(), largest);
  }
}

// Takes a scanned matrix's scales to where its cast wants them.
template <class Matrix>
struct Lift {
  const HostMatrix<Matrix>& matrix;
  const int largest_exponent;

  DEVICE explicit Lift(const HostMatrix<Matrix>& matrix)
      : matrix(matrix), largest_exponent(int(max(Matrix::LEAST_LARGEST_FIELD, largest_field())) - FP32_BIAS) {}

  DEVICE u32 largest_field() const { return largest_fields<Matrix>(matrix.call, matrix.expert())[matrix.projection()]; }

  DEVICE float applied_to(float scale) const {
    const int lift = Matrix::stored_exponent(matrix.half) - largest_exponent, shortfall = Matrix::element_shortfall(matrix.half);
    if constexpr (!Matrix::ROUNDS_WEIGHTS) return scalbnf(scale, lift);
    // With no finer steps than its weights have, its product with an integer's offset is exact.
    return scalbnf(low_half(round_to_bf16x2(scalbnf(scale, lift - shortfall), 0.0f)), shortfall);
  }

  DEVICE float applied_to_offset(float offset) const { return scalbnf(offset, Matrix::TOP_EXPONENT - Matrix::SHORTFALL - largest_exponent); }

  // Far enough below the largest scale, products would underflow. In BF16 that may happen only to
  // weights too small to matter.
  DEVICE bool is_too_small(float scale) const {
    const int exponent = int(exponent_field(scale)) - FP32_BIAS;
    return !Matrix::Value::IS_F16 && exponent < largest_exponent - Matrix::SCALE_SPREAD_LIMIT &&
           exponent >= Matrix::NEGLIGIBLE_SCALE_EXPONENT;
  }

  // The factor that undoes the shortfall and the lift, and applies the global scale.
  DEVICE void write_multiplier() const {
    float global = 1.0f;
    if constexpr (Matrix::HAS_GLOBAL_SCALE) {
      const float stored = matrix.tensors().global_scales[matrix.index * matrix.tensors().global_scale_stride];
      global = Matrix::GLOBAL_SCALE_DIVIDES ? 1.0f / stored : stored;
      if (!isfinite(stored) || !isfinite(global)) matrix.report(PackFault::GlobalScaleNotFinite);
    }
    const float multiplier = scalbnf(global, Matrix::SHORTFALL - Matrix::TOP_EXPONENT + largest_exponent);
    if (!isfinite(multiplier)) matrix.report(PackFault::ScaleTooLarge);
    *reinterpret_cast<float*>(matrix.call.packed + record_offset<Matrix>(matrix.expert(), matrix.projection())) = multiplier;
  }
};

// Where an act-order matrix keeps what `cast/groups.cuh` reads.
template <class Matrix>
struct Groups {
  static constexpr u64 INDEX_BYTES = Matrix::UNITS * UNIT_INDEX_BYTES;
  static constexpr u64 STRIP_BYTES = ceil_div(Matrix::UNITS * UNIT_COLUMNS, Matrix::SPAN_COLUMNS) * GROUP_ENTRY_BYTES;
  static constexpr u64 EXPERT_BYTES = INDEX_BYTES + Matrix::SLABS * STRIPS_PER_SLAB * STRIP_BYTES;
};

// A unit has at most four groups' worth of columns, so each of a row's four lanes writes at most
// one entry. The first slab writes the indices.
template <class Matrix>
DEVICE void pack_groups(const Lift<Matrix>& lift, u32 pair, u32 unit, u32* words) {
  const HostMatrix<Matrix>& matrix = lift.matrix;
  constexpr u32 GROUPS = HostMatrix<Matrix>::BLOCKS_PER_ROW;
  u8* start = matrix.call.packed + Matrix::GROUPS_AT + matrix.expert() * Groups<Matrix>::EXPERT_BYTES;
  u8* indices = start + unit * UNIT_INDEX_BYTES;
  u8* entries = start + Groups<Matrix>::INDEX_BYTES + pair / 8 * Groups<Matrix>::STRIP_BYTES;
  words[0] = u32(u64(indices)), words[1] = u32(u64(indices) >> 32);
  words[2] = u32(u64(entries)), words[3] = u32(u64(entries) >> 32);

  const u32 row = channel_of<Matrix>(pair, matrix.half), group = unit * 4 + lane_index() % 4;
  if (group < GROUPS) {
    const HostBlock block = row < Matrix::ROWS ? matrix.block(row, group) : HostBlock{};
    if (lift.is_too_small(block.scale)) matrix.report(PackFault::ScaleTooSmall);
    u32 entry = __float_as_uint(lift.applied_to(block.scale));
    if (Matrix::HAS_ZERO_POINTS) entry = entry >> Matrix::CODE_BITS << Matrix::CODE_BITS | block.zero_point;
    reinterpret_cast<u32*>(entries + group * GROUP_ENTRY_BYTES)[pair % 8 * 2 + matrix.half] = entry;
  }

  if (pair < SLAB_ROWS / 2 && threadIdx.x < UNIT_COLUMNS) {
    const u32 column = unit * UNIT_COLUMNS + threadIdx.x;
    const u32 index = column < Matrix::COLUMNS ? matrix.group(column) : 0;
    if (index >= GROUPS) matrix.report(PackFault::GroupOutOfRange);
    reinterpret_cast<u16*>(indices)[matrix.half * UNIT_COLUMNS + threadIdx.x] = min(index, GROUPS - 1);
  }
}

// Rewrites the host's tensors into the packed layout, once.
#pragma once
#include "cast/small_floats.cuh"
#include "pack/scales.cuh"

// The inverse of `load_set`.
template <int SETS, int WORDS>
DEVICE void store_set(u8* sets, u32 set, const u32* words) {
  if constexpr (WORDS > 0) {
    struct alignas(CHUNK_WORDS<WORDS> * 4) Words {
      u32 words[CHUNK_WORDS<WORDS>];
    } chunk;
#pragma unroll
    for (int i = 0; i < CHUNK_WORDS<WORDS>; ++i) chunk.words[i] = words[i];
    reinterpret_cast<Words*>(sets)[set] = chunk;
    store_set<SETS, WORDS - CHUNK_WORDS<WORDS>>(sets + SETS * sizeof(chunk), set, words + CHUNK_WORDS<WORDS>);
  }
}

// This lane's pair `i` of a slice's codes, in the lowest bits.
template <class Matrix>
DEVICE u32 own_codes(const HostMatrix<Matrix>& matrix, u32 row, u32 column, u32 i) {
  constexpr u32 BITS = Matrix::CODE_BITS;
  const u32 bit = (8 * i + lane_index() % 4 * 2) * BITS;
  const u16* halves = matrix.slice(row, column);
  const u32 next = 8 % BITS == 0 ? 0 : halves[(bit + 2 * BITS - 1) / 16];
  return (next << 16 | halves[bit / 16]) >> bit % 16;
}

// The largest scale of any E4M3 weight but zero in a unit's group of 128 columns. The whole warp must take part.
template <class Matrix>
DEVICE float scale_of_group(const HostMatrix<Matrix>& matrix, u32 row, u32 unit) {
  float largest = 0.0f;
#pragma unroll
  for (u32 slice = 0; slice < 2 * SLICES_PER_UNIT; ++slice) {
    const u32 column = min(unit / 2 * 2 * UNIT_COLUMNS + slice * 16, Matrix::COLUMNS - 16);
    const bool has_weights = (own_codes(matrix, row, column, 0) | own_codes(matrix, row, column, 1)) & 0x7F7F;
    largest = fmaxf(largest, has_weights ? matrix.block(row, column / Matrix::SPAN_COLUMNS).scale : 0.0f);
  }
  for (u32 flip = 1; flip < 4; flip *= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, flip));
  return largest;
}

// Adds this lane's part of one row to its fragment. Padding gets code 0 and adds no scale: its
// weights are finite, and meet zero activations or give results that are dropped.
template <class Matrix>
DEVICE void pack_row(const Lift<Matrix>& lift, u32 row, u32 unit, Fragment<Matrix>& fragment) {
  constexpr u32 BITS = Matrix::CODE_BITS, CODE_MASK = (1 << BITS) - 1, SIGNS = 0x00010001u << (BITS - 1);
  const HostMatrix<Matrix>& matrix = lift.matrix;
  const u32 read_row = min(row, Matrix::ROWS - 1);
  const float of_group = Matrix::REGROUPS ? scale_of_group(matrix, read_row, unit) : 0.0f;
  bool all_finite = true, any_too_small = false;
#pragma unroll
  for (u32 slice = 0; slice < SLICES_PER_UNIT; ++slice) {
    const u32 column = unit * UNIT_COLUMNS + slice * 16;
    const bool is_padding = row >= Matrix::ROWS || column >= Matrix::COLUMNS;
    // Padding loads too, since behind branches each load would wait for the one before it.
    const u32 read_column = min(column, Matrix::COLUMNS - 16);
    const HostBlock stored = Matrix::HAS_GROUP_INDEX ? HostBlock{} : matrix.block(read_row, read_column / Matrix::SPAN_COLUMNS);
    const HostBlock block = is_padding ? HostBlock{} : stored;

    bool has_weights = false;
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 two_codes = own_codes(matrix, read_row, read_column, i) & (is_padding ? 0 : ~0u);
      u32 pair = 0;
#pragma unroll
      for (u32 j = 0; j < 2; ++j) {
        const u32 code = two_codes >> j * BITS & CODE_MASK;
        all_finite &= Matrix::is_finite(code);
        has_weights |= !Matrix::is_zero(code, block.zero_point);
        const bool is_moved = Matrix::REGROUPS && block.scale < of_group;
        pair |= (is_moved ? E4m3::encode(E4m3::decode(code) * (block.scale / of_group)) : code) << 16 * j;
      }
      // A scale that is stored as a byte has no sign, and may have no zero.
      if (Matrix::CODES_TAKE_SCALE_SIGNS) pair = block.scale == 0.0f ? 0 : block.scale < 0.0f ? pair ^ SIGNS : pair;
      Matrix::put_codes(fragment.codes + fragment.first_word(slice), slice, 2 * i + matrix.half, pair);
    }

    any_too_small |= has_weights && lift.is_too_small(block.scale);
    Matrix::put_scale(fragment.scales, slice, matrix.half, lift.applied_to(Matrix::REGROUPS ? of_group : block.scale));
    if constexpr (Matrix::HAS_OFFSETS) {
      Matrix::put_scale(fragment.scales + Matrix::SCALE_WORDS / 2, slice, matrix.half, lift.applied_to_offset(block.offset));
    }
    if constexpr (Matrix::HAS_ZERO_POINTS && !Matrix::HAS_GROUP_INDEX) {
      Matrix::put_zero_point(fragment.scales, slice, matrix.half, block.zero_point);
    }
  }
  if (!all_finite || any_too_small) matrix.report(all_finite ? PackFault::ScaleTooSmall : PackFault::WeightNotFinite);
}

template <class Matrix>
DEVICE void pack_matrix(const PackCall& call) {
  const u64 units = u64(call.experts) * Matrix::SLABS * Matrix::UNITS;
  for (u64 job = blockIdx.x; job < units; job += gridDim.x) {
    const u32 unit = job % Matrix::UNITS, slab = job / Matrix::UNITS % Matrix::SLABS;
    const u32 index = job / Matrix::UNITS / Matrix::SLABS, expert = call.first_expert + index;
    const u32 strip = threadIdx.x / 32, pair = slab * (SLAB_ROWS / 2) + threadIdx.x / 4;

    Fragment<Matrix> fragment = {};
    Pair biases = 0;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const HostMatrix<Matrix> matrix = {call, index, half};
      const Lift<Matrix> lift(matrix);
      const u32 row = channel_of<Matrix>(pair, half);
      pack_row(lift, row, unit, fragment);
      if constexpr (Matrix::HAS_GROUP_INDEX) pack_groups(lift, pair, unit, fragment.scales);
      if (unit != 0) continue;
      if (Matrix::HAS_BIAS && row < Matrix::ROWS) biases |= u32(matrix.bias(row)) << 16 * half;
      if (slab == 0 && threadIdx.x == 0) lift.write_multiplier();
    }

    u8* target = call.packed + slab_offset<Matrix>(expert, slab) + unit * Matrix::UNIT_BYTES;
    u8* codes = target + strip * Matrix::STRIP_CODE_BYTES;
    if constexpr (Matrix::CODE_BITS == 16) {
#pragma unroll
      for (u32 word = 0; word < Fragment<Matrix>::CODE_WORDS; ++word) store_set<32, 1>(codes + block_of_word(word), lane_index(), fragment.codes + word);
    } else {
      store_set<32, Fragment<Matrix>::CODE_WORDS>(codes, lane_index(), fragment.codes);
    }
    if (threadIdx.x % 4 != 0) continue;
    if (pair % 8 < STRIP_SCALE_SETS<Matrix>) {
      u8* scales = target + Matrix::UNIT_SCALES_AT + strip * Matrix::STRIP_SCALE_BYTES;
      store_set<STRIP_SCALE_SETS<Matrix>, Matrix::SCALE_WORDS>(scales, pair % 8, fragment.scales);
    }
    if (Matrix::HAS_BIAS && unit == 0) {
      *reinterpret_cast<Pair*>(call.packed + Matrix::BIASES_AT + pair_offset<Matrix>(expert, pair)) = biases;
    }
  }
}

template <class Matrix>
DEVICE void copy_parameter(const PackCall& call) {
  for (u32 i = blockIdx.x * PACK_THREADS + threadIdx.x; i < call.experts; i += gridDim.x * PACK_THREADS) {
    const u64 at = record_offset<Matrix>(call.first_expert + i, Matrix::FIRST_PARAMETER_FIELD + call.parameter);
    *reinterpret_cast<float*>(call.packed + at) = call.halves[0].global_scales[i];
  }
}

template <class C>
DEVICE void pack(const PackCall& call) {
  static_assert(C::THREADS == PACK_THREADS);
  using HostGateUp = typename C::HostGateUp;
  using HostDown = typename C::HostDown;
  switch (call.step) {
    case PackStep::ForgetScales: return forget_scales<C>(call);
    case PackStep::ScanGateUp: return scan_scales<HostGateUp>(call);
    case PackStep::ScanDown: return scan_scales<HostDown>(call);
    case PackStep::PackGateUp: return pack_matrix<HostGateUp>(call);
    case PackStep::PackDown: return pack_matrix<HostDown>(call);
    case PackStep::CopyParameter: return copy_parameter<C>(call);
  }
}

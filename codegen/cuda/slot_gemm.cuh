// Both GEMMs for the smallest batches, where launches and latency cost more than arithmetic.
//
// Nothing is sorted: each slot is a matrix-vector product of its own. A block owns a few strips of
// rows, its warps split the columns, and each warp streams its weights through a private ring. In
// the second GEMM a block takes all slots of a token, so the weighted sum needs no further kernel.
// The intermediate is [slot][padded channel].
#pragma once
#include "call.cuh"
#include "packed.cuh"

constexpr u32 WARPS = THREADS / 32;
constexpr u32 STRIPS = TILE_ROWS / STRIP_ROWS;
constexpr u32 ROW_TILES = Matrix::SLABS * STRIPS_PER_SLAB / STRIPS;
constexpr u32 SLOTS_PER_BLOCK = Matrix::IS_FIRST ? 1 : TOP_K;
constexpr u32 SPLITS = WARPS / SLOTS_PER_BLOCK;
static_assert(STRIPS_PER_SLAB % STRIPS == 0 && WARPS % SLOTS_PER_BLOCK == 0);

constexpr u32 UNIT_ACTIVATION_BYTES = UNIT_COLUMNS * sizeof(bf16);
constexpr u32 PADDED_INTERMEDIATE = Down::UNITS * UNIT_COLUMNS;

// Each warp's shared memory: its ring, its activations, its sums.
constexpr u32 STAGE_SCALES_AT = STRIPS * STRIP_CODE_BYTES;
constexpr u32 STAGE_SCALE_BYTES = STRIPS * STRIP_SCALE_BYTES<Matrix>;
constexpr u32 STAGE_BYTES = STAGE_SCALES_AT + STAGE_SCALE_BYTES;
constexpr u32 ACTIVATIONS_AT = STAGES * STAGE_BYTES;
constexpr u32 SUMS_AT = ACTIVATIONS_AT + ceil_div(Matrix::UNITS, SPLITS) * UNIT_ACTIVATION_BYTES;
constexpr u32 WARP_BYTES = SUMS_AT + TILE_ROWS * sizeof(float);
static_assert(WARPS * WARP_BYTES == SHARED_BYTES);

// One warp's columns of one slot.
struct Split {
  SharedAddress memory;
  u32 first_unit, units;
  const u8* codes;  // this lane's share of the next unit to load
  const u8* scales;

  DEVICE void aim_at_weights(const u8* packed, u32 expert, u32 first_strip) {
    const u32 strip = first_strip % STRIPS_PER_SLAB;
    const u8* unit = packed + slab_offset<Matrix>(expert, first_strip / STRIPS_PER_SLAB) +
                     first_unit * UNIT_BYTES<Matrix> + lane_index() * 16;
    codes = unit + strip * STRIP_CODE_BYTES;
    scales = unit + UNIT_CODE_BYTES + strip * STRIP_SCALE_BYTES<Matrix>;
  }

  // Always commits a group, so that the count of pending groups tells which unit has landed.
  DEVICE void load_weights(u32 unit, u32 stage) {
    if (unit < units) {
      const SharedAddress target = memory + stage * STAGE_BYTES + lane_index() * 16;
#pragma unroll
      for (u32 strip = 0; strip < STRIPS; ++strip) {
#if X_SLOT_NO_POLICY
        copy_16_async(target + strip * STRIP_CODE_BYTES, codes + strip * STRIP_CODE_BYTES);
#else
        copy_16_async(target + strip * STRIP_CODE_BYTES, codes + strip * STRIP_CODE_BYTES, evict_first_policy());
#endif
      }
      if (lane_index() * 16 < STAGE_SCALE_BYTES) copy_16_async(target + STAGE_SCALES_AT, scales);
      codes += UNIT_BYTES<Matrix>;
      scales += UNIT_BYTES<Matrix>;
    }
    commit_copies();
  }

  DEVICE void load_activations(const Call& call, u32 slot) const {
    constexpr u32 ROW_BYTES = (Matrix::IS_FIRST ? HIDDEN : PADDED_INTERMEDIATE) * sizeof(bf16);
    const u8* row = Matrix::IS_FIRST ? reinterpret_cast<const u8*>(call.input + u64(slot / TOP_K) * call.input_stride)
                                     : call.intermediate + u64(slot) * ROW_BYTES;
    for (u32 byte = lane_index() * 16; byte < units * UNIT_ACTIVATION_BYTES; byte += 32 * 16) {
      const u32 in_row = first_unit * UNIT_ACTIVATION_BYTES + byte;
      copy_16_or_zeros_async(memory + ACTIVATIONS_AT + byte, row + min(in_row, ROW_BYTES - 16), in_row < ROW_BYTES);
    }
  }

  // All 8 token columns of the MMA get the same activations, so any of them has the result.
  DEVICE void multiply(float (&sums)[STRIPS][4]) {
    u32 stage = 0;
    for (u32 unit = 0; unit < units; ++unit) {
#if X_LATE
      if (Matrix::IS_FIRST && unit + X_LATE >= units) let_next_kernel_start();
#endif
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const SharedAddress weights = memory + stage * STAGE_BYTES;
      Fragment<Matrix> fragments[STRIPS];
#pragma unroll
      for (u32 strip = 0; strip < STRIPS; ++strip) {
        fragments[strip].load(weights + strip * STRIP_CODE_BYTES,
                              weights + STAGE_SCALES_AT + strip * STRIP_SCALE_BYTES<Matrix>);
      }
      bf16x2 b[2][4];
      const SharedAddress activations = memory + ACTIVATIONS_AT + unit * UNIT_ACTIVATION_BYTES + lane_index() / 8 * 16;
      load_matrices(b[0], activations);
      load_matrices(b[1], activations + UNIT_ACTIVATION_BYTES / 2);
      __syncwarp();
      load_weights(unit + STAGES, stage);
      stage = stage + 1 == STAGES ? 0 : stage + 1;

#pragma unroll
      for (u32 slice = 0; slice < SLICES_PER_UNIT; ++slice) {
#pragma unroll
        for (u32 strip = 0; strip < STRIPS; ++strip) {
          bf16x2 a[4];
          fragments[strip].cast(slice, a);
          mma_16x8x16(sums[strip], a, b[slice / 2][slice % 2 * 2], b[slice / 2][slice % 2 * 2 + 1]);
        }
      }
    }
  }
};

// Thread p adds up the warps' values for the block's pair of rows p, in warp order, and stores them.
DEVICE void finish(const Call& call, const ExpertConstants<Matrix>& constants, u32 slot_or_token, u32 first_pair) {
  float low = 0.0f, high = 0.0f;
#pragma unroll
  for (u32 warp = 0; warp < WARPS; ++warp) {
    u32 values[2];
    load_shared(values, dynamic_shared_memory() + warp * WARP_BYTES + SUMS_AT + threadIdx.x * sizeof(values));
    low += __uint_as_float(values[0]);
    high += __uint_as_float(values[1]);
  }
  bf16* row = Matrix::IS_FIRST ? reinterpret_cast<bf16*>(call.intermediate) + u64(slot_or_token) * PADDED_INTERMEDIATE
                               : call.output + u64(slot_or_token) * call.output_stride;
  const u32 pair = first_pair + threadIdx.x;
#pragma unroll
  for (u32 half = 0; half < (Matrix::GATED ? 1 : 2); ++half) {
    const u32 channel = channel_of<Matrix>(pair, half);
    if (Matrix::IS_FIRST || channel < HIDDEN) row[channel] = round_to_bf16x2(constants.output(pair, half, low, high), 0.0f);
  }
}

DEVICE void slot_gemm(const Call& call) {
  const u32 warp = warp_uniform(threadIdx.x / 32);
  const u32 slot_or_token = blockIdx.x / ROW_TILES;
  const u32 first_strip = blockIdx.x % ROW_TILES * STRIPS;
  const u32 slot = slot_or_token * SLOTS_PER_BLOCK + warp / SPLITS;
  const u32 split_index = warp % SPLITS;
  Split split;
  split.memory = dynamic_shared_memory() + warp * WARP_BYTES;
  split.first_unit = Matrix::UNITS * split_index / SPLITS;
  split.units = Matrix::UNITS * (split_index + 1) / SPLITS - split.first_unit;

  before_loading_weights();
  const u32 expert = warp_uniform(call.local_expert(slot));
  const bool is_local = expert < LOCAL_EXPERTS;
  if (Matrix::IS_FIRST && !is_local) return;

  ExpertConstants<Matrix> constants;
  bf16x2 biases[STRIPS] = {};
  float weight = 1.0f;
  if (is_local) {
    // The input is ready as soon as the ids are; the intermediate only after the wait below.
    if constexpr (Matrix::IS_FIRST) split.load_activations(call, slot);
    split.aim_at_weights(call.packed, expert, first_strip);
#pragma unroll
    for (u32 stage = 0; stage < STAGES; ++stage) split.load_weights(stage, stage);
    constants.load(call.packed, expert);
    if constexpr (!Matrix::IS_FIRST) weight = load_produced(call.weights + slot);
#pragma unroll
    for (u32 strip = 0; strip < STRIPS; ++strip) {
      if (split_index == 0) biases[strip] = load_biases<Matrix>(call.packed, expert, (first_strip + strip) * 8 + lane_index() / 4);
    }
  }

  before_multiplying();
  float sums[STRIPS][4] = {};
  if (is_local) {
    if constexpr (!Matrix::IS_FIRST) {
      split.load_activations(call, slot);
      commit_copies();
      wait_for_copies<0>();
    }
    split.multiply(sums);
  }

  if (lane_index() % 4 == 0) {
#pragma unroll
    for (u32 strip = 0; strip < STRIPS; ++strip) {
      auto value = [&](u32 half) {
        return is_local ? weight * constants.true_value(sums[strip][2 * half], half, biases[strip]) : 0.0f;
      };
      store_shared(split.memory + SUMS_AT + (strip * 8 + lane_index() / 4) * 2 * sizeof(float), value(0), value(1));
    }
  }
  __syncthreads();
  if (threadIdx.x < TILE_ROWS / 2) finish(call, constants, slot_or_token, first_strip * 8);
}

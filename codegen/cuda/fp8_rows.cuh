// Quantizes a row of activations for FP8 wgmma, which has no block scales. A warp takes a row, and
// gives it one power of two: the largest of its MXFP8 scales. A value that is a normal E4M3 under
// that is the same as in MXFP8.
#pragma once
#include "quantize_row.cuh"

constexpr u32 ROWS_PER_BLOCK = THREADS / 32;

// For the larger of two BF16 magnitudes.
DEVICE u32 mxfp8_scale(bf16x2 magnitudes) {
  const u32 largest = max(magnitudes << 16, magnitudes & 0xFFFF0000);
  return largest < 0x7F800000 ? ue8m0_at_least(__uint_as_float(largest) * (1.0f / E4m3::LARGEST)) : 0xFF;
}

// 16 consecutive values.
struct Slice {
  Chunk<Value> halves[2];

  // Magnitudes order as their bits do, and this way a NaN wins.
  DEVICE u32 largest_magnitudes(u32 so_far) const {
#pragma unroll
    for (u32 i = 0; i < 8; ++i) so_far = max_u16x2(so_far, halves[i / 4].words[i % 4] & 0x7FFF7FFF);
    return so_far;
  }

  // As MXFP8 leaves them. A block is two lanes, and the whole warp must take part.
  DEVICE Slice rounded_by_block() const {
    const u32 own = largest_magnitudes(0);
    const u32 scale = mxfp8_scale(max_u16x2(own, __shfl_xor_sync(ALL_LANES, own, 1)));
    const float factor = decode_ue8m0(u8(254 - scale)), size = decode_ue8m0(scale);
    Slice rounded;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      float values[8];
#pragma unroll
      for (u32 i = 0; i < 8; ++i) values[i] = E4m3::decode(E4m3::encode(halves[half][i] * factor)) * size;
      rounded.halves[half] = Chunk<Value>::of(values);
    }
    return rounded;
  }

  // In the order that `fp8_cast.cuh` leaves the weights in.
  DEVICE uint4 codes(float factor) const {
    auto column = [&](u32 i) { return round_to_e4m3x2(halves[0][i] * factor, halves[1][i] * factor); };
    auto of_lane = [&](u32 t) { return column(2 * t) | u32(column(2 * t + 1)) << 16; };
    return {of_lane(0), of_lane(1), of_lane(2), of_lane(3)};
  }
};

// Stores the codes of `load(slice)` at `target(slice)`, and returns their scale. A slice may be
// stored over any of the same 64 columns.
template <u32 WIDTH, bool ROUNDS_BY_BLOCK, class Load, class Target>
DEVICE float quantize_row_to_fp8(Load load, Target target) {
  constexpr u32 SLICES = WIDTH / 16, PASSES = ceil_div(SLICES, 32), HELD = PASSES <= 8 ? PASSES : 4;
  Slice held[HELD];
  auto hold = [&](u32 first) {
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      const u32 slice = first + 32 * i + lane_index();
      held[i] = slice < SLICES ? load(slice) : Slice{};
    }
    if constexpr (ROUNDS_BY_BLOCK) {
#pragma unroll
      for (Slice& slice : held) slice = slice.rounded_by_block();
    }
  };

  u32 largest = 0;
#pragma unroll 1
  for (u32 first = 0; first < SLICES; first += 32 * HELD) {
    hold(first);
#pragma unroll
    for (const Slice& slice : held) largest = slice.largest_magnitudes(largest);
  }
  const u32 scale = __reduce_max_sync(ALL_LANES, mxfp8_scale(largest));
  const float factor = decode_ue8m0(u8(254 - scale));

#pragma unroll 1
  for (u32 first = 0; first < SLICES; first += 32 * HELD) {
    if constexpr (HELD < PASSES) hold(first);  // a long row is read again, from L2
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      const u32 slice = first + 32 * i + lane_index();
      if (slice < SLICES) *target(slice) = held[i].codes(factor);
    }
  }
  return decode_ue8m0(scale);
}

template <class Source>
DEVICE Slice load_slice(u32 slice, Source chunk_at) {
  Slice values;
#pragma unroll
  for (u32 i = 0; i < 2; ++i) values.halves[i].load(chunk_at(2 * slice + i));
  return values;
}

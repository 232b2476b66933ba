// Rotates runs of SIZE activations by Sylvester's Hadamard matrix, or with a SIZE of 0 does nothing.
#pragma once
#include "values.cuh"

// A run lies in neighbouring lanes, 8 values in each. The whole warp must take part.
template <u32 SIZE, class Value>
DEVICE Chunk<Value> rotated(const Chunk<Value>& chunk) {
  if constexpr (SIZE == 0) return chunk;
  float values[8];
#pragma unroll
  for (u32 i = 0; i < 8; ++i) values[i] = chunk[i];
#pragma unroll
  for (u32 distance = 1; distance < 8; distance *= 2) {
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      if (i & distance) continue;
      const float first = values[i], second = values[i + distance];
      values[i] = first + second, values[i + distance] = first - second;
    }
  }
#pragma unroll
  for (u32 distance = 1; 8 * distance < SIZE; distance *= 2) {
    const float sign = lane_index() & distance ? -1.0f : 1.0f;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  constexpr float FACTOR = (SIZE == 32 || SIZE == 128 ? 0x1.6a09e6p-1f : 1.0f) / (SIZE < 64 ? 4 : SIZE < 256 ? 8 : 16);
#pragma unroll
  for (float& value : values) value *= FACTOR;
  return Chunk<Value>::of(values);
}

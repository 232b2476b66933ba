// A team quantizes a row, or decodes it.
#pragma once
#include "quantize_chunk.cuh"
#include "teams.cuh"

// Stores `convert(load(chunk))` at `target(chunk)` for each chunk of 8 values. Whole warps call
// `convert`, and lanes past the row's end bring zeros.
template <u32 WIDTH, class Load, class Convert, class Target>
DEVICE void convert_row(Load load, Convert convert, Target target) {
  constexpr u32 CHUNKS = WIDTH / 8, PASSES = ceil_div(CHUNKS, TEAM_THREADS), IN_FLIGHT = PASSES < 4 ? PASSES : 4;
#pragma unroll 1
  for (u32 first = 0; first < CHUNKS; first += IN_FLIGHT * TEAM_THREADS) {
    decltype(load(0u)) loaded[IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const u32 chunk = first + i * TEAM_THREADS + thread_in_team();
      if (chunk < CHUNKS) loaded[i] = load(chunk);
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const u32 chunk = first + i * TEAM_THREADS + thread_in_team();
      if (chunk - lane_index() >= CHUNKS) break;
      const Chunk<Value> converted = convert(loaded[i]);
      if (chunk < CHUNKS) converted.store(target(chunk));
    }
  }
}

DEVICE Chunk<Value> load_chunk(const Value* source) {
  Chunk<Value> values;
  values.load(source);
  return values;
}

template <u32 WIDTH, class Source, class Target>
DEVICE void quantize_row(float encode_scale, Source source, Target target) {
  auto load = [&](u32 chunk) { return load_chunk(source(chunk)); };
  convert_row<WIDTH>(load, [&](const Chunk<Value>& values) { return quantize_chunk(values, encode_scale); }, target);
}

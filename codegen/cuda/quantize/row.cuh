// A team rotates and quantizes a row, or decodes it.
#pragma once
#include "quantize/chunk.cuh"
#include "quantize/teams.cuh"

// Stores `convert(load(chunk))` at `target(chunk)` for each chunk of 8 values. Whole warps call
// `convert`, and lanes past the row's end bring zeros.
template <class C, u32 WIDTH, class Load, class Convert, class Target>
DEVICE void convert_row(Load load, Convert convert, Target target) {
  constexpr u32 CHUNKS = WIDTH / 8, PASSES = ceil_div(CHUNKS, C::TEAM_THREADS), IN_FLIGHT = least(PASSES, 4);
#pragma unroll 1
  for (u32 first = 0; first < CHUNKS; first += IN_FLIGHT * C::TEAM_THREADS) {
    decltype(load(0u)) loaded[IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const u32 chunk = first + i * C::TEAM_THREADS + Team<C>::thread();
      if (chunk < CHUNKS) loaded[i] = load(chunk);
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const u32 chunk = first + i * C::TEAM_THREADS + Team<C>::thread();
      if (chunk - lane_index() >= CHUNKS) break;
      const ValueChunk<C> converted = convert(loaded[i]);
      if (chunk < CHUNKS) converted.store(target(chunk));
    }
  }
}

// What `quantize_chunk` needs to know of a row. The whole team must take part.
template <class C, u32 WIDTH, u32 ROTATION, class Load>
DEVICE float outer_scale(float encode_scale, Load load) {
  if constexpr (!C::Quantizer::SPANS_ROW) return encode_scale;
  return __uint_as_float(Team<C>::largest(largest_in_chunks<WIDTH / 8, ROTATION>(load, Team<C>::thread(), C::TEAM_THREADS)));
}

template <class C, u32 WIDTH, u32 ROTATION, class Source, class Target>
DEVICE void quantize_row(float encode_scale, Source source, Target target) {
  auto load = [&](u32 chunk) { return load_chunk(source(chunk)); };
  const float outer = outer_scale<C, WIDTH, ROTATION>(encode_scale, load);
  convert_row<C, WIDTH>(load, [&](const ValueChunk<C>& values) { return quantize_chunk<C, ROTATION>(values, outer); }, target);
}

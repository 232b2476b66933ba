// Adds each token's expert results, weighted, in FP32 and in slot order, and then the shared expert's.
#pragma once
#include "route/identity.cuh"
#include "route/partials.cuh"

template <bool UNSUMMED, class C>
DEVICE void gather_results(const Call<C>& call) {
  constexpr u32 BLOCKS_PER_TOKEN = ceil_div(CHUNKS<C>, C::THREADS);
  constexpr u32 SLOTS_IN_FLIGHT = least(C::TOP_K, 16 / sizeof(*call.output));
  const u32 token = blockIdx.x / BLOCKS_PER_TOKEN;
  const u32 chunk = blockIdx.x % BLOCKS_PER_TOKEN * C::THREADS + threadIdx.x;
  const PartialChunks<C> partials(call, chunk);

  C::before_reading_routes();
  const Identity<C> identity(call, token);
  const SpentLines<C> spent(call, token, chunk);
  float sums[8] = {};
  OutputChunk<C> earlier = {};
  auto store = [&](u32 row) {
    if (chunk >= CHUNKS<C>) return;
    const auto own = OutputChunk<C>::of(sums);
    (call.accumulates() ? own.plus(earlier) : own).store(call.output_row(row) + 8 * chunk);
  };
#pragma unroll 1
  for (u32 first = 0; first < C::TOP_K; first += SLOTS_IN_FLIGHT) {
    ResultPlace places[SLOTS_IN_FLIGHT] = {};
    float weights[SLOTS_IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      if (first + i >= C::TOP_K || chunk >= CHUNKS<C>) continue;
      places[i] = place_of_slot(call, token * C::TOP_K + first + i);
      weights[i] = C::WEIGHTS_INPUT || UNSUMMED ? 1.0f : call.weight_of(token * C::TOP_K + first + i);
    }

    C::before_summing();
    if (call.accumulates() && first == 0 && chunk < CHUNKS<C>) earlier.load(call.output_row(token) + 8 * chunk);
    OutputChunk<C> values[SLOTS_IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      const auto* source = partials.at(places[i]);
      if (places[i].panel_rows_and_swizzle != 0) values[i].load(source);
    }
#pragma unroll
    for (u32 i = 0; i < SLOTS_IN_FLIGHT; ++i) {
      // The weight of a slot with no row may be anything, and 0 * NaN is not 0.
      const float weight = places[i].panel_rows_and_swizzle != 0 ? weights[i] : 0.0f;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(weight, values[i][j], UNSUMMED ? 0.0f : sums[j]);
      if (UNSUMMED && first + i < C::TOP_K) store(token * C::TOP_K + first + i);
    }
  }
  identity.add_to(sums, min(chunk, CHUNKS<C> - 1));
  if (!UNSUMMED) store(token);
  spent.discard(partials);
}

template <class C>
DEVICE void sum(const Call<C>& call) { call.is_unsummed() ? gather_results<true>(call) : gather_results<false>(call); }

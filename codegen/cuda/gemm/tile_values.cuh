// The values that a warpgroup stores for its share of a tile, and the panels that they go to.
#pragma once
#include "gemm/constants.cuh"
#include "gemm/share.cuh"

// Lane l holds the factors of tokens l, l + 32, ...: what weights their sums, and the gate of a
// dense expert's result.
template <class C, int WIDTH>
struct TokenFactors {
  static constexpr bool WEIGHTS_SUMS = C::HAS_ROW_SCALES || (C::WEIGHTS_INPUT && C::IS_FIRST);
  static constexpr bool GATES_RESULTS = !C::IS_ROUTED && !C::IS_FIRST;

  using Held = float[ceil_div(WIDTH, 32)];
  Held weights, gates;

  DEVICE TokenFactors(const Call<C>& call, const Tile& tile) {
#pragma unroll
    for (u32 i = 0; i < ceil_div(WIDTH, 32); ++i) {
      const u32 row = tile.first_row() + min(32 * i + lane_index(), tile.count() - 1);
      weights[i] = WEIGHTS_SUMS ? weight_of(call, row) * (C::IS_FP8 && C::LIFTS_ROWS ? FP8_WEIGHT_SHORTFALL : 1.0f) : 1.0f;
      gates[i] = GATES_RESULTS ? call.gate_of(row) : 1.0f;
    }
  }

  DEVICE static float of(const Held& held, u32 first, u32 column) { return __shfl_sync(ALL_LANES, held[first / 32], first % 32 + lane_index() % 4 * 2 + column); }

  DEVICE static float weight_of(const Call<C>& call, u32 row) {
    if constexpr (!C::LOOKS_UP_FP8_SCALES) return load_produced(call.weight_of_row + row);
    if constexpr (!C::IS_ROUTED) return call.fp8_scale_of(row);
    const float weight = C::WEIGHTS_INPUT ? load_produced(call.weight_of_row + row) : 1.0f;
    // The limit is the gather's.
    return weight * call.fp8_scale_of(min(load_produced(call.token_of_row + row), call.tokens - 1));
  }
};

template <class C>
class TileValues {
 public:
  // Made before the main loop, which hides the latency of these loads.
  DEVICE TileValues(const Call<C>& call, const Tile& tile, const Share<C>& share)
      : call(call), tile(tile), row_group(share.row_group), first_slab(tile.first_slab + share.first_slab()) {
    constants.load(call, tile.expert());
#pragma unroll
    for (u32 slab = 0; slab < C::WARPGROUP_SLABS; ++slab) {
      if (first_slab + slab < C::SLABS) rows[slab].load(call, tile.expert(), own_pair(slab));
    }
  }

 protected:
  // Counted from the warpgroup's first channel.
  DEVICE static u32 chunk_of(u32 matrix) {
    constexpr u32 PER_PAIR = C::RESULTS_PER_PAIR;
    return matrix / PER_PAIR * C::SLAB_CHUNKS + threadIdx.x / 32 % STRIPS_PER_SLAB * PER_PAIR + matrix % PER_PAIR;
  }

  DEVICE void sync_warpgroup() const { sync_threads<128>(1 + row_group); }
  DEVICE u32 first_panel() const { return first_slab * C::SLAB_CHUNKS / C::RESULT_ROW_CHUNKS; }

  // Where the tile's first token has its row in a panel.
  DEVICE u8* rows_in(u32 panel) const {
    return (C::IS_LAST ? call.partials : call.intermediate) + tile.place_in(panel, C::RESULT_PANELS) * C::RESULT_ROW_BYTES;
  }

  // Lane 4g + t gets channel g of each matrix, for tokens `first` + 2t and the next.
  template <int WIDTH>
  DEVICE void evaluate(float (&values)[C::MATRICES][2], const Sums<C, WIDTH>& sums, const TokenFactors<C, WIDTH>& factors, u32 first) const {
#pragma unroll
    for (u32 column = 0; column < 2; ++column) {
      const float input_weight = factors.WEIGHTS_SUMS ? factors.of(factors.weights, first, column) : 1.0f;
      const float gate = factors.GATES_RESULTS ? factors.of(factors.gates, first, column) : 1.0f;
#pragma unroll
      for (u32 i = 0; i < C::MATRICES; ++i) {
        const u32 slab = i / C::RESULTS_PER_PAIR;
        const float low = constants.true_value(input_weight * sums[slab][first / 2 + column], 0, rows[slab]);
        const float high = constants.true_value(input_weight * sums[slab][first / 2 + 2 + column], 1, rows[slab]);
        values[i][column] = gate * constants.output(own_pair(slab), i % C::RESULTS_PER_PAIR, low, high);
      }
    }
  }

  const Call<C>& call;
  const Tile tile;
  const u32 row_group, first_slab;

 private:
  DEVICE u32 own_pair(u32 slab) const { return (first_slab + slab) * (SLAB_ROWS / 2) + threadIdx.x % 128 / 4; }

  ExpertConstants<C> constants;
  RowConstants<C> rows[C::WARPGROUP_SLABS];
};

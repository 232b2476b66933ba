// The values that a warpgroup stores for its share of a tile, and the panels that they go to.
#pragma once
#include "share.cuh"

// For every 8 tokens a warp has MATRICES blocks of 8 channels, each one chunk of a token's row.
constexpr u32 RESULTS_PER_PAIR = Matrix::GATED ? 1 : 2;
constexpr u32 MATRICES = WARPGROUP_SLABS * RESULTS_PER_PAIR;
constexpr u32 SLAB_CHUNKS = STRIPS_PER_SLAB * RESULTS_PER_PAIR;

using ResultValue = Choose<Matrix::IS_LAST, OutputValue, Value>;
constexpr u32 RESULT_ROW_CHUNKS = Matrix::IS_LAST ? WARPGROUP_SLABS * SLAB_CHUNKS : INTERMEDIATE_ROW_BYTES / 16;
constexpr u32 RESULT_ROW_BYTES = RESULT_ROW_CHUNKS * 8 * sizeof(ResultValue);
constexpr u32 RESULT_PANELS = ceil_div(Matrix::SLABS * SLAB_CHUNKS, RESULT_ROW_CHUNKS);
constexpr u32 OWN_PANELS = WARPGROUP_SLABS * SLAB_CHUNKS / RESULT_ROW_CHUNKS;

constexpr bool WEIGHTS_SUMS = IS_FP8 || (WEIGHTS_INPUT && Matrix::IS_FIRST);
constexpr bool GATES_RESULTS = !IS_ROUTED && !Matrix::IS_FIRST;

class TileValues {
 public:
  // Made before the main loop, which hides the latency of these loads.
  DEVICE TileValues(const Call& call, const Tile& tile, const Share& share)
      : call(call), tile(tile), row_group(share.row_group), first_slab(tile.first_slab + share.first_slab()) {
    constants.load(call.packed, tile.expert());
#pragma unroll
    for (u32 slab = 0; slab < WARPGROUP_SLABS; ++slab) {
      if (first_slab + slab < Matrix::SLABS) rows[slab].load(call.packed, tile.expert(), own_pair(slab));
    }
  }

 protected:
  // Counted from the warpgroup's first channel.
  DEVICE static u32 chunk_of(u32 matrix) {
    return matrix / RESULTS_PER_PAIR * SLAB_CHUNKS + threadIdx.x / 32 % STRIPS_PER_SLAB * RESULTS_PER_PAIR + matrix % RESULTS_PER_PAIR;
  }

  DEVICE void sync_warpgroup() const { sync_threads<128>(1 + row_group); }
  DEVICE u32 first_panel() const { return first_slab * SLAB_CHUNKS / RESULT_ROW_CHUNKS; }

  // Where the tile's first token has its row in a panel.
  DEVICE u8* rows_in(u32 panel) const {
    return (Matrix::IS_LAST ? call.partials : call.intermediate) + tile.place_in(panel, RESULT_PANELS) * RESULT_ROW_BYTES;
  }

  DEVICE static float weight_of(const Call& call, u32 row) {
    if constexpr (!LOOKS_UP_FP8_SCALES) return load_produced(call.weight_of_row + row);
    const float weight = WEIGHTS_INPUT ? load_produced(call.weight_of_row + row) : 1.0f;
    // The limit is the gather's.
    return weight * call.fp8_scale_of(min(load_produced(call.token_of_row + row), call.tokens - 1));
  }

  // Lane l holds the factors of tokens l, l + 32, ...: what weights their sums, or the gate of a
  // dense expert's result.
  template <int WIDTH>
  struct TokenFactors {
    float own[ceil_div(WIDTH, 32)];

    DEVICE TokenFactors(const Call& call, const Tile& tile) {
#pragma unroll
      for (u32 i = 0; i < ceil_div(WIDTH, 32); ++i) {
        const u32 row = tile.first_row() + min(32 * i + lane_index(), tile.count() - 1);
        own[i] = WEIGHTS_SUMS ? weight_of(call, row) : GATES_RESULTS ? call.gate_of(row) : 1.0f;
        if (IS_FP8) own[i] *= FP8_WEIGHT_SHORTFALL;
      }
    }

    DEVICE float of(u32 first, u32 column) const { return __shfl_sync(ALL_LANES, own[first / 32], first % 32 + lane_index() % 4 * 2 + column); }
  };

  // Lane 4g + t gets channel g of each matrix, for tokens `first` + 2t and the next.
  template <int WIDTH>
  DEVICE void evaluate(float (&values)[MATRICES][2], const Sums<WIDTH>& sums, const TokenFactors<WIDTH>& factors, u32 first) const {
#pragma unroll
    for (u32 column = 0; column < 2; ++column) {
      const float input_weight = WEIGHTS_SUMS ? factors.of(first, column) : 1.0f;
      const float gate = GATES_RESULTS ? factors.of(first, column) : 1.0f;
#pragma unroll
      for (u32 i = 0; i < MATRICES; ++i) {
        const u32 slab = i / RESULTS_PER_PAIR;
        const float low = constants.true_value(input_weight * sums[slab][first / 2 + column], 0, rows[slab]);
        const float high = constants.true_value(input_weight * sums[slab][first / 2 + 2 + column], 1, rows[slab]);
        values[i][column] = gate * constants.output(own_pair(slab), i % RESULTS_PER_PAIR, low, high);
      }
    }
  }

  const Call& call;
  const Tile tile;
  const u32 row_group, first_slab;

 private:
  DEVICE u32 own_pair(u32 slab) const { return (first_slab + slab) * (SLAB_ROWS / 2) + threadIdx.x % 128 / 4; }

  ExpertConstants<Matrix> constants;
  RowConstants<Matrix> rows[WARPGROUP_SLABS];
};

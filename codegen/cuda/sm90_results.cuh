// Turns a warpgroup's sums into BF16 results. They are transposed into shared memory in the layout
// that the next kernel reads, and bulk copies store them while the next tile is multiplied.
#pragma once
#include "sm90_mainloop.cuh"

constexpr u32 RESULT_ROW_BYTES = Matrix::IS_FIRST ? INTERMEDIATE_ROW_BYTES : WARPGROUP_SLABS * SLAB_ROWS * sizeof(Value);
constexpr u32 RESULT_PANEL_BYTES = TILE_TOKENS * RESULT_ROW_BYTES;
constexpr u32 RESULT_PANELS = WARPGROUP_RESULT_BYTES / RESULT_PANEL_BYTES;
constexpr u32 RESULTS_PER_PAIR = Matrix::GATED ? 1 : 2;

class Results {
 public:
  // Made before the main loop, which hides the latency of these loads.
  DEVICE Results(const Call& call, const Tile& tile, u32 warpgroup)
      : call(call), tile(tile), warpgroup(warpgroup), first_slab(tile.first_slab + warpgroup * WARPGROUP_SLABS) {
    constants.load(call.packed, tile.expert());
#pragma unroll
    for (u32 slab = 0; slab < WARPGROUP_SLABS; ++slab) {
      biases[slab] = first_slab + slab < Matrix::SLABS ? load_biases<Matrix>(call.packed, tile.expert(), own_pair(slab)) : 0;
    }
  }

  template <int WIDTH>
  DEVICE void stage(const Sums<WIDTH>& sums) const {
    if (is_storing_thread()) wait_until_bulk_stores_have_read();
    sync_warpgroup(warpgroup);
    write_to_buffer<WIDTH>(sums);
  }

  DEVICE void store() const {
    fence_async_proxy();
    sync_warpgroup(warpgroup);
    if (is_storing_thread()) copy_buffer_out();
  }

 private:
  DEVICE static bool is_storing_thread() { return threadIdx.x % 128 == 0; }
  DEVICE u32 own_pair(u32 slab) const { return (first_slab + slab) * (SLAB_ROWS / 2) + threadIdx.x % 128 / 4; }
  DEVICE SharedAddress buffer() const { return dynamic_shared_memory() + RESULTS_AT + warpgroup * WARPGROUP_RESULT_BYTES; }

  // For every 8 tokens a warp has MATRICES blocks of 8 channels, each one chunk of a token's row.
  template <int WIDTH>
  DEVICE void write_to_buffer(const Sums<WIDTH>& sums) const {
    constexpr u32 MATRICES = WARPGROUP_SLABS * RESULTS_PER_PAIR;
    constexpr u32 ROW_CHUNKS = RESULT_ROW_BYTES / 16;
    const u32 matrix = lane_index() / 8 % MATRICES, token = lane_index() % 8;
    const u32 strip = matrix / RESULTS_PER_PAIR * STRIPS_PER_SLAB + threadIdx.x / 32 % STRIPS_PER_SLAB;
    const u32 chunk = strip * RESULTS_PER_PAIR + matrix % RESULTS_PER_PAIR;
    const SharedAddress target = buffer() + chunk / ROW_CHUNKS * RESULT_PANEL_BYTES + token * RESULT_ROW_BYTES +
                                 swizzled_chunk<RESULT_ROW_BYTES>(chunk % ROW_CHUNKS, token) * 16;

#pragma unroll
    for (u32 first = 0; first < WIDTH; first += 8) {
      Pair matrices[MATRICES];
#pragma unroll
      for (u32 i = 0; i < MATRICES; ++i) {
        const u32 slab = i / RESULTS_PER_PAIR;
        auto result = [&](u32 column) {
          const float low = constants.true_value(sums[slab][first / 2 + column], 0, biases[slab]);
          const float high = constants.true_value(sums[slab][first / 2 + 2 + column], 1, biases[slab]);
          return constants.output(own_pair(slab), i % RESULTS_PER_PAIR, low, high);
        };
        matrices[i] = round_pair(result(0), result(1));
      }
      store_matrices_transposed(target + first * RESULT_ROW_BYTES, matrices);
    }
  }

  DEVICE void copy_buffer_out() const {
    constexpr u32 SLAB_BYTES = SLAB_CHANNELS * sizeof(Value);
    constexpr u32 PANELS = ceil_div(Matrix::SLABS * SLAB_BYTES, RESULT_ROW_BYTES);
    u8* results = Matrix::IS_FIRST ? call.intermediate : call.partials;
#pragma unroll
    for (u32 i = 0; i < RESULT_PANELS; ++i) {
      const u32 panel = first_slab * SLAB_BYTES / RESULT_ROW_BYTES + i;
      if (panel >= PANELS) break;
      bulk_store(results + tile.place_in(panel, PANELS) * RESULT_ROW_BYTES, buffer() + i * RESULT_PANEL_BYTES,
                 tile.count() * RESULT_ROW_BYTES);
    }
    commit_bulk_stores();
  }

  const Call& call;
  const Tile tile;
  const u32 warpgroup, first_slab;
  ExpertConstants<Matrix> constants;
  Pair biases[WARPGROUP_SLABS];
};

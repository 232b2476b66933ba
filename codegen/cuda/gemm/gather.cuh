// Loads the first GEMM's activations straight from the input, with no sorted copy of it.
#pragma once
#include "gemm/group_scales.cuh"
#include "gemm/tile_queue.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/mma.cuh"

template <class C>
struct GatheredInput {
  static constexpr bool IS_BULK = false;
  static constexpr u32 ARRIVALS = ACTIVATION_THREADS<C>;

  // ACTIVATION_THREADS threads copy each token's row of the input, 8 threads to a row. Rows past the
  // tile's count keep whatever they held: tokens do not mix, and those results are never stored.
  DEVICE static void load(const Call<C>& call, u32 thread) {
    constexpr u32 THREADS = ACTIVATION_THREADS<C>, ROWS_PER_PASS = THREADS / 8;
    constexpr u32 PASSES = ceil_div(C::TILE_TOKENS, ROWS_PER_PASS);
    constexpr u32 INPUT_BYTES = C::HIDDEN * C::OPERAND_BYTES;
    const u32 first_row = thread / 8, chunk = thread % 8;
    const u32 warps_first_row = warp_uniform(first_row);

    C::before_loading_activations();
    Stage<C> stage;
    for (TileQueue<C> queue(call); !queue.is_empty();) {
      const Tile tile = queue.pop();
      // A warp copies four rows or none, so the last row may be copied again.
      const u32 passes = (tile.count() + ROWS_PER_PASS - 1 - warps_first_row) / ROWS_PER_PASS;
      u32 row_starts[PASSES];
#pragma unroll
      for (u32 pass = 0; pass < PASSES; ++pass) {
        row_starts[pass] = C::Tiles::token_of(call, tile, min(pass * ROWS_PER_PASS + first_row, tile.count() - 1));
      }
      // The limit keeps a row that the sort left unwritten, after a race on the ids, within the input.
      auto start_of = [&](u32 token) { return min(token, call.tokens - 1) * (call.input_stride / 8); };
#pragma unroll
      for (u32& start : row_starts) start = start_of(start);
      u32 scaled_starts[ceil_div(C::TILE_TOKENS, THREADS)];
#pragma unroll
      for (u32 pass = 0; C::HAS_GROUP_SCALES && pass < ceil_div(C::TILE_TOKENS, THREADS); ++pass) {
        scaled_starts[pass] = start_of(C::Tiles::token_of(call, tile, min(pass * THREADS + thread, tile.count() - 1)));
      }

      fill_stages(stage, [&](u32 first_unit, u32 units) {
#pragma unroll 1
        for (u32 index = 0; index < C::panels_of(units); ++index) {
          const u32 byte = first_unit * C::UNIT_ROW_BYTES + index * C::PANEL_ROW_BYTES + chunk * 16;
          // Columns past the input meet zero weights, and must be finite.
          const bool present = INPUT_BYTES == C::panels_of(C::UNITS) * C::PANEL_ROW_BYTES || byte < INPUT_BYTES;
          const u8* column = reinterpret_cast<const u8*>(call.input) + (present ? byte : 0);
          const SharedAddress panel = stage.activations() + index * C::PANEL_BYTES + first_row * C::PANEL_ROW_BYTES;
#pragma unroll
          for (u32 pass = 0; pass < PASSES; ++pass) {
            if (pass >= passes) break;
            const u32 row = pass * ROWS_PER_PASS;
            const SharedAddress target = panel + row * C::PANEL_ROW_BYTES + swizzled_chunk<128>(chunk, first_row + row % 8) * 16;
            copy_16_or_zeros_async(target, offset_by_chunks(column, row_starts[pass]), present);
          }
        }
        if constexpr (C::HAS_GROUP_SCALES) {
          const float* scales = call.fp8_scales_of(0) + 1 + first_unit / GROUP_UNITS;
          auto source = [&](u32 pass, u32 group) { return offset_by_chunks(reinterpret_cast<const u8*>(scales + group), scaled_starts[pass]); };
          copy_group_scales<THREADS>(stage, thread, tile.count(), units, source);
        }
        arrive_after_copies(stage.full_barrier());
      });
    }
    finish_copies();
  }
};

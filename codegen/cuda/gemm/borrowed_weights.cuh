// Reads weights in the host's own tensors, in `TrtLlmGen` storage.
//
// An expert's codes are [block of 256 columns][stored row][128 bytes], and its scales are
// [band of 128 rows][128 columns][row % 32][row / 32][4 scales]. Threads copy 16 bytes at a time, also
// under wgmma: a bulk copy could neither undo the shuffle of the rows nor spread them over the banks.
#pragma once
#include "cast/borrowed.cuh"
#include "gemm/ring.cuh"
#include "gemm/tile_queue.cuh"

// Lines of CHUNKS chunks in shared memory, swizzled so that a chunk of any 8 lines covers all banks.
template <u32 LINES, u32 CHUNKS>
struct SwizzledLines {
  static constexpr u32 BYTES = LINES * CHUNKS * 16;
  static_assert(8 % CHUNKS == 0);

  // `first` is a multiple of 8, and `line` is counted from it.
  DEVICE static u32 place(u32 first, u32 line, u32 chunk) { return ((first + line) * CHUNKS + (chunk ^ line % 8 * CHUNKS / 8)) * 16; }

  // `offset(line, chunk)` is where the source has a chunk. Each bit of a line adds its own part to it.
  template <u32 COPIERS, class Offset>
  DEVICE static void copy(SharedAddress target, const u8* source, u32 thread, Offset offset) {
    constexpr u32 LINES_PER_PASS = COPIERS / CHUNKS;
    const u32 line = thread / CHUNKS, chunk = thread % CHUNKS;
    if (LINES_PER_PASS > LINES && line >= LINES) return;
    source += offset(line, chunk);
#pragma unroll
    for (u32 first = 0; first < LINES; first += LINES_PER_PASS) {
      copy_16_of_line_async(target + place(first / 8 * 8, first % 8 + line, chunk), source + offset(first, 0));
    }
  }
};

// A stage of TILE_ROWS rows and UNITS units: a line of codes for each row, in the order of the strips,
// and then a line of scales for each row modulo 32.
template <class C, u32 UNITS>
class BorrowedStage {
  static constexpr u32 BLOCK_UNITS = 4, BLOCK_BYTES = 128, BAND_ROWS = 128, BAND_BYTES = C::UNITS * BAND_ROWS * 4;
  static constexpr u32 ROWS = C::SLABS * SLAB_ROWS, SLABS = ceil_div(C::TILE_ROWS, SLAB_ROWS);
  static_assert(C::UNITS % BLOCK_UNITS == 0 && BLOCK_UNITS % UNITS == 0 && ROWS % BAND_ROWS == 0 && ROWS % C::TILE_ROWS == 0);

  using Codes = SwizzledLines<C::TILE_ROWS, 2 * UNITS>;
  // A chunk has the scales of two units, for the two rows of one slab that share the line.
  using Scales = SwizzledLines<(C::TILE_ROWS < 32 ? C::TILE_ROWS : 32), SLABS * ceil_div(UNITS, 2)>;

 public:
  static constexpr u32 BYTES = Codes::BYTES + Scales::BYTES;

  DEVICE void aim_at(const Call<C>& call, u32 expert, u32 first_row) {
    constexpr u64 WEIGHTS = u64(ROWS) * C::UNITS * UNIT_COLUMNS;
    const BorrowedTensors::Matrix matrix = borrowed_by(call).matrices[C::IS_FIRST ? 0 : 1];
    codes = matrix.codes + expert * (WEIGHTS / 2) + stored_row(first_row) * BLOCK_BYTES;
    scales = matrix.scales + expert * (WEIGHTS / 16) + scale_offset(first_row % 32, first_row / SLAB_ROWS, 0);
  }

  template <u32 COPIERS>
  DEVICE void copy(SharedAddress stage, u32 first_unit, u32 thread) const {
    const u8* own_codes = codes + u64(first_unit / BLOCK_UNITS) * (ROWS * BLOCK_BYTES) + first_unit % BLOCK_UNITS * 32;
    Codes::template copy<COPIERS>(stage, own_codes, thread, [](u32 row, u32 chunk) { return stored_row(row) * BLOCK_BYTES + chunk * 16; });
    Scales::template copy<COPIERS>(stage + Codes::BYTES, scales + scale_offset(0, 0, first_unit / 2), thread,
                                   [](u32 row, u32 chunk) { return scale_offset(row, chunk % SLABS, chunk / SLABS); });
  }

  // A stage that is smaller than a chunk of scales says where its own start in one.
  DEVICE static void read(BorrowedFragment& fragment, SharedAddress stage, u32 strip, u32 unit, u32 skipped_words) {
    const u32 g = lane_index() / 4, word = strip / 2 % 2 * 2 + unit % 2 + skipped_words;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      // The host has up before gate, but row g is the gate.
      const u32 half = i % 2, group = i / 2, first = strip * STRIP_ROWS + (half ^ C::GATED) * 8;
      load_shared(fragment.codes[half][group], stage + Codes::place(first, g, 2 * unit + group));
      if (group > 0) continue;
      load_shared(fragment.scales[half], stage + Codes::BYTES + Scales::place(first % 32, g, strip / STRIPS_PER_SLAB + unit / 2 * SLABS) + word * 4);
    }
  }

 private:
  // Where the host keeps a row of the strips. Its gate and up rows alternate before they are shuffled.
  DEVICE static u32 stored_row(u32 row) {
    const u32 fused = C::GATED ? row / 16 * 16 + row % 8 * 2 + row / 8 % 2 : row;
    return fused / 32 * 32 + fused % 4 * 8 + fused % 32 / 4;
  }

  DEVICE static u32 scale_offset(u32 line, u32 slab, u32 pair_of_units) {
    return slab / 2 * BAND_BYTES + pair_of_units * 1024 + stored_row(line) * 32 + slab % 2 * 16;
  }

  const u8* codes;
  const u8* scales;
};

// The `Weights` of a tiled GEMM.
template <class C>
struct BorrowedWeights {
  using Fragment = BorrowedFragment;
  static constexpr bool IS_BULK = false;
  // One warp would slow the math warps that share its scheduler, but a wide gather needs the other three.
  static constexpr u32 THREADS = C::IS_FIRST && C::TILE_TOKENS > 64 ? 32 : 64, ARRIVALS = THREADS;

  DEVICE static void load(const Call<C>& call, u32 thread) {
    static_assert(BorrowedStage<C, C::STAGE_UNITS>::BYTES == C::STAGE_WEIGHT_BYTES);
    C::before_loading_weights();
    Stage<C> stage;
    for (TileQueue<C> queue(call); !queue.is_empty();) {
      const Tile tile = queue.pop();
      BorrowedStage<C, C::STAGE_UNITS> weights;
      weights.aim_at(call, tile.expert(), tile.first_slab * SLAB_ROWS);
      fill_stages(stage, [&](u32 first_unit, u32) {
        weights.template copy<THREADS>(stage.weights(), first_unit, thread);
        arrive_after_copies(stage.full_barrier());
      });
    }
    finish_copies();
  }

  DEVICE static void read(Fragment& fragment, const Stage<C>& stage, u32 slab, u32 unit) {
    // Every tile has an even number of units, so stages of one are odd and even in turn.
    const u32 is_odd = C::STAGE_UNITS == 1 ? (stage.parity * C::STAGES + stage.index) % 2 : 0;
    const u32 strip = slab * STRIPS_PER_SLAB + threadIdx.x / 32 % STRIPS_PER_SLAB;
    BorrowedStage<C, C::STAGE_UNITS>::read(fragment, stage.weights(), strip, unit, is_odd);
  }
};

// The `Weights` of a per-slot GEMM. A step is a block, so that a warp reads whole lines of the cache.
template <class C>
class BorrowedSlotWeights {
 public:
  using Fragment = BorrowedFragment;
  static constexpr u32 STEP_UNITS = 4;

  // Its codes alone.
  static constexpr u64 SECOND_MATRIX_BYTES = u64(C::LastMatrix::SLABS) * SLAB_ROWS * C::LastMatrix::UNITS * UNIT_COLUMNS / 2;
  DEVICE static const u8* second_matrix(const Call<C>& call, u32 expert) { return borrowed_by(call).matrices[1].codes + expert * SECOND_MATRIX_BYTES; }

  DEVICE void aim_at(const Call<C>& call, u32 expert, u32 first_strip, u32 first_unit) {
    static_assert(BorrowedStage<C, STEP_UNITS>::BYTES == C::STAGE_BYTES);
    weights.aim_at(call, expert, first_strip * STRIP_ROWS);
    next_unit = first_unit, skipped_words = first_strip / 2 % 2 * 2;
  }

  DEVICE void load(SharedAddress stage, bool exists) {
    if (exists) weights.template copy<32>(stage, next_unit, lane_index());
    next_unit += STEP_UNITS;
  }

  DEVICE void read(Fragment& fragment, SharedAddress stage, u32 strip, u32 unit) const {
    weights.read(fragment, stage, strip, unit, skipped_words);
  }

 private:
  BorrowedStage<C, STEP_UNITS> weights;
  u32 next_unit, skipped_words;
};

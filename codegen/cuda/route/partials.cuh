// Reads the results that the tiled second GEMM leaves in panels (see `call.cuh`), in chunks of 8 values.
// Those of 16-bit values are swizzled as they were in its shared memory.
#pragma once
#include "call.cuh"
#include "ptx/mma.cuh"
#include "values.cuh"

// One chunk of every slot's result.
template <class C>
class PartialChunks {
 public:
  using OutputValue = typename C::OutputValue;

  DEVICE PartialChunks(const Call<C>& call, u32 chunk)
      : call(call), panel(chunk / call.partial_panel_chunks), in_panel(chunk % call.partial_panel_chunks) {}

  DEVICE const OutputValue* at(ResultPlace place) const {
    const auto [in_first_panel, rows_and_swizzle] = place;
    const u64 row = in_first_panel + panel * (rows_and_swizzle / 8);
    const u32 in_row = Chunk<OutputValue>::IS_WIDE ? in_panel : swizzled_chunk<128>(in_panel, rows_and_swizzle);
    return reinterpret_cast<const OutputValue*>(call.partials) + 8 * (row * call.partial_panel_chunks + in_row);
  }

 private:
  const Call<C>& call;
  const u32 panel, in_panel;
};

template <class C>
DEVICE ResultPlace place_of_slot(const Call<C>& call, u32 slot) {
  const uint2 words = load_produced(call.place_of_slot + slot);
  return {words.x, words.y};
}

// Results are read once, so those that L2 still holds need never reach the memory. The lanes whose
// chunks make up a line take its slots in turn.
template <class C>
class SpentLines {
  static constexpr u32 LANES = LINE_BYTES / sizeof(OutputChunk<C>), EACH = ceil_div(C::TOP_K, LANES);
  // Of more, L2 holds too few to repay the discarding.
  static constexpr u32 MOST_TOKENS = (64 << 20) / (C::TOP_K * CHUNKS<C> * sizeof(OutputChunk<C>));

 public:
  DEVICE SpentLines(const Call<C>& call, u32 token, u32 chunk) {
#pragma unroll
    for (u32 i = 0; i < EACH; ++i) {
      const u32 choice = i * LANES + chunk % LANES;
      if (choice < C::TOP_K && chunk < CHUNKS<C> && call.tokens <= MOST_TOKENS) places[i] = place_of_slot(call, token * C::TOP_K + choice);
    }
  }

  // For the whole warp, once it has read all of its chunks.
  DEVICE void discard(const PartialChunks<C>& partials) const {
    __syncwarp();
#pragma unroll
    for (const ResultPlace& place : places) {
      if (place.panel_rows_and_swizzle != 0) discard_line(reinterpret_cast<const void*>(u64(partials.at(place)) / LINE_BYTES * LINE_BYTES));
    }
  }

 private:
  ResultPlace places[EACH] = {};
};

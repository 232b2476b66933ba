// A batch of up to 64 tokens needs no sort kernel: each block of a tiled GEMM sorts it for itself.
//
// A bit for each token is an expert's whole list of rows, so slots of one token that repeat an
// expert share a row. Tiles are listed by expert, which makes all blocks agree.
#pragma once
#include "gemm/tile_queue.cuh"
#include "reductions.cuh"

// The `Tiles` of such a GEMM.
template <class C>
class OwnSort {
  static constexpr u32 MOST_TOKENS = 64, EXPERTS_PER_THREAD = ceil_div(C::LOCAL_EXPERTS, C::THREADS);

  struct Memory {
    uint2 tokens_of[C::LOCAL_EXPERTS];
    u32 warp_totals[32];
    u32 length;
    u16 first_row[C::LOCAL_EXPERTS];
    u16 tiles[MOST_TOKENS * C::TOP_K];  // the expert times 8, plus its tiles before this one
  };
  static_assert(sizeof(Memory) <= C::SORT_BYTES && C::LOCAL_EXPERTS * 8 <= 1 << 16);

 public:
  // For the whole block, before it divides into its roles.
  DEVICE static void prepare(const Call<C>& call) {
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < C::LOCAL_EXPERTS; expert += C::THREADS) memory().tokens_of[expert] = {};
    __syncthreads();
    C::before_sorting();
    if constexpr (C::Weights::IS_BULK) {
      if (warp_uniform(threadIdx.x / 32) == WARPS<C> - 1) C::Weights::template prefetch<32 * 1024>(call);
    }
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < call.slots(); slot += C::THREADS) {
      const u32 expert = call.local_expert(slot), token = slot / C::TOP_K;
      if (expert < C::LOCAL_EXPERTS) atomicOr(&memory().tokens_of[expert].x + token / 32, 1u << token % 32);
    }
    __syncthreads();
    list_tiles();
    __syncthreads();
    // The last block has the fewest tiles.
    if (C::IS_FIRST && blockIdx.x == gridDim.x - 1) place_slots(call);
  }

  DEVICE explicit OwnSort(const Call<C>&) {}
  DEVICE u32 token_tiles() const { return warp_uniform(memory().length); }
  DEVICE void look_ahead(u32) {}

  DEVICE Tile at(u32 index) const {
    const u32 entry = warp_uniform(memory().tiles[index / C::ROW_TILES]), expert = entry / 8, before = entry % 8 * C::TILE_TOKENS;
    const u32 rows = warp_uniform(rows_of(expert));
    return {{warp_uniform(memory().first_row[expert]), rows, before, expert | min(rows - before, C::TILE_TOKENS) << 16},
            index % C::ROW_TILES * C::TILE_SLABS};
  }

  DEVICE static u32 token_of(const Call<C>&, const Tile& tile, u32 row) {
    const u64 tokens = tokens_of(tile.expert());
    u32 token = 0;
#pragma unroll
    for (u32 step = MOST_TOKENS / 2; step > 0; step /= 2) {
      if (count_below(tokens, token + step) <= tile.rows_before + row) token += step;
    }
    return token;
  }

 private:
  DEVICE static Memory& memory() { return *reinterpret_cast<Memory*>(dynamic_shared_bytes() + C::SORT_AT); }

  DEVICE static u64 tokens_of(u32 expert) {
    const uint2 words = expert < C::LOCAL_EXPERTS ? memory().tokens_of[expert] : uint2{};
    return u64(words.y) << 32 | words.x;
  }

  DEVICE static u32 rows_of(u32 expert) { return __popcll(tokens_of(expert)); }
  DEVICE static u32 count_below(u64 tokens, u32 token) { return __popcll(tokens & ((1ull << token) - 1)); }

  // Rows count in the low half of a word and tiles in the high half, so one scan serves both.
  DEVICE static void list_tiles() {
    const u32 first_expert = threadIdx.x * EXPERTS_PER_THREAD, warp = threadIdx.x / 32;
    u32 counts[EXPERTS_PER_THREAD], total = 0;
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_THREAD; ++i) {
      const u32 rows = rows_of(first_expert + i);
      total += counts[i] = rows | ceil_div(rows, C::TILE_TOKENS) << 16;
    }
    u32 before = sum_of_lower_lanes(total);
    if (lane_index() == 31) memory().warp_totals[warp] = before + total;
    __syncthreads();

    before += __reduce_add_sync(ALL_LANES, lane_index() < warp ? memory().warp_totals[lane_index()] : 0);
    if (threadIdx.x == C::THREADS - 1) memory().length = (before + total) >> 16;
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_THREAD; before += counts[i++]) {
      if (counts[i] != 0) memory().first_row[first_expert + i] = before;
#pragma unroll 1
      for (u32 tile = 0; tile < counts[i] >> 16; ++tile) memory().tiles[(before >> 16) + tile] = (first_expert + i) * 8 + tile;
    }
  }

  DEVICE static void place_slots(const Call<C>& call) {
    C::before_placing();
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < call.slots(); slot += C::THREADS) {
      const u32 expert = call.local_expert(slot), token = slot / C::TOP_K;
      const u64 tokens = tokens_of(expert);
      // The bit is missing for another rank's expert, and if another stream has changed the id since.
      const bool has_row = tokens >> token & 1;
      call.place_slot(slot, has_row ? call.place_of_row(memory().first_row[expert], __popcll(tokens), count_below(tokens, token)) : ResultPlace{});
    }
  }
};

// Transposes a warpgroup's 16-bit results into shared memory, in the layout that the next kernel
// reads. Bulk copies store them while the next tile is multiplied.
#pragma once
#include "gemm/tile_values.cuh"
#include "ptx/mma.cuh"

template <class C>
class StagedResults : protected TileValues<C> {
  using Base = TileValues<C>;
  using Base::chunk_of, Base::evaluate;
  using Value = typename C::Value;

  static constexpr u32 BUFFER_PANEL_BYTES = C::BUFFER_TOKENS * C::RESULT_ROW_BYTES;
  static_assert(sizeof(typename C::ResultValue) == 2 && C::ROW_GROUPS * C::OWN_PANELS * BUFFER_PANEL_BYTES <= C::RESULT_BYTES);

 public:
  using Base::Base;

  template <int WIDTH>
  DEVICE void write(const Sums<C, WIDTH>& sums) const { fill_buffer(sums, TokenFactors<C, WIDTH>(call, tile), 0); }

  DEVICE void finish_tile() const {
    publish_buffer();
    if (is_storing_thread()) copy_buffer_out();
  }

  DEVICE static void finish_kernel() { wait_for_bulk_stores(); }

 protected:
  using Base::call, Base::tile, Base::row_group, Base::first_panel, Base::rows_in, Base::sync_warpgroup;

  DEVICE void read_back(u32 panel, u32 chunk, Chunk<Value>& values) const { load_shared(values.words, buffered(panel, chunk)); }
  DEVICE void overwrite(u32 panel, u32 chunk, const Chunk<Value>& values) const { store_shared(buffered(panel, chunk), values.words); }

  DEVICE static bool is_storing_thread() { return threadIdx.x % 128 == 0; }
  DEVICE SharedAddress buffer() const { return dynamic_shared_memory() + C::RESULTS_AT + row_group * C::OWN_PANELS * BUFFER_PANEL_BYTES; }
  DEVICE SharedAddress buffered(u32 panel, u32 chunk) const { return buffer() + panel * BUFFER_PANEL_BYTES + 16 * chunk; }

  // With as many tokens as it holds, from `start` on.
  template <int WIDTH>
  DEVICE void fill_buffer(const Sums<C, WIDTH>& sums, const TokenFactors<C, WIDTH>& factors, u32 start) const {
    if (is_storing_thread()) wait_until_bulk_stores_have_read();
    sync_warpgroup();
    const u32 chunk = chunk_of(lane_index() / 8 % C::MATRICES), token = lane_index() % 8;
    const SharedAddress target = buffer() + chunk / C::RESULT_ROW_CHUNKS * BUFFER_PANEL_BYTES + token * C::RESULT_ROW_BYTES +
                                 swizzled_chunk<C::RESULT_ROW_BYTES>(chunk % C::RESULT_ROW_CHUNKS, token) * 16;
#pragma unroll
    for (u32 first = 0; first < C::BUFFER_TOKENS; first += 8) {
      if (start + first >= WIDTH) break;
      float values[C::MATRICES][2];
      evaluate(values, sums, factors, start + first);
      Pair matrices[C::MATRICES];
#pragma unroll
      for (u32 i = 0; i < C::MATRICES; ++i) matrices[i] = Value::round_pair(values[i][0], values[i][1]);
      store_matrices_transposed(target + first * C::RESULT_ROW_BYTES, matrices);
    }
  }

  DEVICE void publish_buffer() const {
    fence_async_proxy();
    sync_warpgroup();
  }

 private:
  DEVICE void copy_buffer_out() const {
#pragma unroll
    for (u32 i = 0; i < C::OWN_PANELS; ++i) {
      const u32 panel = first_panel() + i;
      if (panel >= C::RESULT_PANELS) break;
      bulk_store(rows_in(panel), buffer() + i * BUFFER_PANEL_BYTES, tile.count() * C::RESULT_ROW_BYTES);
    }
    commit_bulk_stores();
  }
};

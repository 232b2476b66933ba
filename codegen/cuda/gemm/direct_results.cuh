// Each warp stores its own results, into the next kernel's panels or into the output. This needs
// no bulk copies, and next to no shared memory.
#pragma once
#include "gemm/tile_values.cuh"
#include "ptx/mma.cuh"

template <class C>
class DirectResults : protected TileValues<C> {
  using Base = TileValues<C>;
  using Base::first_slab, Base::chunk_of, Base::evaluate, Base::first_panel, Base::rows_in;
  using Value = typename C::Value;
  using ResultValue = typename C::ResultValue;

  static constexpr bool WRITES_OUTPUT = !C::IS_ROUTED && C::IS_LAST;
  // Then the output's rows are not aligned to chunks, and the last chunk is partial.
  static constexpr bool IS_RAGGED = WRITES_OUTPUT && C::OUTPUT_WIDTH % 8 != 0;

  // A warp transposes four matrices at a time. The padding keeps their rows in different banks.
  static constexpr u32 SCRATCH_MATRIX_BYTES = 8 * 16 + 32;
  static_assert(C::MATH_WARPS * 4 * SCRATCH_MATRIX_BYTES <= C::RESULT_BYTES);

 public:
  using Base::Base;

  template <int WIDTH>
  DEVICE void write(const Sums<C, WIDTH>& sums) const {
    if constexpr (sizeof(ResultValue) == sizeof(float) || IS_RAGGED) {
      write_values<WIDTH>(sums);
    } else {
      write_chunks<WIDTH>(sums);
    }
  }

  DEVICE void finish_tile() const {}
  DEVICE static void finish_kernel() {}

 protected:
  using Base::call, Base::tile, Base::row_group, Base::sync_warpgroup;

  DEVICE void read_back(u32 panel, u32 chunk, Chunk<Value>& values) const {
    panel += first_panel();
    if (panel < C::RESULT_PANELS) values.load(reinterpret_cast<const Value*>(rows_in(panel)) + 8 * chunk);
  }

  DEVICE void overwrite(u32 panel, u32 chunk, const Chunk<Value>& values) const {
    panel += first_panel();
    store_if(panel < C::RESULT_PANELS, reinterpret_cast<u32*>(rows_in(panel)) + 4 * chunk, values.words);
  }

 private:
  DEVICE bool exists(u32 matrix) const {
    return first_slab * C::SLAB_CHUNKS + chunk_of(matrix) < (WRITES_OUTPUT ? C::OUTPUT_WIDTH / 8 : C::SLABS * C::SLAB_CHUNKS);
  }

  DEVICE bool has_channel(u32 matrix, u32 channel) const {
    return IS_RAGGED ? 8 * (first_slab * C::SLAB_CHUNKS + chunk_of(matrix)) + channel < C::OUTPUT_WIDTH : exists(matrix);
  }

  DEVICE u64 row_stride() const { return WRITES_OUTPUT ? call.output_stride : C::RESULT_ROW_CHUNKS * 8; }

  // A matrix's chunk of one of the tile's first 8 tokens.
  DEVICE ResultValue* place_of(u32 matrix, u32 token) const {
    const u32 chunk = first_slab * C::SLAB_CHUNKS + chunk_of(matrix);
    if (WRITES_OUTPUT) return reinterpret_cast<ResultValue*>(call.output_row(tile.first_row() + token)) + 8 * chunk;
    u32 in_row = chunk % C::RESULT_ROW_CHUNKS;
    if (sizeof(ResultValue) == 2) in_row = swizzled_chunk<C::RESULT_ROW_BYTES>(in_row, token);
    return reinterpret_cast<ResultValue*>(rows_in(chunk / C::RESULT_ROW_CHUNKS)) + token * row_stride() + 8 * in_row;
  }

  // A lane with no result loads something too, which saves a branch.
  template <class T>
  DEVICE const T* readable(bool is_result, const T* target) const { return is_result ? target : reinterpret_cast<const T*>(call.packed); }

  // Each lane stores its own values. In FP32 the 8 lanes with one token's channels fill a sector.
  template <int WIDTH>
  DEVICE void write_values(const Sums<C, WIDTH>& sums) const {
    const u32 own_token = lane_index() % 4 * 2;
    ResultValue* places[C::MATRICES];
    int tokens_left[C::MATRICES];
#pragma unroll
    for (u32 i = 0; i < C::MATRICES; ++i) {
      places[i] = place_of(i, own_token) + lane_index() / 4;
      tokens_left[i] = has_channel(i, lane_index() / 4) ? tile.count() - own_token : 0;
    }
    const TokenFactors<C, WIDTH> factors(call, tile);

#pragma unroll
    for (int first = 0; first < WIDTH; first += 8) {
      float values[C::MATRICES][2];
      evaluate(values, sums, factors, first);
      // Value i is of matrix i / 2, and of the lane's token i % 2.
      auto is_result = [&](int i) { return first + i % 2 < tokens_left[i / 2]; };
      auto target = [&](int i) { return places[i / 2] + (first + i % 2) * row_stride(); };
      if (WRITES_OUTPUT && call.accumulates()) {
#pragma unroll
        for (u32 i = 0; i < 2 * C::MATRICES; ++i) values[i / 2][i % 2] = __fadd_rn(values[i / 2][i % 2], load_value(readable(is_result(i), target(i))));
      }
#pragma unroll
      for (u32 i = 0; i < 2 * C::MATRICES; ++i) store_value_if(is_result(i), target(i), values[i / 2][i % 2]);
    }
  }

  // Of four matrices, lane 4g + t stores token g of matrix t.
  template <int WIDTH>
  DEVICE void write_chunks(const Sums<C, WIDTH>& sums) const {
    constexpr u32 TOKENS_AT_ONCE = 4 / C::MATRICES * 8;
    const u32 lane = lane_index(), matrix = lane % C::MATRICES, step = lane % 4 / C::MATRICES * 8;
    const SharedAddress scratch = dynamic_shared_memory() + C::RESULTS_AT + threadIdx.x / 32 * 4 * SCRATCH_MATRIX_BYTES;
    // Word i of a chunk is channels 2i and 2i + 1, so those rows of all four make up operand i.
    const SharedAddress transposed = scratch + lane % 8 / 2 * SCRATCH_MATRIX_BYTES + (lane / 8 * 2 + lane % 2) * 16;
    ResultValue* place = place_of(matrix, lane / 4) + step * row_stride();
    const int tokens_left = exists(matrix) ? tile.count() - step - lane / 4 : 0;
    const TokenFactors<C, WIDTH> factors(call, tile);

#pragma unroll
    for (int first = 0; first < WIDTH; first += TOKENS_AT_ONCE) {
      __syncwarp();
#pragma unroll
      for (u32 group = 0; group < 4 / C::MATRICES && first + 8 * group < WIDTH; ++group) {
        float values[C::MATRICES][2];
        evaluate(values, sums, factors, first + 8 * group);
#pragma unroll
        for (u32 i = 0; i < C::MATRICES; ++i) {
          const SharedAddress word = scratch + (group * C::MATRICES + i) * SCRATCH_MATRIX_BYTES + lane * 4;
          store_shared(word, Value::round_pair(values[i][0], values[i][1]));
        }
      }
      __syncwarp();
      Chunk<Value> chunk;
      load_matrices_transposed(chunk.words, transposed);
      put_chunk(first < tokens_left, reinterpret_cast<Value*>(place + first * row_stride()), chunk);
    }
  }

  DEVICE void put_chunk(bool is_result, Value* target, Chunk<Value> chunk) const {
    if (WRITES_OUTPUT && call.accumulates()) chunk = chunk.plus(load_chunk(readable(is_result, target)));
    store_if(is_result, reinterpret_cast<u32*>(target), chunk.words);
  }
};

// The activations of a per-slot GEMM that rotates or quantizes them in shared memory. Every block repeats that,
// which saves a launch.
#pragma once
#include "gemm/per_slot.cuh"
#include "quantize/chunk.cuh"

template <class C>
class QuantizedRow {
  static constexpr u32 CHUNKS = (C::IS_FIRST ? C::HIDDEN : C::INTERMEDIATE) / 8, PADDED_CHUNKS = C::SLOT_BYTES / 16;
  static constexpr u32 ROTATION = C::IS_FIRST ? C::INPUT_ROTATION : C::INTERMEDIATE_ROTATION;

 public:
  DEVICE QuantizedRow(const Call<C>& call, u32 expert) : scale(encode_scale(call, expert, !C::IS_FIRST)) {}

  DEVICE static u32 input_row(u32 token) { return token / C::INPUT_ROWS; }
  DEVICE static bool is_copied(const QuantizeCall<C>& call) { return !call.has_codes(); }
  DEVICE static bool is_copied(const Call<C>&) { return true; }

  // The whole block must take part. Each thread takes the chunks that it copied, so no barrier is
  // needed before this.
  DEVICE void finish(const Call<C>&, SharedAddress rows, u32, Copiers copiers) const {
#pragma unroll
    for (u32 i = 0; i < C::TOKENS; ++i) {
      auto load = [&](u32 chunk) {
        ValueChunk<C> values;
        load_shared(values.words, rows + i * C::SLOT_STRIDE + 16 * chunk);
        return values;
      };
      const float outer = outer_scale(i, copiers, load);
      fill(rows + i * C::SLOT_STRIDE, copiers, load, [&](const ValueChunk<C>& values) { return quantize_chunk<C, ROTATION>(values, outer); });
    }
  }

  DEVICE void finish(const QuantizeCall<C>& call, SharedAddress row, u32 token, Copiers copiers) const {
    if (is_copied(call)) return finish(static_cast<const Call<C>&>(call), row, token, copiers);
    auto load = [&](u32 chunk) { return load_given(call, input_row(token), chunk); };
    const float outer = outer_scale(0, copiers, [&](u32 chunk) { return decoded<C>(load(chunk)); });
    fill(row, copiers, load, [&](const Given<C>& given) { return quantize_given<C>(given, outer); });
  }

 private:
  // What `quantize_chunk` needs to know of a row. Until the multiplication, a warp's sums can hold
  // its largest magnitude.
  template <class Load>
  DEVICE float outer_scale(u32 index, Copiers copiers, Load load) const {
    if constexpr (!C::Quantizer::SPANS_ROW) return scale;
    const u32 warp = threadIdx.x / 32, other = min(lane_index(), WARPS<C> - 1);
    const u32 own = copiers.has_row ? largest_in_chunks<CHUNKS, ROTATION>(load, copiers.thread, copiers.threads) : 0;
    const u32 in_warp = __reduce_max_sync(ALL_LANES, own);
    if (lane_index() == 0) store_shared(sums_of<C>(warp, index, 0), in_warp);
    __syncthreads();
    u32 largest[1];
    load_shared(largest, sums_of<C>(other, index, 0));
    const bool shares_row = other % C::TEAM_WARPS / C::SPLITS == warp % C::TEAM_WARPS / C::SPLITS;
    return __uint_as_float(__reduce_max_sync(ALL_LANES, shares_row ? largest[0] : 0));
  }

  // Whole warps call `convert`, and lanes in the padding or past it bring zeros.
  template <class Load, class Convert>
  DEVICE static void fill(SharedAddress row, Copiers copiers, Load load, Convert convert) {
#pragma unroll 1
    for (u32 chunk = copiers.thread; copiers.has_row && chunk - lane_index() < PADDED_CHUNKS; chunk += copiers.threads) {
      decltype(load(0u)) loaded = {};
      if (chunk < CHUNKS) loaded = load(chunk);
      const ValueChunk<C> converted = convert(loaded);
      if (chunk < PADDED_CHUNKS) store_shared(row + 16 * chunk, converted.words);
    }
  }

  const float scale;
};

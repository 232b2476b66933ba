// The results of a first GEMM whose tiles hold whole groups of 128 channels. It turns them into the
// E4M3 codes and scales that `fp8_intermediate.cuh` would, on their way out of its buffer.
#pragma once
#include "gemm/sm90_staged_results.cuh"
#include "quantize/chunk.cuh"
#include "quantize/fp8_rows.cuh"

template <class C>
class Fp8Results : public StagedResults<C> {
  using Base = StagedResults<C>;
  using Base::call, Base::tile, Base::row_group, Base::first_panel, Base::rows_in, Base::read_back;
  using Quantizer = typename C::Quantizer;

  static constexpr u32 ROW_BYTES = INTERMEDIATE_ROW_BYTES, ROW_CHUNKS = ROW_BYTES / 16, GROUP_PANELS = 4;
  // A team is the warpgroups that share a group.
  static constexpr u32 TEAM_WARPGROUPS = GROUP_PANELS / C::OWN_PANELS, TEAM_THREADS = TEAM_WARPGROUPS * 128;
  static_assert(!Quantizer::SPANS_ROW && C::ROW_GROUPS % TEAM_WARPGROUPS == 0 && C::RESULT_PANELS % GROUP_PANELS == 0);

 public:
  DEVICE Fp8Results(const Call<C>& call, const Tile& tile, const Share<C>& share) : Base(call, tile, share) {}

  template <int WIDTH>
  DEVICE void write(const Sums<C, WIDTH>& sums) const {
    sync_team();  // the previous tile's have been read
    Base::template write<WIDTH>(sums);
  }

  // Lane 8p + t takes panel p of the group, for token t of its warp's eight.
  DEVICE void finish_tile() const {
    const float calibrated = encode_scale(call, 0, 1);
    const u32 panel = lane_index() / 8, before_own = row_group % TEAM_WARPGROUPS * C::OWN_PANELS;
    u8* unit = rows_in(first_panel() - before_own + panel / 2 * 2);
    sync_team();
#pragma unroll 1
    for (u32 first = warp_uniform(threadIdx.x % TEAM_THREADS / 32 * 8); first < tile.count(); first += TEAM_THREADS / 4) {
      const u32 token = min(first + lane_index() % 8, tile.count() - 1);
      ValueChunk<C> values[ROW_CHUNKS];
      u32 magnitudes = 0;
#pragma unroll
      for (u32 i = 0; i < ROW_CHUNKS; ++i) {
        read_back(panel - before_own, token * ROW_CHUNKS + swizzled_chunk<ROW_BYTES>(i, token), values[i]);
        magnitudes = largest_magnitudes(values[i], magnitudes);
      }
      const Quantizer own(Quantizer::IS_CALIBRATED ? calibrated : largest_in_group(magnitudes));
      const bool exists = first + lane_index() % 8 < tile.count();
      u8* row = unit + token * ROW_BYTES;
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        u32 codes[4];
#pragma unroll
        for (u32 j = 0; j < 4; ++j) codes[j] = interleaved(four_codes(own, values[2 * i], j / 2 * 4), four_codes(own, values[2 * i + 1], j / 2 * 4), j % 2);
        store_if(exists, reinterpret_cast<u32*>(row + 16 * swizzled_chunk<ROW_BYTES>(panel % 2 * 2 + i, token)), codes);
      }
      if constexpr (Quantizer::SPANS_GROUPS) store_if(exists && panel == 0, reinterpret_cast<float*>(row + u64(tile.experts_rows) * ROW_BYTES), own.scale);
    }
  }

 private:
  DEVICE void sync_team() const { sync_threads<TEAM_THREADS>(1 + C::MATH_WARPGROUPS + row_group / TEAM_WARPGROUPS); }

  DEVICE static float largest_in_group(u32 magnitudes) {
    magnitudes = max_u16x2(magnitudes, __shfl_xor_sync(ALL_LANES, magnitudes, 8));
    magnitudes = max_u16x2(magnitudes, __shfl_xor_sync(ALL_LANES, magnitudes, 16));
    return C::Value::low_value(larger_half(magnitudes));
  }
};

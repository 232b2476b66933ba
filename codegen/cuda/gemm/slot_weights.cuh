// How a warp of the per-slot GEMM streams packed weights. A stage of its ring has the codes of the
// tile's strips of one unit, and then their scales.
#pragma once
#include "call.cuh"
#include "pack/packed.cuh"

template <class C>
class SlotWeights {
 public:
  using Fragment = ::Fragment<C>;
  static constexpr u32 STEP_UNITS = 1;

  using Second = typename C::LastMatrix;
  static constexpr u64 SECOND_MATRIX_BYTES = u64(Second::SLABS) * Second::UNITS * Second::UNIT_BYTES;
  DEVICE static const u8* second_matrix(const Call<C>& call, u32 expert) { return call.packed + slab_offset<Second>(expert, 0); }

  DEVICE void aim_at(const Call<C>& call, u32 expert, u32 first_strip, u32 first_unit) {
    const u32 strip = first_strip % STRIPS_PER_SLAB;
    const u8* unit = call.packed + slab_offset<C>(expert, first_strip / STRIPS_PER_SLAB) + first_unit * C::UNIT_BYTES + lane_index() * 16;
    codes = unit + strip * C::STRIP_CODE_BYTES;
    scales = unit + C::UNIT_SCALES_AT + strip * C::STRIP_SCALE_BYTES;
  }

  // Starts the copies of the next unit, if there is one.
  DEVICE void load(SharedAddress stage, bool exists) {
    const SharedAddress target = stage + lane_index() * 16;
#pragma unroll
    for (u32 byte = 0; byte < SCALES_AT; byte += WARP_COPY_BYTES) {
      if (exists && (byte + WARP_COPY_BYTES <= SCALES_AT || byte + lane_index() * 16 < SCALES_AT)) copy_16_async(target + byte, codes + byte);
    }
#pragma unroll
    for (u32 byte = 0; byte < SCALE_BYTES; byte += WARP_COPY_BYTES) {
      if (exists && byte + lane_index() * 16 < SCALE_BYTES) copy_16_async(target + SCALES_AT + byte, scales + byte);
    }
    codes += C::UNIT_BYTES;
    scales += C::UNIT_BYTES;
  }

  // Reads the codes of the unit that is so far past the next into L2.
  DEVICE void prefetch(u32 units) const { prefetch_to_l2(codes - lane_index() * 16 + units * C::UNIT_BYTES, SCALES_AT); }

  DEVICE static void read(Fragment& fragment, SharedAddress stage, u32 strip, u32 /*unit*/) {
    fragment.load(stage + strip * C::STRIP_CODE_BYTES, stage + SCALES_AT + strip * C::STRIP_SCALE_BYTES);
  }

 private:
  static constexpr u32 WARP_COPY_BYTES = 32 * 16;
  static constexpr u32 SCALES_AT = C::STRIPS * C::STRIP_CODE_BYTES, SCALE_BYTES = C::STAGE_BYTES - SCALES_AT;

  // This lane's share of the next unit.
  const u8* codes;
  const u8* scales;
};

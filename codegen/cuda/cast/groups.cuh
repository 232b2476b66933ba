// Act-order scales. Neighbouring columns are of different groups, so each weight reads its own
// entry from global memory, through L1.
#pragma once
#include "cast/scaling.cuh"
#include "ptx/memory.cuh"

// A unit has a u16 group index for each of its 64 columns, for rows g and again for rows g + 8.
constexpr u32 UNIT_INDEX_BYTES = 2 * 64 * sizeof(u16);
// A strip has an entry for each group and row, as [group][g][half].
constexpr u32 GROUP_ENTRY_BYTES = 16 * sizeof(u32);

// An entry is an FP32 scale. One that comes with a zero point has its lowest bits to spare for it.
template <class Value, u32 ZERO_POINT_BITS>
struct GroupEntries {
  static constexpr u32 ZERO_POINT_MASK = (1 << ZERO_POINT_BITS) - 1;

  u32 at[4][2];

  // `words` are the addresses of the unit's indices and of the strip's entries. Unless the matrix
  // is gated, both rows have the same indices.
  DEVICE GroupEntries(const u32* words, int slice, bool gated) {
    auto address = [&](int first) { return reinterpret_cast<const u8*>(u64(words[first + 1]) << 32 | words[first]); };
    const u8* indices = address(0) + (slice * 16 + lane_index() % 4 * 2) * sizeof(u16);
    const u8* entries = address(2) + lane_index() / 4 * 2 * sizeof(u32);
    u32 groups[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      groups[i] = i % 2 && !gated ? groups[i & 2] : load_constant(indices + i % 2 * UNIT_INDEX_BYTES / 2 + i / 2 * 8 * sizeof(u16));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 group = u16(groups[i / 2] >> i % 2 * 16);
      at[i / 2][i % 2] = load_constant(entries + u64(group) * GROUP_ENTRY_BYTES + i / 2 % 2 * sizeof(u32));
    }
  }

  // `minus_zeros` is minus what each row's registers hold for the code 0, and codes of row g + 8 lie at `odd_place`.
  DEVICE void subtract_zero_points(Pair (&a)[4], Pair minus_zeros, u32 odd_place) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 place = i % 2 * odd_place, points = permute_bytes(at[i][0], at[i][1], 0x5410) << place;
      const Pair minus_points = mask_and_set(points, ZERO_POINT_MASK * 0x10001 << place, u16(minus_zeros >> i % 2 * 16) * 0x10001u);
      a[i] = Scaling<Value>::add_pairs(a[i], minus_points);
    }
  }

  DEVICE WideSlice scales() const {
    WideSlice scales;
#pragma unroll
    for (int i = 0; i < 8; ++i) scales.at[i / 2][i % 2] = __uint_as_float(at[i / 2][i % 2] & ~ZERO_POINT_MASK);
    return scales;
  }
};

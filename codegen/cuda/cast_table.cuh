// Looks up the eight nibbles of a word in a table of 16 values. The whole warp must take part.
#pragma once
#include "cast_scaling.cuh"

struct Table {
  Value entries[16];

  // Byte permutes alone would saturate the integer pipe, and shuffles alone the path to shared
  // memory, so each looks up half of the codes.
  DEVICE void look_up(u32 codes, Pair (&a)[4]) const {
    const u32 lows = permuted(codes, 0), highs = permuted(codes, 1);
    a[0] = permute_bytes(lows, highs, 0x5140);
    a[1] = permute_bytes(lows, highs, 0x7362);
    a[2] = shuffled(own_entry(), codes, 4) + shuffled(own_entry(), codes, 5) * 0x10000;
    a[3] = shuffled(own_entry(), codes, 6) + shuffled(own_entry(), codes, 7) * 0x10000;
  }

  // A shuffle brings a whole FP32, where permuted bytes would have to be widened.
  DEVICE WideSlice look_up_wide(u32 codes) const {
    WideSlice values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i / 2][i % 2] = shuffled(low_value(own_entry()), codes, i);
    return values;
  }

 private:
  // The low or the high bytes of eight entries.
  DEVICE u64 bytes(int first, int byte) const {
    u64 all = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) all |= u64(entries[first + i] >> 8 * byte & 0xFF) << 8 * i;
    return all;
  }

  // One byte of the entries of the first four nibbles. A nibble's low bits choose within each half
  // of the table, and its top bit between the two.
  DEVICE u32 permuted(u32 codes, int byte) const {
    auto among = [&](u64 eight) { return permute_bytes(u32(eight), u32(eight >> 32), codes & 0x7777); };
    return permute_bytes(among(bytes(0, byte)), among(bytes(8, byte)), mask_and_set(codes >> 1, 0x4444, 0x3210));
  }

  // Entry `lane % 16`, worked out once, outside the main loop.
  DEVICE u32 own_entry() const {
    auto own = [&](int byte) { return u32((threadIdx.x & 8 ? bytes(8, byte) : bytes(0, byte)) >> threadIdx.x % 8 * 8) & 0xFF; };
    return own(0) | own(1) << 8;
  }

  // A shuffle reads five bits of its index. Lanes l and l + 16 hold the same, so none need a mask.
  template <class T>
  DEVICE static T shuffled(T own, u32 codes, int nibble) {
    return __shfl_sync(ALL_LANES, own, codes >> 4 * nibble);
  }
};

// Looks up the eight nibbles of a word in a table of up to 16 values. The whole warp must take part.
#pragma once
#include "cast/scaling.cuh"

template <class Value, int COUNT>
class Table {
 public:
  // Left to the optimiser, this would be repeated for every slice, and nearly double the time to compile.
  __device__ constexpr Table(const u16 (&entries)[COUNT]) {
    for (int i = 0; i < 16; ++i) {
      low.halves[i / 8] |= u64(entries[i % COUNT] & 0xFF) << i % 8 * 8;
      high.halves[i / 8] |= u64(entries[i % COUNT] >> 8) << i % 8 * 8;
    }
  }

  // For 16 values byte permutes alone would saturate the integer pipe, and shuffles alone the path to
  // shared memory, so each looks up half of the codes.
  DEVICE void look_up(u32 codes, Pair (&a)[4]) const {
    permute(codes, a[0], a[1]);
    if constexpr (COUNT <= 8) return permute(codes >> 16, a[2], a[3]);
    const u32 own = own_entry();
    a[2] = shuffled(own, codes, 4) + shuffled(own, codes, 5) * 0x10000;
    a[3] = shuffled(own, codes, 6) + shuffled(own, codes, 7) * 0x10000;
  }

  // A shuffle brings a whole FP32, where permuted bytes would have to be widened.
  DEVICE WideSlice look_up_wide(u32 codes) const {
    const float own = Value::low_value(own_entry());
    WideSlice values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i / 2][i % 2] = shuffled(own, codes, i);
    return values;
  }

 private:
  // One byte of each entry.
  struct Bytes {
    u64 halves[2];

    // Those of the first four nibbles. A nibble's low bits choose within each half of the table, and
    // its top bit between the two.
    DEVICE u32 permuted(u32 codes) const {
      auto among = [&](u64 eight) { return permute_bytes(u32(eight), u32(eight >> 32), COUNT <= 8 ? codes : codes & 0x7777); };
      if constexpr (COUNT <= 8) return among(halves[0]);
      return permute_bytes(among(halves[0]), among(halves[1]), mask_and_set(codes >> 1, 0x4444, 0x3210));
    }

    DEVICE u32 own() const {
      const u64 first = halves[0], second = halves[1];
      return u32((threadIdx.x & 8 ? second : first) >> threadIdx.x % 8 * 8) & 0xFF;
    }
  } low = {}, high = {};

  DEVICE void permute(u32 codes, Pair& first, Pair& second) const {
    const u32 lows = low.permuted(codes), highs = high.permuted(codes);
    first = permute_bytes(lows, highs, 0x5140), second = permute_bytes(lows, highs, 0x7362);
  }

  // Entry `lane % 16`, worked out once, outside the main loop.
  DEVICE u32 own_entry() const { return low.own() | high.own() << 8; }

  // A shuffle reads five bits of its index. Lanes l and l + 16 hold the same, so none need a mask.
  template <class T>
  DEVICE static T shuffled(T own, u32 codes, int nibble) {
    return __shfl_sync(ALL_LANES, own, codes >> 4 * nibble);
  }
};

// Turns an FP32 scale into two BF16s, such that `Scaling::multiply_by_sum` gives each element of up
// to 4 significant bits the same weight as a product in FP32 that is then rounded.
//
// Such elements have 8 mantissas, so their weights change only at a few scales between two BF16s.
// The rounded remainder, or one of its four neighbours, lies on the same side of each of those as the
// scale does. That holds for all 2^23 mantissas of a scale.
#pragma once
#include "ptx/arithmetic.cuh"

struct PairedScale {
  u32 head, tail;

  DEVICE explicit PairedScale(float scale) : head(round_to_bf16x2(scale, 0.0f)) {
    const u32 nearest = round_to_bf16x2(scale - low_half(head), 0.0f);
#pragma unroll 1
    for (u32 tries = 0; tries < 5; ++tries) {
      tail = u16(tries % 2 ? nearest + (tries + 1) / 2 : nearest - tries / 2);
      if (rounds_like(scale)) return;
    }
    tail = nearest;  // the scale is negligible, and its products underflow
  }

 private:
  DEVICE bool rounds_like(float scale) const {
    bool all = true;
#pragma unroll
    for (u32 eighths = 0; eighths < 8; eighths += 2) {
      // Below 1, so that no product overflows.
      const bf16x2 elements = 0x3F103F00 + eighths * 0x00100010;
      const bf16x2 weights = fma_bf16x2(elements, repeat_low(head), mul_bf16x2(elements, repeat_low(tail)));
      all &= weights == round_to_bf16x2(low_half(elements) * scale, high_half(elements) * scale);
    }
    return all;
  }
};

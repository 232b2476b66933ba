// Rounds weights to E4M3, with ties away from zero.
//
// The cast leaves each as a BF16 that is 2^120 times too small. Its exponent field is then the E4M3's,
// subnormals included, so bits 10 to 4 are the code's magnitude and bit 3 is half a step.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/memory.cuh"

// Four codes, in the order of `cast/fp8.cuh`.
DEVICE u32 rounded_codes(bf16x2 front, bf16x2 back) {
  const u32 sixteen = 16 + opaque_zero();  // a shift would join the masks on their pipe, which is the fuller one
  const u32 magnitudes = permute_bytes(front * sixteen + 0x00800080, back * sixteen + 0x00800080, 0x7351);
  return mask_and_set(permute_bytes(front, back, 0x7351), 0x80808080, magnitudes);
}

// What those codes are worth, for a main loop in 16 bits.
template <class Value>
DEVICE Pair rounded_values(bf16x2 weights) {
  if constexpr (!Value::IS_F16) return mul_bf16x2((weights + 0x00080008) & 0xFFF0FFF0, 0x7B807B80);
  return mul_f16x2(mask_and_set(weights, 0x80008000, (weights * 8 + 0x00400040) & 0x3F803F80), 0x5C005C00);
}

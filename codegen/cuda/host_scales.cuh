// Block scales as the host stores them. Every value is exact in FP32.
#pragma once
#include "ptx_arithmetic.cuh"

DEVICE float decode_f32(const u8* scales, u64 index) { return reinterpret_cast<const float*>(scales)[index]; }

DEVICE float decode_f16(const u8* scales, u64 index) {
  return f16_to_float(reinterpret_cast<const u16*>(scales)[index]);
}

DEVICE float decode_bf16(const u8* scales, u64 index) {
  return low_half(reinterpret_cast<const bf16*>(scales)[index]);
}

DEVICE float decode_ue8m0(const u8* scales, u64 index) {
  const u32 byte = scales[index];
  return byte == 0 ? 0x1p-127f : __uint_as_float(byte << 23);
}

DEVICE float decode_e4m3(const u8* scales, u64 index) {
  const u32 byte = scales[index];
  if ((byte & 0x7F) == 0x7F) return __uint_as_float(0x7FC00000);
  // As an FP32 these bits are 2^120 too small, subnormals included.
  return __uint_as_float((byte & 0x80) << 24 | (byte & 0x7F) << 20) * 0x1p120f;
}

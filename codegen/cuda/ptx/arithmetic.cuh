// Packed 16-bit arithmetic, bit operations, conversions and approximate functions.
#pragma once
#include "types.cuh"

// All 16-bit arithmetic keeps subnormals, which the casts rely on.
DEVICE bf16x2 fma_bf16x2(bf16x2 a, bf16x2 b, bf16x2 c) {
  bf16x2 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DEVICE bf16x2 mul_bf16x2(bf16x2 a, bf16x2 b) {
#if __CUDA_ARCH__ < 900
  return fma_bf16x2(a, b, 0x80008000);  // adding -0 changes nothing, not even the sign of a zero
#else
  bf16x2 product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
#endif
}

DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DEVICE u32 mul_f16x2(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// `word & mask | bits`. Written in C++ with two constants, it takes two instructions.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// Each of the selector's low four nibbles, which must be below 8, picks a byte of `high:low`.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// ptxas folds these two into the operand of the multiply that follows.
DEVICE bf16x2 repeat_low(bf16x2 pair) {
  bf16x2 repeated;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(repeated) : "r"(pair));
  return repeated;
}

DEVICE bf16x2 repeat_high(bf16x2 pair) {
  bf16x2 repeated;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(repeated) : "r"(pair));
  return repeated;
}

DEVICE bf16x2 round_to_bf16x2(float low, float high) {
  bf16x2 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 round_to_f16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// From sm_89 on. It saturates.
DEVICE u16 round_to_e4m3x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 max_u16x2(u32 a, u32 b) {
#if __CUDA_ARCH__ < 900
  return max(a & 0xFFFF, b & 0xFFFF) | max(a & 0xFFFF0000, b & 0xFFFF0000);
#else
  u32 greatest;
  asm("max.u16x2 %0, %1, %2;" : "=r"(greatest) : "r"(a), "r"(b));
  return greatest;
#endif
}

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Unlike fminf and fmaxf, these pass a NaN on, so that a clamp cannot hide one.
DEVICE float min_or_nan(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

DEVICE float max_or_nan(float a, float b) {
  float greatest;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(greatest) : "f"(a), "f"(b));
  return greatest;
}

DEVICE float approximate_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

DEVICE float approximate_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// The exact forms of these two call a subroutine, and any call serialises a kernel's wgmmas.
DEVICE float approximate_quotient(float dividend, float divisor) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend), "f"(divisor));
  return quotient;
}

DEVICE float approximate_root(float x) {
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

// Written in C++, the product would be hoisted out of loops and held in two registers.
DEVICE const u8* offset_by_chunks(const u8* base, u32 chunks) {
  const u8* address;
  asm("mad.wide.u32 %0, %1, 16, %2;" : "=l"(address) : "r"(chunks), "l"(base));
  return address;
}

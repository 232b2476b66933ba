// Packed BF16 arithmetic, conversions and approximate functions.
#pragma once
#include "types.cuh"

// BF16 arithmetic keeps subnormals, which the casts rely on.
DEVICE bf16x2 mul_bf16x2(bf16x2 a, bf16x2 b) {
  bf16x2 product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

DEVICE bf16x2 fma_bf16x2(bf16x2 a, bf16x2 b, bf16x2 c) {
  bf16x2 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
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

// Written in C++, the product would be hoisted out of loops and held in two registers.
DEVICE const u8* offset_by_chunks(const u8* base, u32 chunks) {
  const u8* address;
  asm("mad.wide.u32 %0, %1, 16, %2;" : "=l"(address) : "r"(chunks), "l"(base));
  return address;
}

// Ways to apply a scale, which the generated casts are made of; see `codegen/src/cast`. A lane's
// slice is four pairs of columns: a[0] and a[2] of row g, and a[1] and a[3] of row g + 8.
#pragma once
#include "ptx/arithmetic.cuh"

// An FP32 for each of a lane's weights in a slice.
struct WideSlice {
  float at[4][2];
};

// A generated matrix inherits these.
template <class Value>
struct Scaling {
  DEVICE static Pair mul_pairs(Pair a, Pair b) { return Value::IS_F16 ? mul_f16x2(a, b) : mul_bf16x2(a, b); }
  DEVICE static Pair fma_pairs(Pair a, Pair b, Pair c) { return Value::IS_F16 ? fma_f16x2(a, b, c) : fma_bf16x2(a, b, c); }
  DEVICE static Pair add_pairs(Pair a, Pair b) { return fma_pairs(a, Value::IS_F16 ? 0x3C003C00 : 0x3F803F80, b); }

  // A value that has row g's in its low half and row g + 8's in its high half, for a[index].
  DEVICE static Pair of_row(Pair rows, int index) { return index % 2 ? repeat_high(rows) : repeat_low(rows); }

  DEVICE static void add_by_row(Pair (&a)[4], Pair offsets) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = add_pairs(a[i], of_row(offsets, i));
  }

  DEVICE static void multiply_by_row(Pair (&a)[4], Pair scales) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = mul_pairs(a[i], of_row(scales, i));
  }

  DEVICE static void multiply_add_by_row(Pair (&a)[4], Pair scales, Pair offsets) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = fma_pairs(a[i], of_row(scales, i), of_row(offsets, i));
  }

  DEVICE static bf16x2 truncate_to_bf16x2(float low, float high) {
    return permute_bytes(__float_as_uint(low), __float_as_uint(high), 0x7632);
  }

  DEVICE static void multiply_by_sum(bf16x2 (&a)[4], bf16x2 heads, bf16x2 tails) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = fma_bf16x2(a[i], of_row(heads, i), mul_bf16x2(a[i], of_row(tails, i)));
  }

  // An F16 is a BF16 head plus a tail of 3 bits. An element of up to 5 bits times the tail is exact,
  // so the FMA rounds once. Slices that share a scale share its split, too.
  DEVICE static void multiply_by_split_f16(bf16x2 (&a)[4], u32 scales, float low_factor, float high_factor) {
    const float low = f16_to_float(u16(scales)) * low_factor, high = f16_to_float(u16(scales >> 16)) * high_factor;
    const bf16x2 heads = truncate_to_bf16x2(low, high);
    multiply_by_sum(a, heads, truncate_to_bf16x2(low - low_half(heads), high - high_half(heads)));
  }

  DEVICE static WideSlice widen(const Pair (&a)[4]) {
    WideSlice values;
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i][0] = Value::low_value(a[i]), values.at[i][1] = Value::high_value(a[i]);
    return values;
  }

  DEVICE static WideSlice by_row(const u32* rows) {
    const float low = __uint_as_float(rows[0]), high = __uint_as_float(rows[1]);
    return {{{low, low}, {high, high}, {low, low}, {high, high}}};
  }

  DEVICE static void multiply_and_round(const WideSlice& values, const WideSlice& scales, Pair (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = Value::round_pair(values.at[i][0] * scales.at[i][0], values.at[i][1] * scales.at[i][1]);
  }

  DEVICE static void multiply_add_and_round(const WideSlice& values, const WideSlice& scales, const WideSlice& offsets, Pair (&a)[4]) {
    auto weight = [&](int i, int j) { return fmaf(values.at[i][j], scales.at[i][j], offsets.at[i][j]); };
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = Value::round_pair(weight(i, 0), weight(i, 1));
  }
};

// Conversions of the layer's 16-bit type, which IS_F16 names.
#pragma once
#include "ptx_arithmetic.cuh"

DEVICE float low_value(Pair pair) { return IS_F16 ? f16_to_float(u16(pair)) : low_half(pair); }
DEVICE float high_value(Pair pair) { return IS_F16 ? f16_to_float(u16(pair >> 16)) : high_half(pair); }
DEVICE Pair round_pair(float low, float high) { return IS_F16 ? round_to_f16x2(low, high) : round_to_bf16x2(low, high); }

// The functions of the expression language that CUDA does not have.
#pragma once
#include "ptx_arithmetic.cuh"

DEVICE float softplus(float x) { return max_or_nan(x, 0.0f) + log1pf(expf(-fabsf(x))); }

// Routers use the precise forms, since a last bit can decide between two experts.
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// Epilogues use these: their result is rounded to BF16, which hides a few FP32 ulps.
DEVICE float fast_exp(float x) { return approximate_exp2(x * 1.44269504f); }
DEVICE float fast_sigmoid(float x) { return approximate_reciprocal(1.0f + fast_exp(-x)); }

// The functions of the expression language that CUDA does not have.
#pragma once
#include "ptx_arithmetic.cuh"

DEVICE float softplus(float x) { return max_or_nan(x, 0.0f) + log1pf(expf(-fabsf(x))); }

// Routers use the precise forms, since a last bit can decide between two experts.
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// Epilogues use these: their result is rounded to BF16, which hides a few FP32 ulps.
DEVICE float fast_exp(float x) { return approximate_exp2(x * 1.44269504f); }
DEVICE float fast_sigmoid(float x) { return approximate_reciprocal(1.0f + fast_exp(-x)); }

// A minimax ratio, good to 5 ulps up to 7.3, where tanh is within 8 ulps of 1. From there on it is a
// line, which the clamp cuts off. A branch would cost more, and keep the products from being fused.
DEVICE float fast_tanh(float x) {
  const float z = fminf(x * x, 7.3f * 7.3f);
  const float above = 1.0f + z * (0.129303575f + z * (2.95581063e-3f + z * 1.14751465e-5f));
  const float below = 1.0f + z * (0.462636113f + z * (2.38357987e-2f + z * (2.39315355e-4f + z * 2.47324294e-7f)));
  return max_or_nan(min_or_nan(x * (above * approximate_reciprocal(below)), 1.0f), -1.0f);
}

// Follows the packer. It stores each expert's G for both GEMMs, and divides its multipliers by them.
#pragma once
#include "pack/packed.cuh"

// `InputScaleArguments` in Rust mirrors it.
struct InputScaleCall {
  u8* packed;
  const float* input_scales[2];  // by GEMM: the first expert's, or the layer's
  u32 first_expert;
  u32 experts;
};

template <class Matrix>
DEVICE void apply_input_scale(const InputScaleCall& call, u32 index, bool divides) {
  const u32 expert = call.first_expert + index, gemm = Matrix::IS_FIRST ? 0 : 1;
  const float stored = call.input_scales[gemm][Matrix::INPUT_SCALES_PER_EXPERT ? index : 0];
  const float encode_scale = divides ? stored : 1.0f / stored;
  reinterpret_cast<float*>(call.packed + Matrix::ENCODE_SCALES_AT)[2 * expert + gemm] = encode_scale;
  for (u32 half = 0; half < (Matrix::GATED ? 2 : 1); ++half) {
    *reinterpret_cast<float*>(call.packed + record_offset<Matrix>(expert, Matrix::PROJECTION + half)) /= encode_scale;
  }
}

template <class C>
DEVICE void pack_input_scales(const InputScaleCall& call) {
  for (u32 index = threadIdx.x; index < call.experts; index += C::THREADS) {
    apply_input_scale<typename C::FirstMatrix>(call, index, C::FIRST_INPUT_SCALE_DIVIDES);
    if constexpr (!C::FirstMatrix::IS_LAST) apply_input_scale<typename C::LastMatrix>(call, index, C::SECOND_INPUT_SCALE_DIVIDES);
  }
}

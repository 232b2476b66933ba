// What the pack kernel is given, and how it reads the host's tensors.
#pragma once
#include "pack/packed.cuh"

enum class PackStep : u32 { ForgetScales, ScanGateUp, ScanDown, PackGateUp, PackDown, CopyParameter };

// The last of these that occurs is reported, as it may have caused earlier ones.
enum class PackFault : u32 {
  None,
  ScaleTooSmall,
  ScaleTooLarge,
  WeightNotFinite,
  GroupOutOfRange,
  ZeroPointTooLarge,
  GlobalScaleNotFinite,
  OffsetNotFinite,
  ScaleNotFinite,
};

// The tensors of one projection, from expert `first_expert` on. `PackArguments` in Rust mirrors these.
struct HostTensors {
  const u8* weights;
  const u8* scales;
  const u8* zero_points;
  const u8* offsets;
  const u32* group_indices;
  const u16* biases;
  const float* global_scales;  // or the parameter to copy
  u64 global_scale_stride;
};

struct PackCall {
  u8* packed;
  HostTensors halves[2];  // of rows g and of rows g + 8: the gate and the up, or one projection twice
  u32 first_expert;
  u32 experts;
  PackStep step;
  u32 parameter;
};

// What a block of weights shares.
struct HostBlock {
  float scale;
  u32 zero_point;
  float offset;
};

// One projection of one expert, as the host stores it.
template <class Matrix>
struct HostMatrix {
  static constexpr u32 BLOCKS_PER_ROW = ceil_div(Matrix::COLUMNS, Matrix::SPAN_COLUMNS);

  const PackCall& call;
  u32 index;  // among the experts of this call
  u32 half;

  DEVICE const HostTensors& tensors() const { return call.halves[half]; }
  DEVICE u32 expert() const { return call.first_expert + index; }
  DEVICE u32 projection() const { return Matrix::PROJECTION + (Matrix::GATED ? half : 0); }

  DEVICE void report(PackFault fault) const {
    atomicMax(reinterpret_cast<u32*>(call.packed + Matrix::STATUS_AT), u32(fault) << 24 | projection() << 16 | expert());
  }

  DEVICE u32 stored_row(u32 row) const {
    constexpr u32 RUN = Matrix::SHUFFLE_RUN, STRIDE = RUN / 8;
    const u32 fused = Matrix::first_row(half) + row * Matrix::ROW_STEP;
    return fused / RUN * RUN + fused % STRIDE * 8 + fused % RUN / STRIDE;
  }

  DEVICE HostBlock block(u32 row, u32 block) const {
    const u64 at = index * Matrix::SCALES_PER_EXPERT + Matrix::scale_offset(stored_row(row) / Matrix::SPAN_ROWS, block);
    HostBlock found = {Matrix::decode_scale(tensors().scales, at), Matrix::HAS_ZERO_POINTS ? tensors().zero_points[at] : 0u};
    if constexpr (Matrix::HAS_OFFSETS) found.offset = Matrix::decode_offset(tensors().offsets, at);
    return found;
  }

  // The 16 codes from `column` on, which no block of bytes divides.
  DEVICE const u16* slice(u32 row, u32 column) const {
    constexpr u64 EXPERT_BYTES = u64(Matrix::TENSOR_ROWS) * Matrix::COLUMNS * Matrix::CODE_BITS / 8;
    const u32 byte = column * Matrix::CODE_BITS / 8;
    const u64 block = u64(byte / Matrix::BLOCK_BYTES) * Matrix::TENSOR_ROWS + stored_row(row);
    return reinterpret_cast<const u16*>(tensors().weights + index * EXPERT_BYTES + block * Matrix::BLOCK_BYTES + byte % Matrix::BLOCK_BYTES);
  }

  DEVICE u32 group(u32 column) const { return tensors().group_indices[u64(index) * Matrix::COLUMNS + column]; }
  DEVICE u16 bias(u32 row) const { return tensors().biases[u64(index) * Matrix::TENSOR_ROWS + stored_row(row)]; }
};

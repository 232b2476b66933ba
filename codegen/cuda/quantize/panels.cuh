// Quantizes the first GEMM's results where they lie. Their padding is zeros, and stays so. That GEMM
// cannot do it where a scale or a unit of codes spans panels, or a rotation spans tiles.
#pragma once
#include "quantize/intermediate_row.cuh"
#include "quantize/row.cuh"

template <class C>
DEVICE void quantize_panels(const Call<C>& call) {
  const IntermediateRow<C> row(call, blockIdx.x);
  if (!row.exists) return;
  auto place = [&](u32 chunk) { return reinterpret_cast<typename C::Value*>(row.chunk_in(chunk / row.ROW_CHUNKS, chunk)); };
  quantize_row<C, C::INTERMEDIATE, C::INTERMEDIATE_ROTATION>(encode_scale(call, row.tile.expert(), 1), place, place);
}

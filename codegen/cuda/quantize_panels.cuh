// Turns the first GEMM's results into codes for `sm120_mainloop.cuh`, where they lie. Their padding
// is zeros, and stays so. A unit spans two panels, which need not be one warpgroup's, so that GEMM
// cannot do it.
#pragma once
#include "intermediate_row.cuh"
#include "quantize_row.cuh"

DEVICE void quantize_panels(const Call& call) {
  const IntermediateRow row(call, blockIdx.x);
  if (!row.exists) return;
  auto place = [&](u32 chunk) { return reinterpret_cast<Value*>(row.chunk_in(chunk / ROW_CHUNKS, chunk)); };
  quantize_row<INTERMEDIATE>(encode_scale(call, row.tile.expert(), 1), place, place);
}

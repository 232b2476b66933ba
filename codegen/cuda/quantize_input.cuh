// Writes the first GEMM's input into the workspace, where neither the sort nor that GEMM does.
//
// The generated file has included its choice of `write_input_row`.
#pragma once
#include "teams.cuh"

DEVICE void quantize_input(const QuantizeCall& call) {
  const u32 row = row_of_team(blockIdx.x);
  before_quantizing();
  if (row < call.tokens) write_input_row(call, row);
}

// The sort, with further blocks that meanwhile quantize the input: neither needs the other's results.
//
// The generated file has included its choice of `write_input_row`.
#pragma once
#include "sort.cuh"

DEVICE void quantizing_sort(const QuantizeCall& call) {
  const u32 sorting_blocks = gridDim.x - ceil_div(call.tokens, TEAMS);
  if (blockIdx.x < sorting_blocks) return sort_in(sorting_blocks, call);
  const u32 row = row_of_team(blockIdx.x - sorting_blocks);
  before_quantizing();
  if (row < call.tokens) write_input_row(call, row);
}

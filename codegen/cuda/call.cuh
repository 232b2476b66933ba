// The one parameter of every kernel in a launch. `CallArguments` in Rust mirrors it.
//
// A slot is one of a token's TOP_K choices, numbered token * TOP_K + choice. A row is a slot's
// place after the sort by expert. Slots of other ranks' experts have no row.
#pragma once
#include "layer.cuh"

constexpr u32 NO_ROW = 0xFFFFFFFF;

enum class LogitType : u32 { F32, Bf16, F16 };

// Consecutive rows of one expert, which a GEMM multiplies together.
struct TokenTile {
  u32 first_row;
  u32 expert_and_count;

  DEVICE TokenTile(uint2 words) : first_row(words.x), expert_and_count(words.y) {}
  DEVICE TokenTile(u32 first_row, u32 count, u32 expert, bool only_tile)
      : first_row(first_row), expert_and_count(expert | count << 16 | u32(only_tile) << 31) {}

  DEVICE uint2 words() const { return {first_row, expert_and_count}; }
  DEVICE u32 expert() const { return expert_and_count & 0xFFFF; }
  DEVICE u32 count() const { return expert_and_count >> 16 & 0x7FFF; }
  DEVICE bool is_experts_only_tile() const { return expert_and_count >> 31; }
};

// The sort lists the token tiles for one GEMM.
struct TileList {
  u32* length;
  uint2* tiles;
  u32 most_tokens;
  u32 granule;  // an expert's rows are split at multiples of this
};

struct Call {
  const u8* packed;
  const bf16* input;
  bf16* output;
  const void* logits;
  u32* ids;
  float* weights;

  u32* row_of_slot;
  u32* token_of_row;
  TileList tile_lists[2];  // for the first and the second GEMM; the same list if they agree
  u8* intermediate;
  u8* partials;

  u32 input_stride;  // strides count elements
  u32 output_stride;
  u32 logit_stride;
  LogitType logit_type;
  u32 tokens;
  u32 partial_block_chunks;  // see sum.cuh

  DEVICE u32 slots() const { return tokens * TOP_K; }

  // LOCAL_EXPERTS or more for every id that this rank does not hold, -1 included.
  DEVICE u32 local_expert(u32 slot) const { return load_produced(ids + slot) - FIRST_LOCAL_EXPERT; }
};

// The one parameter of every kernel in a launch. `CallArguments` in Rust mirrors it.
//
// A slot is one of a token's TOP_K choices, numbered token * TOP_K + choice. A row is a slot's
// place after the sort by expert. Slots of other ranks' experts have no row.
#pragma once
#include "layer.cuh"

enum class LogitType : u32 { F32, Bf16, F16 };

// Consecutive rows of one expert, which a GEMM multiplies together.
//
// The GEMMs' results are stored as [expert][panel of channels][row of that expert]. A tile's share
// of a panel is then one bulk copy, and what is written at about the same time lies together.
struct TokenTile {
  u32 experts_first_row;
  u32 experts_rows;
  u32 rows_before;  // within the expert; a multiple of 8
  u32 expert_and_count;

  DEVICE u32 first_row() const { return experts_first_row + rows_before; }
  DEVICE u32 expert() const { return expert_and_count & 0xFFFF; }
  DEVICE u32 count() const { return expert_and_count >> 16; }

  // Where its first row lies, counted in rows of a panel.
  DEVICE u64 place_in(u32 panel, u32 panels) const {
    return u64(experts_first_row) * panels + u64(panel) * experts_rows + rows_before;
  }
};

// Where the second GEMM leaves a slot's result.
struct ResultPlace {
  u32 in_first_panel;
  u32 panel_rows_and_swizzle;  // the expert's rows times 8, plus the row's number modulo 8; 0 if there is no row
};

// The sort lists the token tiles for one GEMM.
struct TileList {
  u32* length;
  uint4* tiles;  // of TokenTile
  u32 most_tokens;
  u32 granule;  // an expert's rows are split at multiples of this
};

struct Call {
  const u8* packed;
  const Value* input;
  Value* output;
  const void* logits;
  u32* ids;
  float* weights;

  uint2* place_of_slot;  // of ResultPlace
  u32* token_of_row;
  TileList tile_lists[2];  // for the first and the second GEMM; the same list if they agree
  u8* intermediate;
  u8* partials;

  u32 input_stride;  // strides count elements
  u32 output_stride;
  u32 logit_stride;
  LogitType logit_type;
  u32 tokens;
  u32 partial_panel_chunks;  // 16-byte chunks in a row of a panel
  u32 partial_panels;
  u32 unused;

  DEVICE u32 slots() const { return tokens * TOP_K; }

  // LOCAL_EXPERTS or more for every id that this rank does not hold, -1 included.
  DEVICE u32 local_expert(u32 slot) const { return load_produced(ids + slot) - FIRST_LOCAL_EXPERT; }
};

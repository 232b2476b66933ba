// The one parameter of every kernel in a launch. `CallArguments` in Rust mirrors it.
//
// A slot is one of a token's TOP_K choices, numbered token * TOP_K + choice. A row is a slot's
// place after the sort by expert. Slots of other ranks' experts have no row. In a layer that is not
// routed there is one expert, and slots and rows are tokens.
#pragma once
#include "functions.cuh"
#include "route/ids.cuh"
#include "values.cuh"

enum class LogitType : u32 { F32, Bf16, F16 };

// Unsummed output has a row per slot, without its weight. Only routed layers leave it so, and only
// a block's parts accumulate.
enum class OutputMode : u32 { Overwrite, Accumulate, Unsummed };

// A row of a panel of the intermediate is 32 channels wide, because a gated slab yields that many; in
// FP8 one holds a unit, and the next starts with the scale of the group that starts there, if any.
constexpr u32 INTERMEDIATE_ROW_BYTES = 64;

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
  u32 capacity;  // entries past the length are empty tiles, so a block can load its own before it knows the length
  u16 most_tokens;
  u16 granule;  // an expert's rows are split at multiples of this
};

template <class C>
struct Call {
  using Value = typename C::Value;
  using OutputValue = typename C::OutputValue;

  const u8* packed;
  const Value* input;
  OutputValue* output;
  const void* logits;  // for a dense expert or its norm: of its gate, if it has one
  const u32* given_ids;  // if the router only weighs the host's choice
  u32* ids;
  float* weights;

  uint2* place_of_slot;  // of ResultPlace
  u32* token_of_row;
  float* weight_of_row;  // what multiplies its sums: a routing weight on the input, an FP8 scale, or both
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
  OutputMode output_mode;
  u32 ids_are_wide, given_ids_are_wide;

  // Always false. A parameter's first use misses the constant cache, which costs nothing before a dependency wait.
  DEVICE bool fetch_parameters() const { return (u32(u64(packed)) ^ u32(u64(weights)) ^ u32(u64(intermediate)) ^ ids_are_wide) & opaque_zero(); }

  DEVICE u32 slots() const { return tokens * C::TOP_K; }

  DEVICE LoadedId id_of(u32 slot) const { return C::IS_ROUTED ? load_id(ids, slot, ids_are_wide) : LoadedId{C::FIRST_LOCAL_EXPERT}; }

  // Where the layer PACKS_ROUTE, a slot's one word has its id in the high half and a BF16 weight in the low.
  static constexpr u32 ROUTE_SHIFT = C::PACKS_ROUTE ? 16 : 0;
  DEVICE float weight_of(u32 slot) const { return __uint_as_float(__float_as_uint(load_produced(weights + slot)) << ROUTE_SHIFT); }

  // LOCAL_EXPERTS or more for every id that this rank does not hold, -1 included.
  DEVICE static u32 local_expert(LoadedId id) { return (id.value() >> ROUTE_SHIFT) - C::FIRST_LOCAL_EXPERT; }
  DEVICE u32 local_expert(u32 slot) const { return local_expert(id_of(slot)); }

  DEVICE ResultPlace place_of_row(u32 experts_first_row, u32 experts_rows, u32 index) const {
    return {experts_first_row * partial_panels + index, experts_rows * 8 + index % 8};
  }
  DEVICE void place_slot(u32 slot, ResultPlace place) const { place_of_slot[slot] = {place.in_first_panel, place.panel_rows_and_swizzle}; }

  // `quantize/fp8_input.cuh` leaves them after the token's codes: the row's, and then any of its groups.
  DEVICE const float* fp8_scales_of(u32 token) const { return reinterpret_cast<const float*>(input_row(token) + C::HIDDEN / 2); }
  DEVICE float fp8_scale_of(u32 token) const { return load_produced(fp8_scales_of(token)); }

  DEVICE const Value* input_row(u32 row) const { return input + u64(row) * input_stride; }
  DEVICE OutputValue* output_row(u32 row) const { return output + u64(row) * output_stride; }
  DEVICE bool accumulates() const { return C::MAY_ACCUMULATE && output_mode == OutputMode::Accumulate; }
  DEVICE bool is_unsummed() const { return C::IS_ROUTED && output_mode == OutputMode::Unsummed; }

  // What a dense expert's result is weighted by.
  DEVICE float gate_of(u32 token) const {
    return C::RESULT_SCALE * (logits ? fast_sigmoid(load_produced(static_cast<const float*>(logits) + u64(token) * logit_stride)) : 1.0f);
  }
};

// The host's own tensors. Its kernels may have written them, so they are read as any earlier result is.
struct BorrowedTensors {
  struct Matrix {
    const u8* codes;
    const u8* scales;
  } matrices[2];
  const float* parameters[3];  // of the epilogue
  const u16* selection_bias;
  u64 bias_halves;  // in each value: 1 in BF16, and 2 in FP32

  // It has no branch, which would make later loads wait for these.
  DEVICE float bias_of(u32 expert) const {
    const u16* halves = selection_bias + expert * bias_halves;
    const u32 low = load_produced(halves), high = load_produced(halves + bias_halves - 1);
    return __uint_as_float(high << 16 | (bias_halves > 1 ? low : 0));
  }
};

// Where the layer BORROWS_WEIGHTS, every kernel that reads weights takes this, and `packed` is null.
template <class C>
struct BorrowingCall : Call<C> {
  BorrowedTensors tensors;
};

template <class C>
DEVICE const BorrowedTensors& borrowed_by(const Call<C>& call) { return static_cast<const BorrowingCall<C>&>(call).tensors; }

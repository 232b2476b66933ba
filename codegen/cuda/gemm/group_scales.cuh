// Where activations have a scale for each group of 128 columns, a stage also holds those of its tokens.
#pragma once
#include "gemm/ring.cuh"

constexpr u32 GROUP_UNITS = 2;

template <class C>
DEVICE SharedAddress group_scale(const Stage<C>& stage, u32 group, u32 token) {
  return dynamic_shared_memory() + C::GROUP_SCALES_AT + ((stage.index * C::STAGE_UNITS / GROUP_UNITS + group) * C::TILE_TOKENS + token) * sizeof(float);
}

// A thread has the token `pass * THREADS + thread` in each pass, and `source(pass, group)` is its scale.
template <u32 THREADS, class C, class Source>
DEVICE void copy_group_scales(const Stage<C>& stage, u32 thread, u32 tokens, u32 units, Source source) {
#pragma unroll 1
  for (u32 group = 0; group < units / GROUP_UNITS; ++group) {
#pragma unroll
    for (u32 pass = 0; pass < ceil_div(C::TILE_TOKENS, THREADS); ++pass) {
      if (pass * THREADS + thread < tokens) copy_4_async(group_scale(stage, group, pass * THREADS + thread), source(pass, group));
    }
  }
}

// Those of the intermediate, for a stage whose first panel starts at `panels`.
template <u32 THREADS, class C>
DEVICE void copy_group_scales_of_panels(const Stage<C>& stage, u32 thread, u32 tokens, u32 units, const u8* panels, u64 unit_stride) {
  const u8* own = panels + unit_stride / 2 + thread * C::PANEL_ROW_BYTES;
  auto source = [&](u32 pass, u32 group) { return own + group * GROUP_UNITS * unit_stride + pass * THREADS * C::PANEL_ROW_BYTES; };
  copy_group_scales<THREADS>(stage, thread, tokens, units, source);
}

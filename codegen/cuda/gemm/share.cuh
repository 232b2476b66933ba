// A math warpgroup's share of a tile: some of its slabs and, where K is split, some of each stage's
// units. Each of its warps has one strip of each slab.
#pragma once
#include "cast/fp8.cuh"
#include "gemm/ring.cuh"
#include "gemm/tile_queue.cuh"

template <class C, int WIDTH>
using Sums = float[C::WARPGROUP_SLABS][WIDTH / 2];

template <class C>
struct Share {
  u32 row_group, split;
  u32 slabs_left;  // of the matrix, from this share's first

  DEVICE Share(u32 warpgroup, const Tile& tile)
      : row_group(warpgroup / C::SPLIT_K), split(warpgroup % C::SPLIT_K), slabs_left(C::SLABS - tile.first_slab - first_slab()) {}

  DEVICE u32 first_slab() const { return row_group * C::WARPGROUP_SLABS; }
  DEVICE bool is_past_the_end() const { return C::SLABS % C::TILE_SLABS != 0 && int(slabs_left) <= 0; }

  // A slab past the end was never loaded, and an act-order cast follows addresses in what it reads.
  DEVICE u32 readable(u32 slab) const { return C::SLABS % C::WARPGROUP_SLABS != 0 && slab >= slabs_left ? 0 : slab; }

  // Leaves the tile's sums with split 0, added in the order of the splits.
  template <int WIDTH>
  DEVICE void add_splits(Sums<C, WIDTH>& sums) const {
    constexpr u32 PAIR_BYTES = 128 * 2 * sizeof(float), PAIRS = C::TILE_TOKENS / 4;
    auto place = [&](u32 of_split, u32 slab, u32 pair) {
      const u32 index = ((of_split - 1) * C::TILE_SLABS + first_slab() + slab) * PAIRS + pair;
      return dynamic_shared_memory() + C::SPLIT_SUMS_AT + index * PAIR_BYTES + threadIdx.x % 128 * 2 * u32(sizeof(float));
    };
    auto meet = [&] { sync_threads<128 * C::SPLIT_K>(1 + C::MATH_WARPGROUPS + row_group); };

    meet();  // the previous tile's have been read
    if (split != 0) {
#pragma unroll
      for (u32 i = 0; i < C::WARPGROUP_SLABS * WIDTH / 4; ++i) {
        const u32 slab = i / (WIDTH / 4), pair = i % (WIDTH / 4);
        store_shared(place(split, slab, pair), sums[slab][2 * pair], sums[slab][2 * pair + 1]);
      }
    }
    meet();
    if (split != 0) return;
#pragma unroll
    for (u32 other = 1; other < C::SPLIT_K; ++other) {
#pragma unroll
      for (u32 i = 0; i < C::WARPGROUP_SLABS * WIDTH / 4; ++i) {
        const u32 slab = i / (WIDTH / 4), pair = i % (WIDTH / 4);
        u32 words[2];
        load_shared(words, place(other, slab, pair));
        sums[slab][2 * pair] += __uint_as_float(words[0]);
        sums[slab][2 * pair + 1] += __uint_as_float(words[1]);
      }
    }
  }
};

// A share's units within one stage.
template <class C, bool IS_FIRST_STAGE>
struct OwnUnits {
  using Fragment = typename C::Weights::Fragment;
  static constexpr u32 LEAST_IN_STAGE = IS_FIRST_STAGE ? C::FIRST_STAGE_UNITS : C::STAGE_UNITS;
  static constexpr u32 COUNT = ceil_div(C::CLUSTER_K > 1 ? C::STAGE_UNITS : LEAST_IN_STAGE, C::SPLIT_K);
  // All splits and blocks run the same code, so one that is short of a unit multiplies the last by zeros.
  static constexpr bool IS_UNEVEN = COUNT * C::SPLIT_K != LEAST_IN_STAGE;

  const Stage<C>& stage;
  const Share<C>& share;

  DEVICE static u32 in_stage() { return IS_FIRST_STAGE ? OwnStages<C>::units_in_first() : C::STAGE_UNITS; }
  DEVICE u32 wanted(u32 unit) const { return share.split * COUNT + unit; }
  DEVICE u32 position(u32 unit) const { return IS_UNEVEN ? min(wanted(unit), in_stage() - 1) : wanted(unit); }
  DEVICE u32 in_tile(u32 slab) const { return share.first_slab() + share.readable(slab); }
  DEVICE bool is_spare(u32 unit) const { return IS_UNEVEN && wanted(unit) >= in_stage(); }

  // Where the first token has this byte of a unit, before the swizzle.
  DEVICE u32 activation_offset(u32 unit, u32 byte = 0) const {
    if constexpr (C::UNIT_ROW_BYTES < C::PANEL_ROW_BYTES) byte += unit * C::UNIT_ROW_BYTES;
    const u32 whole_units = C::UNIT_ROW_BYTES < C::PANEL_ROW_BYTES ? 0 : position(unit);
    return whole_units * C::UNIT_ACTIVATION_BYTES + byte / C::PANEL_ROW_BYTES * C::PANEL_BYTES + byte % C::PANEL_ROW_BYTES;
  }

  DEVICE void load(Fragment (&fragments)[C::WARPGROUP_SLABS], u32 unit) const {
#pragma unroll
    for (u32 slab = 0; slab < C::WARPGROUP_SLABS; ++slab) C::Weights::read(fragments[slab], stage, in_tile(slab), position(unit));
  }

  DEVICE void cast(const Fragment& fragment, u32 unit, u32 slice, Pair (&a)[4]) const {
    if constexpr (C::IS_FP8 && C::ROUNDS_WEIGHTS) return fragment.round_to_fp8(slice, a);
    if constexpr (C::IS_FP8 && C::LIFTS_ROWS) return cast_to_fp8(fragment, slice, a);
    fragment.cast(slice, a);
    if (is_spare(unit)) a[0] = a[1] = a[2] = a[3] = 0;
  }
};

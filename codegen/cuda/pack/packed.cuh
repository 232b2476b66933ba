// Reads the packed weights; `codegen/src/layout.rs` describes their layout.
#pragma once
#include "cast/rounded.cuh"
#include "ptx/memory.cuh"

constexpr u32 SLAB_ROWS = 64;
constexpr u32 STRIP_ROWS = 16;
constexpr u32 STRIPS_PER_SLAB = SLAB_ROWS / STRIP_ROWS;
constexpr u32 UNIT_COLUMNS = 64;
constexpr u32 SLICES_PER_UNIT = 4;

// A block that packs has a warp for each strip of a slab.
constexpr u32 PACK_THREADS = STRIPS_PER_SLAB * 32;

template <class Matrix>
constexpr u32 STRIP_SCALE_SETS = Matrix::ROWS_SHARE_SCALES ? 1 : STRIP_ROWS / 2;

template <class Matrix>
DEVICE u64 slab_offset(u32 expert, u32 slab) {
  return Matrix::UNITS_AT + u64(expert * Matrix::SLABS + slab) * (Matrix::UNITS * Matrix::UNIT_BYTES);
}

// A pair of rows is rows g and g + 8 of a strip, numbered 8 * strip + g through the whole matrix.
template <class Matrix>
DEVICE u64 pair_offset(u32 expert, u32 pair) {
  return (u64(expert) * Matrix::SLABS * (SLAB_ROWS / 2) + pair) * sizeof(Pair);
}

template <class Matrix>
DEVICE u64 record_offset(u32 expert, u32 field) { return Matrix::RECORDS_AT + (expert * Matrix::RECORD_FIELDS + field) * sizeof(float); }

// The output channel of row g + 8 * half. A gated pair is one channel's gate and up.
template <class Matrix>
DEVICE u32 channel_of(u32 pair, u32 half) {
  return Matrix::GATED ? pair : pair / 8 * STRIP_ROWS + pair % 8 + 8 * half;
}

// SETS sets of WORDS words each are cut into chunks as long as one load can take, and stored as
// [chunk][set], so that lanes which read different sets use different banks.
template <int WORDS>
constexpr int CHUNK_WORDS = WORDS >= 4 ? 4 : WORDS >= 2 ? 2 : 1;

template <int SETS, int WORDS>
DEVICE void load_set(u32* words, SharedAddress sets, u32 set) {
  if constexpr (WORDS > 0) {
    u32 chunk[CHUNK_WORDS<WORDS>];
    load_shared(chunk, sets + (SETS > 1 ? set : 0) * sizeof(chunk));
#pragma unroll
    for (int i = 0; i < CHUNK_WORDS<WORDS>; ++i) words[i] = chunk[i];
    load_set<SETS, WORDS - CHUNK_WORDS<WORDS>>(words + CHUNK_WORDS<WORDS>, sets + SETS * sizeof(chunk), set);
  }
}

// 16-bit weights lie as wgmma reads them: a strip's unit is 2 x 8 dense blocks of 8 x 8. This is the
// block of word `word` of every lane's codes.
constexpr u32 BLOCK_BYTES_8X8 = 128;
DEVICE u32 block_of_word(u32 word) { return (word % 2 * 8 + word / 2) * BLOCK_BYTES_8X8; }

// One lane's share of a strip's unit: four slices of 16 x 16 weights, and their scales.
template <class Matrix>
struct Fragment {
  static constexpr int CODE_WORDS = Matrix::CODE_BITS;
  static_assert(32 * CODE_WORDS * 4 == Matrix::STRIP_CODE_BYTES);
  static_assert(STRIP_SCALE_SETS<Matrix> * Matrix::SCALE_WORDS * 4 <= Matrix::STRIP_SCALE_BYTES);

  u32 codes[CODE_WORDS];
  u32 scales[Matrix::SCALE_WORDS > 0 ? Matrix::SCALE_WORDS : 1];  // an array cannot be empty

  // Codes fill whole words only in a round of slices.
  DEVICE static int first_word(int slice) { return slice / Matrix::ROUND_SLICES * Matrix::ROUND_SLICES * CODE_WORDS / SLICES_PER_UNIT; }

  // The whole warp must take part, in this and in the cast.
  DEVICE void load(SharedAddress strip_codes, SharedAddress strip_scales) {
    if constexpr (Matrix::CODE_BITS == 16) {
      const SharedAddress row = strip_codes + block_of_word(lane_index() / 8) + lane_index() % 8 * 16;
#pragma unroll
      for (u32 word = 0; word < CODE_WORDS; word += 4) load_matrices(*reinterpret_cast<Pair(*)[4]>(codes + word), row + block_of_word(word));
    } else {
      load_set<32, CODE_WORDS>(codes, strip_codes, lane_index());
    }
    load_set<STRIP_SCALE_SETS<Matrix>, Matrix::SCALE_WORDS>(scales, strip_scales, lane_index() / 4);
  }

  DEVICE void cast(int slice, Pair (&a)[4]) const {
    Matrix::cast(codes + first_word(slice), scales, slice, a);
#pragma unroll
    for (int i = 0; Matrix::ROUNDS_WEIGHTS && i < 4; ++i) a[i] = rounded_values<typename Matrix::Value>(a[i]);
  }

  // The operand of an FP8 MMA, which takes two slices.
  DEVICE void round_to_fp8(int block, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      bf16x2 weights[4];
      Matrix::cast(codes + first_word(2 * block + i), scales, 2 * block + i, weights);
      a[2 * i] = rounded_codes(weights[0], weights[2]), a[2 * i + 1] = rounded_codes(weights[1], weights[3]);
    }
  }
};

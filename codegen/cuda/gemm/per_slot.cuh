// Both GEMMs for the smallest batches, where launches and latency cost more than arithmetic.
//
// Nothing is sorted: each slot is a matrix-vector product of its own. A team of warps owns
// TILE_ROWS rows and splits their columns, and each warp streams its weights through a private
// ring. In the second GEMM a team takes all slots of the token, so the weighted sum needs no
// further kernel. A token's tiles are spread evenly over BLOCKS_PER_TOKEN blocks of TEAMS teams.
// In a layer that is not routed a slot is a token, and weights load before the input exists. Its
// tokens have the same weights, so one set of blocks can take a whole batch of up to TOKENS.
// The intermediate is [slot][padded channel].
#pragma once
#include "call.cuh"
#include "gemm/constants.cuh"
#include "ptx/mma.cuh"
#include "route/identity.cuh"

// The generated `Config`, and what follows from it. Shared memory has the token's activations, a row
// for each slot, and then each warp's ring and sums.
template <class Config>
struct SlotGemm : Config {
  // Fills a warp's ring with weights, and reads them from there. Nothing else knows how they lie.
  using Weights = typename Config::template Weights<SlotGemm>;
  // What becomes of a row of activations on its way to the MMA.
  using Row = typename Config::template Row<SlotGemm>;

  static constexpr u32 STRIPS = Config::TILE_ROWS / STRIP_ROWS;
  static constexpr u32 ROW_TILES = Config::SLABS * STRIPS_PER_SLAB / STRIPS;
  static constexpr u32 SLOTS_PER_TEAM = Config::IS_FIRST ? 1 : Config::TOP_K;
  static constexpr u32 TILES_PER_TOKEN = ROW_TILES * Config::TOP_K / SLOTS_PER_TEAM;
  static constexpr u32 TEAM_WARPS = SLOTS_PER_TEAM * Config::SPLITS;
  static constexpr u32 PADDED_INTERMEDIATE = Config::LastMatrix::UNITS * UNIT_COLUMNS;
  // A routed second GEMM starts as the first ends, and its activations would queue behind a whole ring.
  static constexpr u32 EARLY_STAGES = Config::IS_ROUTED && !Config::IS_FIRST ? least(2, Config::STAGES) : Config::STAGES;
  static_assert(STRIPS_PER_SLAB % STRIPS == 0 && Config::THREADS == Config::TEAMS * TEAM_WARPS * 32);
  static_assert(Config::BLOCKS_PER_TOKEN * Config::TEAMS >= TILES_PER_TOKEN);
  static_assert(Config::TOKENS <= least(4, Config::SPLITS) && (Config::TOKENS == 1 || !Config::IS_ROUTED));
};

// The block's token with this index. Where the batch is short, its last stands in for the rest.
template <class C>
DEVICE u32 token_at(const Call<C>& call, u32 first, u32 index) { return C::TOKENS == 1 ? first : min(first + index, call.tokens - 1); }

template <class C>
DEVICE SharedAddress memory_of_warp(u32 warp) { return dynamic_shared_memory() + C::WARPS_AT + warp * C::WARP_BYTES; }

// Where a warp leaves its sums for a pair of rows and the block's token with this index.
template <class C>
DEVICE SharedAddress sums_of(u32 warp, u32 index, u32 pair) {
  return memory_of_warp<C>(warp) + C::SUMS_AT + (index % C::TOKENS * C::TILE_ROWS + 2 * pair) * sizeof(float);
}

// The threads that share a row of activations, each with every `threads`-th chunk.
struct Copiers {
  u32 thread, threads;
  bool has_row;
};

// Copies a row, and zeros in place of its padding.
template <class C, u32 ROW_BYTES>
DEVICE void load_activations(SharedAddress target, const void* row, Copiers copiers) {
#pragma unroll 1
  for (u32 byte = copiers.thread * 16; byte < C::SLOT_BYTES; byte += copiers.threads * 16) {
    copy_16_or_zeros_async(target + byte, static_cast<const u8*>(row) + min(byte, ROW_BYTES - 16), byte < ROW_BYTES);
  }
  commit_copies();
}

// One warp's columns of one slot. A stage of its ring holds a step of one unit or more.
template <class C>
struct Split {
  static constexpr u32 STEP_UNITS = C::Weights::STEP_UNITS, STEPS = C::UNITS / STEP_UNITS;
  static constexpr u32 LEAST_STEPS = STEPS / C::SPLITS, MOST_STEPS = ceil_div(STEPS, C::SPLITS);
  // Once the weights have landed, the cast alone sets the pace, and a loop's upkeep would add a quarter to it.
  static constexpr bool IS_UNROLLED = MOST_STEPS * STEP_UNITS * C::STRIPS * (C::CODE_BITS < 4 ? 4 : C::CODE_BITS) <= 192;

  SharedAddress ring;
  u32 first_step, steps;
  typename C::Weights weights;

  // For a warp with any steps. Unrolled, it is a constant for all but one.
  DEVICE bool has(u32 step) const { return IS_UNROLLED ? step < LEAST_STEPS || (step < MOST_STEPS && step < steps) : step < steps; }

  // Always commits a group, so that the count of pending groups tells which step has landed.
  DEVICE void load_weights(u32 stage, bool exists) {
    weights.load(ring + stage * C::STAGE_BYTES, exists);
    commit_copies();
  }

  DEVICE void fill_ring(u32 first_stage, u32 end_stage) {
#pragma unroll
    for (u32 stage = first_stage; stage < end_stage; ++stage) load_weights(stage, stage < steps);
  }

  // The rings of a few blocks cannot keep the memory busy, so the steps after them are read into L2.
  DEVICE void prefetch_own() const {
    constexpr u32 AHEAD = C::PREFETCH_BYTES / WARPS<C> / C::STAGE_BYTES;
    if constexpr (AHEAD > 0) {
      if (lane_index() < AHEAD && C::STAGES + lane_index() < steps) weights.prefetch(lane_index());
      __syncwarp();
    }
  }

  // The MMA's columns 2t and 2t + 1 get token t, modulo TOKENS, so lane 4g + t has its results.
  DEVICE void multiply(float (&sums)[C::STRIPS][4], SharedAddress activations) {
    constexpr u32 UNIT_ACTIVATION_BYTES = UNIT_COLUMNS * 2;
    activations += first_step * STEP_UNITS * UNIT_ACTIVATION_BYTES + lane_index() / 8 * 16 + lane_index() % 8 / 2 % C::TOKENS * C::SLOT_STRIDE;
    if (steps == 0) return;
    u32 stage = 0;
#pragma unroll (IS_UNROLLED ? MOST_STEPS : 1)
    for (u32 step = 0; step < (IS_UNROLLED ? MOST_STEPS : steps); ++step) {
      if (!has(step)) break;
      wait_for_copies<C::STAGES - 1>();
      __syncwarp();
      const SharedAddress landed = ring + stage * C::STAGE_BYTES;
#pragma unroll
      for (u32 unit = 0; unit < STEP_UNITS; ++unit) {
        typename C::Weights::Fragment fragments[C::STRIPS];
#pragma unroll
        for (u32 strip = 0; strip < C::STRIPS; ++strip) weights.read(fragments[strip], landed, strip, unit);
        Pair b[2][4];
        const SharedAddress row = activations + (step * STEP_UNITS + unit) * UNIT_ACTIVATION_BYTES;
        load_matrices(b[0], row);
        load_matrices(b[1], row + UNIT_ACTIVATION_BYTES / 2);
        if (unit + 1 == STEP_UNITS) {
          __syncwarp();
          load_weights(stage, has(step + C::STAGES));
          stage = stage + 1 == C::STAGES ? 0 : stage + 1;
        }
        multiply_unit(sums, fragments, b);
      }
    }
  }

  DEVICE static void multiply_unit(float (&sums)[C::STRIPS][4], const typename C::Weights::Fragment* fragments, const Pair (&b)[2][4]) {
#pragma unroll
    for (u32 slice = 0; slice < SLICES_PER_UNIT; ++slice) {
#pragma unroll
      for (u32 strip = 0; strip < C::STRIPS; ++strip) {
        Pair a[4];
        fragments[strip].cast(slice, a);
        mma_16x8x16<C::Value::IS_F16>(sums[strip], a, b[slice / 2][slice % 2 * 2], b[slice / 2][slice % 2 * 2 + 1]);
      }
    }
  }
};

// The memory idles between the two GEMMs, so each warp of the first ends by reading a piece of the
// second's matrix into L2. Any sooner, that would only delay the first's own weights.
template <class C>
DEVICE void prefetch_second_matrix(const Call<C>& call, u32 expert, u32 piece) {
  constexpr u32 STRIDE = C::Weights::SECOND_MATRIX_BYTES / (C::ROW_TILES * C::SPLITS) / 16 * 16;
  constexpr u32 BYTES = least(STRIDE, C::PREFETCH_BYTES / WARPS<C> / 16 * 16);
  if constexpr (C::IS_ROUTED && BYTES > 0) {
    if (lane_index() == 0) prefetch_to_l2(C::Weights::second_matrix(call, expert) + u64(piece) * STRIDE, BYTES);
  }
}

// What is added to a token's results: its input, for identity experts, and what the output holds.
template <class C>
struct Addends {
  Identity<C> identity;
  float earlier[2];

  // For lane p's pair of rows. The multiplication hides the latency.
  DEVICE void load_earlier(const Call<C>& call, u32 token, u32 first_pair) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      earlier[half] = load_value(call.output_row(token) + min(channel_of<C>(first_pair + lane_index(), half), C::OUTPUT_WIDTH - 1));
    }
  }

  DEVICE float added_to(const Call<C>& call, float value, u32 channel, u32 half) const {
    value = identity.added_to(value, channel);
    return call.accumulates() ? __fadd_rn(rounded_for(call.output, value), earlier[half]) : value;
  }
};

// Lane p adds up the values of WARPS warps for the tile's pair of rows p, in order, and stores them.
template <u32 WARPS, class C>
DEVICE void store_slot_results(const Call<C>& call, u32 row, const ExpertConstants<C>& constants, SharedAddress sums, u32 first_pair,
                               const Addends<C>* addends = nullptr) {
  float low = 0.0f, high = 0.0f;
#pragma unroll
  for (u32 warp = 0; warp < WARPS; ++warp) {
    u32 values[2];
    load_shared(values, sums + warp * C::WARP_BYTES);
    low += __uint_as_float(values[0]);
    high += __uint_as_float(values[1]);
  }
  const u32 pair = first_pair + lane_index();
#pragma unroll
  for (u32 half = 0; half < (C::GATED ? 1 : 2); ++half) {
    const u32 channel = channel_of<C>(pair, half);
    const float value = constants.output(pair, half, low, high);
    if constexpr (C::IS_LAST) {
      if (channel < C::OUTPUT_WIDTH) {
        store_value(call.output_row(row) + channel, addends ? addends->added_to(call, value, channel, half) : value);
      }
    } else {
      store_value(reinterpret_cast<typename C::Value*>(call.intermediate) + u64(row) * C::PADDED_INTERMEDIATE + channel, value);
    }
  }
}

// Activations that are multiplied as they are copied. `quantize/slot_row.cuh` has the other kind.
template <class C>
struct PlainRow {
  DEVICE PlainRow(const Call<C>&, u32 /*expert*/) {}
  DEVICE static u32 input_row(u32 token) { return token; }
  DEVICE static bool is_copied(const Call<C>&) { return true; }
  DEVICE void finish(const Call<C>&, SharedAddress /*rows*/, u32 /*token*/, Copiers) const {}
};

// `Arguments` is `Call`, or `QuantizeCall` for a first GEMM that quantizes.
template <template <class> class Arguments, class C>
DEVICE void slot_gemm(const Arguments<C>& call, u32 own_block = blockIdx.x) {
  using Value = typename C::Value;
  using Row = typename C::Row;
  const u32 warp = warp_uniform(threadIdx.x / 32);
  const u32 team = warp / C::TEAM_WARPS, choice_in_team = warp % C::TEAM_WARPS / C::SPLITS, split_index = warp % C::SPLITS;
  const u32 token = own_block / C::BLOCKS_PER_TOKEN, block = own_block % C::BLOCKS_PER_TOKEN;
  const u32 first_tile = u64(C::TILES_PER_TOKEN) * block / C::BLOCKS_PER_TOKEN;
  const bool has_tile = first_tile + team < u64(C::TILES_PER_TOKEN) * (block + 1) / C::BLOCKS_PER_TOKEN;
  const u32 tile = first_tile + (has_tile ? team : 0);
  const u32 slot = token * C::TOP_K + tile / C::ROW_TILES + choice_in_team;
  const u32 first_strip = tile % C::ROW_TILES * C::STRIPS;
  const SharedAddress activations = dynamic_shared_memory() + C::ACTIVATIONS_AT + choice_in_team * C::SLOT_STRIDE;
  Copiers copiers = {C::IS_FIRST ? threadIdx.x : (team * C::SPLITS + split_index) * 32 + lane_index(), C::THREADS / C::SLOTS_PER_TEAM, true};
  auto load_input = [&] {
    if (!Row::is_copied(call)) return;
#pragma unroll
    for (u32 i = 0; i < C::TOKENS; ++i) {
      const Value* input = call.input_row(Row::input_row(token_at(call, token, i)));
      load_activations<C, C::HIDDEN * sizeof(Value)>(activations + i * C::SLOT_STRIDE, input, copiers);
    }
  };

  if (C::IS_ROUTED && call.fetch_parameters()) return;
  C::before_loading_weights();
  const LoadedId id = call.id_of(slot);
  if constexpr (C::IS_FIRST && C::IS_ROUTED) load_input();
  u32 expert = warp_uniform(call.local_expert(id));
  const bool is_local = expert < C::LOCAL_EXPERTS, works = has_tile && is_local;
  if (!is_local) expert = 0;

  Split<C> split;
  split.ring = memory_of_warp<C>(warp);
  split.first_step = Split<C>::STEPS * split_index / C::SPLITS;
  split.steps = works ? Split<C>::STEPS * (split_index + 1) / C::SPLITS - split.first_step : 0;
  split.weights.aim_at(call, expert, first_strip, split.first_step * Split<C>::STEP_UNITS);
  split.fill_ring(0, C::EARLY_STAGES);

  ExpertConstants<C> constants;
  constants.load(call, expert);
  const Row row(call, expert);
  float input_weight = 1.0f, weight = 1.0f;
  if constexpr (C::WEIGHTS_INPUT && C::IS_FIRST) input_weight = call.weight_of(slot);
  if constexpr (!C::WEIGHTS_INPUT && !C::IS_FIRST) weight = C::IS_ROUTED ? call.weight_of(slot) : call.gate_of(token_at(call, token, lane_index() % 4));
  if (call.is_unsummed()) weight = 1.0f;
  Addends<C> addends = {Identity<C>(call, token, !C::IS_FIRST)};
  RowConstants<C> rows[C::STRIPS];
#pragma unroll
  for (u32 strip = 0; strip < C::STRIPS; ++strip) {
    rows[strip].load(call, expert, (first_strip + strip) * 8 + lane_index() / 4, split_index == 0);
  }

  C::before_multiplying();
  // Each of a slot's first warps stores one token's results.
  const u32 stored_token = token_at(call, token, split_index);
  const bool stores = split_index < (C::TOKENS == 1 ? 1 : call.tokens);
  if (call.accumulates() && stores && choice_in_team == 0) addends.load_earlier(call, stored_token, first_strip * 8);
  if constexpr (C::IS_FIRST && C::IS_ROUTED) {
    wait_for_copies<C::STAGES>();
  } else if constexpr (C::IS_FIRST) {
    load_input();
    split.prefetch_own();
    wait_for_copies<0>();
  } else if (is_local) {
#pragma unroll
    for (u32 i = 0; i < C::TOKENS; ++i) {
      const u8* intermediate = call.intermediate + u64(token_at(call, slot, i)) * C::PADDED_INTERMEDIATE * sizeof(Value);
      load_activations<C, C::SLOT_BYTES>(activations + i * C::SLOT_STRIDE, intermediate, copiers);
    }
    split.fill_ring(C::EARLY_STAGES, C::STAGES);
    wait_for_copies<C::STAGES - C::EARLY_STAGES>();
  }
  copiers.has_row = C::IS_FIRST || is_local;
  row.finish(call, activations, token, copiers);
  __syncthreads();
  float sums[C::STRIPS][4] = {};
  split.multiply(sums, activations);
  if (works) prefetch_second_matrix(call, expert, tile % C::ROW_TILES * C::SPLITS + split_index);

  if (lane_index() % 4 < C::TOKENS) {
#pragma unroll
    for (u32 strip = 0; strip < C::STRIPS; ++strip) {
      auto value = [&](u32 half) {
        return works ? weight * constants.true_value(input_weight * sums[strip][2 * half], half, rows[strip]) : 0.0f;
      };
      store_shared(sums_of<C>(warp, lane_index(), strip * 8 + lane_index() / 4), value(0), value(1));
    }
  }
  __syncthreads();
  if (!(C::IS_FIRST ? works : has_tile) || !stores || lane_index() >= C::TILE_ROWS / 2) return;
  const SharedAddress first_sums = sums_of<C>(warp - split_index, split_index, lane_index());
  if (!C::IS_LAST || call.is_unsummed()) {
    store_slot_results<C::SPLITS>(call, slot + split_index, constants, first_sums, first_strip * 8);
  } else if (choice_in_team == 0) {
    store_slot_results<C::TEAM_WARPS>(call, stored_token, constants, first_sums, first_strip * 8, &addends);
  }
}

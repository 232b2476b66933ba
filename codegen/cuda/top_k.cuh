// Logits to expert ids and weights, one warp per token. Lane l holds experts l, l + 32, ...
#pragma once
#include "call.cuh"

constexpr u32 EXPERTS_PER_LANE = ceil_div(EXPERTS, 32);
constexpr u32 GROUP_SIZE = EXPERTS / GROUPS;
constexpr u32 EXCLUDED = 0;  // below the key of any rank

// A key above the complement of the expert's id: no two are equal, and the lower id wins a tie.
using Standing = u64;

struct WarpMemory {
  Standing contenders[32 * EXPERTS_PER_LANE];
  float by_expert[32 * EXPERTS_PER_LANE];
  u32 chosen[32];
};
static_assert(THREADS / 32 * sizeof(WarpMemory) == SHARED_BYTES);

DEVICE float negative_infinity() { return __uint_as_float(0xFF800000); }
DEVICE float nan_as_lowest(float rank) { return rank != rank ? negative_infinity() : rank; }

// An integer that orders as the rank does. Adding 0 makes -0 equal to 0.
DEVICE u32 ordering_key(float rank) {
  const u32 bits = __float_as_uint(nan_as_lowest(rank) + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

DEVICE float warp_max(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// All loads are issued before any is converted, so that their latencies overlap.
DEVICE void load_logits(const Call& call, u32 token, float (&logits)[EXPERTS_PER_LANE]) {
  const u64 row = u64(token) * call.logit_stride;
  auto at = [&](u32 i) { return row + min(32 * i + lane_index(), EXPERTS - 1); };
  if (call.logit_type == LogitType::F32) {
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) logits[i] = load_produced(static_cast<const float*>(call.logits) + at(i));
  } else {
    u16 halves[EXPERTS_PER_LANE];
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) halves[i] = load_produced(static_cast<const u16*>(call.logits) + at(i));
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) {
      logits[i] = call.logit_type == LogitType::Bf16 ? low_half(halves[i]) : f16_to_float(halves[i]);
    }
  }
  if (32 * (EXPERTS_PER_LANE - 1) + lane_index() >= EXPERTS) logits[EXPERTS_PER_LANE - 1] = negative_infinity();
}

DEVICE void score_experts(const float (&logits)[EXPERTS_PER_LANE], float (&scores)[EXPERTS_PER_LANE]) {
  if constexpr (SCORE_IS_SOFTMAX) {
    float largest = negative_infinity(), total = 0.0f;
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) largest = fmaxf(largest, logits[i]);
    largest = warp_max(largest);
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) total += scores[i] = expf(logits[i] - largest);
    const float share = 1.0f / warp_sum(total);
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) scores[i] *= share;
  } else {
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) scores[i] = score(logits[i]);
  }
}

// A bit for each group that is kept. Lane g ranks group g.
DEVICE u32 best_groups(const float (&ranks)[EXPERTS_PER_LANE], float* all_ranks) {
  const u32 lane = lane_index();
#pragma unroll
  for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) all_ranks[32 * i + lane] = nan_as_lowest(ranks[i]);
  __syncwarp();

  float best[BEST_PER_GROUP];
  for (float& rank : best) rank = negative_infinity();
#pragma unroll 8
  for (u32 i = 0; i < GROUP_SIZE; ++i) {
    // Each lane starts at another member, to spread the reads over the banks.
    float candidate = all_ranks[lane % GROUPS * GROUP_SIZE + (i + lane) % GROUP_SIZE];
    for (float& rank : best) {
      const float loser = fminf(rank, candidate);
      rank = fmaxf(rank, candidate);
      candidate = loser;
    }
  }
  float total = 0.0f;
  for (float rank : best) total += rank;

  const u32 key = ordering_key(total);
  u32 groups_ahead = 0;
#pragma unroll
  for (u32 other = 0; other < GROUPS; ++other) {
    const u32 other_key = __shfl_sync(ALL_LANES, key, other);
    groups_ahead += other_key > key || (other_key == key && other < lane);
  }
  return __ballot_sync(ALL_LANES, lane < GROUPS && groups_ahead < KEPT_GROUPS);
}

DEVICE u32 count_ahead(Standing own, const Standing* others, u32 count) {
  u32 ahead = 0;
#pragma unroll 8
  for (u32 i = 0; i < count; ++i) ahead += others[i] > own;
  return ahead;
}

// Writes the best TOP_K experts to `memory.chosen`, best first. The TOP_K-th best of the lanes' best
// is a bar that all of them reach and few others do, and those few are ranked by counting.
DEVICE void choose(const Standing (&standings)[EXPERTS_PER_LANE], WarpMemory& memory) {
  const u32 lane = lane_index();
  Standing lanes_best = 0;
#pragma unroll
  for (Standing standing : standings) lanes_best = max(lanes_best, standing);
  memory.contenders[lane] = lanes_best;
  __syncwarp();
  const u32 sets_bar = __ballot_sync(ALL_LANES, count_ahead(lanes_best, memory.contenders, 32) == TOP_K - 1);
  const Standing bar = __shfl_sync(ALL_LANES, lanes_best, __ffs(sets_bar) - 1);
  __syncwarp();

  u32 contenders = 0;
#pragma unroll
  for (Standing standing : standings) {
    const u32 reach_bar = __ballot_sync(ALL_LANES, standing >= bar);
    if (standing >= bar) memory.contenders[contenders + __popc(reach_bar & ((1u << lane) - 1))] = standing;
    contenders += __popc(reach_bar);
  }
  __syncwarp();

  for (u32 i = lane; i < contenders; i += 32) {
    const Standing own = memory.contenders[i];
    const u32 place = count_ahead(own, memory.contenders, contenders);
    if (place < TOP_K) memory.chosen[place] = ~u32(own);
  }
  __syncwarp();
}

DEVICE void top_k(const Call& call) {
  const u32 token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const u32 lane = lane_index();

  before_loading_biases();
  float biases[EXPERTS_PER_LANE] = {};
  if constexpr (HAS_SELECTION_BIAS) {
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) {
      const u32 expert = min(32 * i + lane, EXPERTS - 1);
      biases[i] = __uint_as_float(load_constant(call.packed + SELECTION_BIAS_AT + expert * sizeof(float)));
    }
  }

  before_routing();
  if (token >= call.tokens) return;

  float logits[EXPERTS_PER_LANE], scores[EXPERTS_PER_LANE], ranks[EXPERTS_PER_LANE];
  load_logits(call, token, logits);
  score_experts(logits, scores);
  constexpr bool RANK_BY_LOGIT = SCORE_IS_SOFTMAX && !HAS_SELECTION_BIAS && !HAS_GROUPS;
#pragma unroll
  for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) ranks[i] = RANK_BY_LOGIT ? logits[i] : scores[i] + biases[i];

  WarpMemory& memory = reinterpret_cast<WarpMemory*>(dynamic_shared_bytes())[threadIdx.x / 32];
  u32 kept_groups = ALL_LANES;
  if constexpr (KEPT_GROUPS < GROUPS) {
    kept_groups = best_groups(ranks, memory.by_expert);
    __syncwarp();
  }
  Standing standings[EXPERTS_PER_LANE];
#pragma unroll
  for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) {
    const u32 expert = 32 * i + lane;
    const bool is_eligible = expert < EXPERTS && kept_groups >> (expert / GROUP_SIZE) & 1;
    standings[i] = u64(is_eligible ? ordering_key(ranks[i]) : EXCLUDED) << 32 | ~expert;
    memory.by_expert[expert] = scores[i];
  }
  choose(standings, memory);

  u32 id = lane < TOP_K ? memory.chosen[lane] : EXPERTS;
  if (call.given_ids && lane < TOP_K) id = load_produced(call.given_ids + token * TOP_K + lane);
  float weight = id < EXPERTS ? memory.by_expert[id] : 0.0f;
  if constexpr (NORMALIZE) weight /= warp_sum(weight) + 1e-20f;
  if (lane < TOP_K) {
    call.ids[token * TOP_K + lane] = id;
    call.weights[token * TOP_K + lane] = weight * ROUTING_SCALE;
  }
}

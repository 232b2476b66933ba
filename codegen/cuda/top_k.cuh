// Logits to expert ids and weights, one warp per token. Lane l holds experts l, l + 32, ...
#pragma once
#include "call.cuh"

constexpr u32 EXPERTS_PER_LANE = ceil_div(EXPERTS, 32);
constexpr u32 GROUP_SIZE = EXPERTS / GROUPS;
constexpr u32 EXCLUDED = 0;  // below the key of any rank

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
DEVICE u32 best_groups(const float (&ranks)[EXPERTS_PER_LANE]) {
  __shared__ float ranks_of_warp[THREADS / 32][EXPERTS_PER_LANE * 32];
  float* all_ranks = ranks_of_warp[threadIdx.x / 32];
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

DEVICE void top_k(const Call& call) {
  const u32 token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const u32 lane = lane_index();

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

  u32 kept_groups = ALL_LANES;
  if constexpr (KEPT_GROUPS < GROUPS) kept_groups = best_groups(ranks);
  u32 keys[EXPERTS_PER_LANE];
#pragma unroll
  for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) {
    const u32 expert = 32 * i + lane;
    keys[i] = expert < EXPERTS && kept_groups >> (expert / GROUP_SIZE) & 1 ? ordering_key(ranks[i]) : EXCLUDED;
  }

  // Lane j keeps choice j.
  u32 id = 0;
  float weight = 0.0f;
#pragma unroll 1
  for (u32 choice = 0; choice < TOP_K; ++choice) {
    u32 own_key = EXCLUDED, own_expert = 0;
    float own_score = 0.0f;
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) {
      if (keys[i] > own_key) own_key = keys[i], own_expert = 32 * i + lane, own_score = scores[i];
    }
    const u32 best_key = __reduce_max_sync(ALL_LANES, own_key);
    const u32 winner = __reduce_min_sync(ALL_LANES, own_key == best_key ? own_expert : EXPERTS);
    const float winners_score = __shfl_sync(ALL_LANES, own_score, winner % 32);
    if (lane == choice) id = winner, weight = winners_score;
#pragma unroll
    for (u32 i = 0; i < EXPERTS_PER_LANE; ++i) {
      if (32 * i + lane == winner) keys[i] = EXCLUDED;
    }
  }

  if constexpr (NORMALIZE) weight /= warp_sum(weight) + 1e-20f;
  if (lane < TOP_K) {
    call.ids[token * TOP_K + lane] = id;
    call.weights[token * TOP_K + lane] = weight * ROUTING_SCALE;
  }
}

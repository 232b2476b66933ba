// A team is the TEAM_THREADS neighbouring threads that share a row of activations.
#pragma once
#include "layer.cuh"

constexpr u32 TEAMS = THREADS / TEAM_THREADS, TEAM_WARPS = TEAM_THREADS / 32;

DEVICE u32 thread_in_team() { return threadIdx.x % TEAM_THREADS; }
DEVICE u32 row_of_team(u32 block) { return block * TEAMS + warp_uniform(threadIdx.x / TEAM_THREADS); }

// The whole team must take part, and only once in a kernel.
DEVICE u32 largest_in_team(u32 own) {
  const u32 in_warp = __reduce_max_sync(ALL_LANES, own);
  if constexpr (TEAM_WARPS == 1) return in_warp;
  __shared__ u32 by_warp[TEAMS][TEAM_WARPS];
  const u32 team = threadIdx.x / TEAM_THREADS;
  if (lane_index() == 0) by_warp[team][thread_in_team() / 32] = in_warp;
  sync_threads<TEAM_THREADS>(1 + team);
  return __reduce_max_sync(ALL_LANES, by_warp[team][lane_index() % TEAM_WARPS]);
}

// Loads, stores and asynchronous copies.
#pragma once
#include "types.cuh"

// The block's dynamic shared memory. The alignment holds in kernels that have no static part.
DEVICE u8* dynamic_shared_bytes() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

DEVICE SharedAddress dynamic_shared_memory() { return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared_bytes())); }

template <int WORDS>
DEVICE void load_shared(u32 (&words)[WORDS], SharedAddress source) {
  static_assert(WORDS == 1 || WORDS == 2 || WORDS == 4);
  if constexpr (WORDS == 1) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(source) : "memory");
  } else if constexpr (WORDS == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(source) : "memory");
  } else {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(source)
                 : "memory");
  }
}

DEVICE void store_shared(SharedAddress target, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(target), "r"(word) : "memory");
}

DEVICE void store_shared(SharedAddress target, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(target), "f"(first), "f"(second) : "memory");
}

DEVICE void store_shared(SharedAddress target, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// For whatever an earlier kernel or another warp wrote. These read L2, as L1 may predate the write, and
// unlike read-only loads they never move ahead of a dependency wait.
DEVICE u32 load_produced(const u32* source) {
  u32 word;
  asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(word) : "l"(source) : "memory");
  return word;
}

DEVICE float load_produced(const float* source) {
  return __uint_as_float(load_produced(reinterpret_cast<const u32*>(source)));
}

DEVICE u16 load_produced(const u16* source) {
  u16 half;
  asm volatile("ld.global.cg.u16 %0, [%1];" : "=h"(half) : "l"(source) : "memory");
  return half;
}

DEVICE u8 load_produced(const u8* source) {
  u32 byte;
  asm volatile("ld.global.cg.u8 %0, [%1];" : "=r"(byte) : "l"(source) : "memory");
  return byte;
}

DEVICE uint2 load_produced(const uint2* source) {
  uint2 words;
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(source) : "memory");
  return words;
}

DEVICE uint4 load_produced(const uint4* source) {
  uint4 words;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source)
               : "memory");
  return words;
}

// A branch around each of an epilogue's many stores would take ptxas ten times as long to compile, so
// these are predicated.
DEVICE void store_if(bool wanted, float* target, float value) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted st.global.f32 [%0], %1; }" ::"l"(target), "f"(value),
               "r"(u32(wanted))
               : "memory");
}

DEVICE void store_if(bool wanted, u16* target, u16 half) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted st.global.u16 [%0], %1; }" ::"l"(target), "h"(half),
               "r"(u32(wanted))
               : "memory");
}

DEVICE void store_if(bool wanted, u32* target, const u32 (&words)[4]) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(target),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(u32(wanted))
               : "memory");
}

// For packed constants. Volatile, so that the load is issued here and not just before its use.
DEVICE u32 load_constant(const u8* source) {
  u32 word;
  asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(source));
  return word;
}

// An L2 policy for data that is read once, so that it does not push out what will be read again.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// For data that several SMs read. On an H100 `evict_normal` slows that, by a sixth in a 16-bit linear.
DEVICE u64 evict_unchanged_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// No L2 policy: with one, ptxas 13.0 can encode an illegal instruction.
DEVICE void copy_16_async(SharedAddress target, const u8* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// So few bytes can only pass through L1. Of an earlier kernel's results, copy them only after this
// thread's own dependency wait, which the PTX manual says makes them visible.
DEVICE void copy_4_async(SharedAddress target, const u8* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Also brings the rest of the source's 128 bytes into L2.
DEVICE void copy_16_of_line_async(SharedAddress target, const u8* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Writes zeros, and reads nothing, unless `present`.
DEVICE void copy_16_or_zeros_async(SharedAddress target, const u8* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING_GROUPS>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// A zero that ptxas cannot see through, and takes to differ between lanes.
DEVICE u32 opaque_zero() {
  u32 lower_lanes;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower_lanes));
  return lower_lanes >> 31;
}

// Where a bulk copy's address is the same in every lane, ptxas 13.0 works it out in uniform registers,
// and loses the high half of `base + (x << n)`.
DEVICE const u8* as_lanes_own(const u8* address) { return address + opaque_zero(); }

// Bulk copies: both addresses and the size are multiples of 16.
DEVICE void bulk_load(SharedAddress target, const u8* source, u32 bytes, SharedAddress barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(as_lanes_own(source)), "r"(bytes), "r"(barrier)
               : "memory");
}

DEVICE void bulk_load(SharedAddress target, const u8* source, u32 bytes, SharedAddress barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          target),
      "l"(as_lanes_own(source)), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

DEVICE void bulk_store(u8* target, SharedAddress source, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(as_lanes_own(target)), "r"(source), "r"(bytes)
               : "memory");
}

DEVICE void commit_bulk_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEVICE void wait_until_bulk_stores_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void wait_for_bulk_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void prefetch_to_l2(const u8* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(as_lanes_own(source)), "r"(bytes) : "memory");
}

constexpr u32 LINE_BYTES = 128;

// Leaves an aligned line with any contents, so that L2 need not write it back.
DEVICE void discard_line(const void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
DEVICE void load_matrices(Pair (&matrices)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

// The same, but lane 4g + t gets value g of rows 2t and 2t + 1.
DEVICE void load_matrices_transposed(Pair (&matrices)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

// Lanes 8i to 8i + 7 give the addresses that the columns of matrix i are written to.
template <int COUNT>
DEVICE void store_matrices_transposed(SharedAddress row, const Pair (&matrices)[COUNT]) {
  static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4);
  if constexpr (COUNT == 1) {
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(matrices[0]) : "memory");
  } else if constexpr (COUNT == 2) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(matrices[0]),
                 "r"(matrices[1])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(matrices[0]),
                 "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
  }
}

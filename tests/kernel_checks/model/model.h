// What the twins ask of the model of a GPU. It includes nothing, so that kernels compile quickly.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Index {
  u32 x;
};
inline Index threadIdx, blockIdx, gridDim;

namespace model {

// Defined beside each kernel.
extern const u32 cluster_blocks;
void run_kernel(const void* parameter, u64 bytes);

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// threads.h
void meet(const char* instruction, void* operands, void (*execute)(void* const* lanes));
void sync_threads(u32 barrier, u32 threads);
void sync_block();
void arrive_in_cluster();
void wait_for_cluster();

// Blocks until all 32 lanes are at `instruction`, and calls `Execute` once with all their operands.
template <class Operands, class Execute>
void as_warp(const char* instruction, Operands& own, Execute) {
  meet(instruction, &own, [](void* const* lanes) { Execute()(reinterpret_cast<Operands* const*>(lanes)); });
}

// memory.h
u32 shared_start();
u32 in_block(u32 address, u32 rank);
u8* shared_bytes(u32 address, u32 bytes, u32 alignment);
void store_shared(u32 address, const void* source, u32 bytes);
void fence_async_proxy();
void wait_for_previous_kernel();
const u8* settled_bytes(const void* address, u32 alignment);
const u8* visible_bytes(const void* address, u32 alignment);

// copies.h
void init_barrier(u32 address, u32 arrivals);
void arrive(u32 address, u32 expected_bytes);
void wait_for_phase(u32 address, u32 parity);
void publish_barriers();
void send(u32 target, const u32* words, u32 barrier);
void copy_small(u32 target, const u8* source, u32 size, bool present);
void commit_copies();
void wait_for_copies(u32 pending_groups);
void arrive_after_copies(u32 barrier);
void copy_and_count(u32 target, const u8* source, u32 bytes, u32 barrier);
void bulk_load(u32 target, const u8* source, u32 bytes, u32 barrier);
u8* bulk_store(u8* target, u32 source, u32 bytes);
void commit_bulk_stores();
void wait_for_bulk_stores(bool until_written);

// tensor_cores.h
void load_matrices(u32* matrices, u32 row);
void store_matrices_transposed(u32 row, const u32* matrices, u32 count);
void mma(float* sums, const u32* a, u32 b0, u32 b1, bool f16, bool fp8);
void wgmma(float* sums, u32 width, const u32* a, u64 descriptor, bool accumulate, bool f16, bool fp8);
void wgmma(float* sums, u32 width, u64 a, u64 b, bool accumulate, bool f16, bool fp8);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(u32 pending_groups);

inline float bf16_value(u16 bits) { return __builtin_bit_cast(float, u32(bits) << 16); }

inline float e4m3_value(u32 byte) {
  const u32 exponent = byte >> 3 & 15, mantissa = byte & 7;
  const float magnitude = (byte & 0x7F) == 0x7F ? __builtin_nanf("") : exponent ? ((8 + mantissa) << exponent) / 1024.0f : mantissa / 512.0f;
  return byte & 0x80 ? -magnitude : magnitude;
}

}  // namespace model

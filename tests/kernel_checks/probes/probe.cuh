// What every probe starts with. A probe uses some wrappers on seeded operands and records what
// each thread sees. src/probes.rs gives the constants and reads the records.
#include "ptx/arithmetic.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"

struct Record {
  u32 line, comparison, value, operands[3];
};

struct Memory {
  alignas(16) u8 input[INPUT_BYTES];  // random
  alignas(128) u8 scratch[INPUT_BYTES];
  Record records[THREADS][MOST_RECORDS];
};

struct Thread {
  Memory& memory;
  u32 index = threadIdx.x, draws = 0, records = 0;
  u32 operands[3] = {};  // shown beside a difference

  DEVICE u32 random() {
    u32 mixed = (++draws * THREADS + index) * 0x9E3779B1;
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B;
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35;
    return mixed ^ mixed >> 16;
  }

  DEVICE void record(u32 line, u32 comparison, u32 value) {
    memory.records[index][records++] = {line, comparison, value, {operands[0], operands[1], operands[2]}};
  }

  DEVICE static u32* shared_words() { return reinterpret_cast<u32*>(dynamic_shared_bytes()); }

  DEVICE void fill_shared() {
    __syncthreads();
    for (u32 word = index; word < SHARED_BYTES / 4; word += THREADS) shared_words()[word] = random();
    __syncthreads();
  }

  // The block records some of its shared memory, from the start.
  DEVICE void record_shared(u32 line, u32 bytes) {
    __syncthreads();
    for (u32 word = index; word < bytes / 4; word += THREADS) record(line, EXACT, shared_words()[word]);
    __syncthreads();
  }

  // Another thread, of any warp. No two threads have the same one.
  DEVICE u32 partner() const { return (index * 37 + 11) % THREADS; }

  // Two whole numbers from -8 to 7, so that sums of their products are exact in any order.
  template <bool F16>
  DEVICE Pair small_pair() {
    const float low = int(random() % 16) - 8, high = int(random() % 16) - 8;
    return F16 ? round_to_f16x2(low, high) : round_to_bf16x2(low, high);
  }
};

#define RECORD(...) thread.record(__LINE__, EXACT, __VA_ARGS__)
#define RECORD_FLOAT(...) thread.record(__LINE__, ANY_NAN, __float_as_uint(__VA_ARGS__))
#define RECORD_APPROXIMATE(...) thread.record(__LINE__, APPROXIMATE, __float_as_uint(__VA_ARGS__))
#define RECORD_EACH(words) for (u32 word : words) RECORD(word)
#define RECORD_SHARED(bytes) thread.record_shared(__LINE__, bytes)

DEVICE void probe(Thread& thread);

// Registers can be handed over only in a kernel with bounds.
extern "C" __global__ void __launch_bounds__(THREADS, 4) CLUSTER run_probe(Memory* memory) {
  Thread thread = {*memory};
  probe(thread);
}

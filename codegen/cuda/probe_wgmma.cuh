// The GEMM's wgmma with nothing around it: no loads, no casts and no epilogue.
// A block's sums take over half an SM's registers, so each SM gets one block.

extern "C" __global__ void __launch_bounds__(THREADS, 1) nibble_probe_wgmma(float* sink) {
  constexpr u32 SLICES = COLUMNS / 16;
  constexpr u32 ROW_BYTES = COLUMNS * sizeof(bf16);
  constexpr u32 WORDS = TOKENS * ROW_BYTES / 4;
  extern __shared__ __align__(1024) bf16x2 tokens[];
  for (u32 word = threadIdx.x; word < WORDS; word += THREADS) tokens[word] = noise(word);
  fence_async_proxy();
  __syncthreads();
  const u32 start = static_cast<u32>(__cvta_generic_to_shared(tokens)) % (1 << 18) / 16;

  // A slice of 16 columns is two chunks of 16 bytes.
  u64 descriptors[SLICES];
#pragma unroll
  for (u32 i = 0; i < SLICES; ++i) descriptors[i] = wgmma_descriptor<ROW_BYTES>(start + 2 * i);
  bf16x2 weights[SLICES][4];
  fill_with_noise(weights, WORDS);
  float sums[TOKENS / 2];
#pragma unroll
  for (u32 i = 0; i < TOKENS / 2; ++i) {
    sums[i] = 0;
    pin(sums[i]);
  }

#pragma unroll 1
  for (u32 round = 0; round < ROUNDS; ++round) {
    wgmma_fence();
    wgmma<true>(sums, weights, descriptors);
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();

  float total = 0;
#pragma unroll
  for (u32 i = 0; i < TOKENS / 2; ++i) {
    pin(sums[i]);
    total += sums[i];
  }
  // The store keeps the sums alive. They are finite, so it never happens.
  if (total != total) *sink = total;
}

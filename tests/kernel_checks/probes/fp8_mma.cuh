#include "ptx/fp8_mma.cuh"

DEVICE u32 small_codes(Thread& thread) {
  const Pair low = thread.small_pair<false>(), high = thread.small_pair<false>();
  return round_to_e4m3x2(low_half(low), high_half(low)) | round_to_e4m3x2(low_half(high), high_half(high)) << 16;
}

DEVICE void probe(Thread& thread) {
  float sums[4];
  for (float& sum : sums) sum = thread.random() % 100;
  u32 a[4], b[2];
  for (u32& word : a) word = small_codes(thread);
  for (u32& word : b) word = small_codes(thread);
  mma_16x8x32_e4m3(sums, a, b[0], b[1]);
  for (float sum : sums) RECORD(int(sum));
}

// Copies of 4 and of 16 bytes, and the ways of waiting that every architecture has.
DEVICE void probe(Thread& thread) {
  constexpr u32 ROUND_BYTES = 16 * THREADS;
  const SharedAddress own = dynamic_shared_memory() + 16 * thread.index;
  const u8* source = thread.memory.input + 16 * thread.partner();
  u32 words[4];
  thread.fill_shared();

  copy_16_async(own, source);
  commit_copies();
  copy_16_or_zeros_async(own + ROUND_BYTES, source + ROUND_BYTES, thread.index % 3 != 0);
  commit_copies();
  wait_for_copies<1>();
  load_shared(words, own);
  RECORD_EACH(words);
  wait_for_copies<0>();
  sync_threads<64>(1 + thread.index / 64);
  load_shared(words, (own ^ 16 * 45) + ROUND_BYTES);
  RECORD_EACH(words);

  __syncthreads();
  copy_4_async(own + 4, source + 8);
  commit_copies();
  wait_for_copies<0>();
  load_shared(words, own);
  RECORD_EACH(words);

  // One stage, filled and emptied over both parities.
  const SharedAddress full = dynamic_shared_memory() + 2 * ROUND_BYTES, empty = full + 8;
  if (thread.index == 0) init_barrier(full, THREADS), init_barrier(empty, THREADS);
  __syncthreads();
  for (u32 round = 0; round < 4; ++round) {
    poll_for_phase(empty, (round + 1) % 2);
    copy_16_of_line_async(own, source + round * ROUND_BYTES);
    arrive_after_copies(full);
    poll_for_phase(full, round % 2);
    load_shared(words, dynamic_shared_memory() + 16 * thread.partner());
    RECORD_EACH(words);
    arrive(empty);
  }
}

template <int WORDS>
DEVICE void record_load(Thread& thread) {
  u32 words[WORDS];
  load_shared(words, dynamic_shared_memory() + thread.partner() * sizeof(words));
  RECORD_EACH(words);
}

DEVICE void probe(Thread& thread) {
  const u8* source = thread.memory.input + 16 * thread.partner();
  RECORD(load_constant(source + 4));
  RECORD(load_produced(source + 7));
  RECORD(load_produced(reinterpret_cast<const u16*>(source + 2)));
  RECORD(load_produced(reinterpret_cast<const u32*>(source + 12)));
  RECORD_FLOAT(load_produced(reinterpret_cast<const float*>(source + 4)));
  const uint2 two = load_produced(reinterpret_cast<const uint2*>(source + 8));
  const uint4 four = load_produced(reinterpret_cast<const uint4*>(source));
  const u32 words[] = {two.x, two.y, four.x, four.y, four.z, four.w};
  RECORD_EACH(words);
  float* own = reinterpret_cast<float*>(thread.memory.scratch) + thread.index;
  store_if(true, own, 1.5f);
  store_if(thread.index % 2, own, 2.5f);
  RECORD_FLOAT(load_produced(own));
  store_if(thread.index % 3, reinterpret_cast<u16*>(own) + 1, u16(0x1234));
  RECORD_FLOAT(load_produced(own));
  u32* chunk = reinterpret_cast<u32*>(thread.memory.scratch) + THREADS + 4 * thread.index;
  const u32 ones[] = {1, 1, 1, 1};
  store_if(true, chunk, ones);
  store_if(thread.index % 2, chunk, {two.x, two.y, four.z, four.w});
  for (u32 i = 0; i < 4; ++i) RECORD(load_produced(chunk + i));
  // Only the neighbours of a discarded line keep their contents.
  __syncthreads();
  if (thread.index % 16 == 0) discard_line(chunk);
  __syncthreads();
  RECORD(load_produced(chunk + (thread.index % 16 < 8 ? LINE_BYTES / 4 : 0)));

  const SharedAddress shared = dynamic_shared_memory();
  RECORD(shared % 1024);
  thread.fill_shared();
  record_load<1>(thread);
  record_load<2>(thread);
  record_load<4>(thread);
  Pair matrices[4];
  load_matrices(matrices, shared + 16 * thread.partner());
  RECORD_EACH(matrices);
  load_matrices_transposed(matrices, shared + 16 * thread.partner());
  RECORD_EACH(matrices);

  __syncthreads();
  store_shared(shared + 16 * thread.partner(), matrices);
  RECORD_SHARED(16 * THREADS);
  __syncthreads();
  store_shared(shared + 16 * thread.partner(), thread.index + 0.5f, thread.index + 0.25f);
  store_shared(shared + 16 * thread.partner() + 12, thread.random());
  RECORD_SHARED(16 * THREADS);
}

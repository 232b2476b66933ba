// The host's twin of codegen/cuda/ptx/memory.cuh.
#pragma once
#include "types.cuh"

DEVICE SharedAddress dynamic_shared_memory() { return model::shared_start(); }
DEVICE u8* dynamic_shared_bytes() { return model::shared_bytes(model::shared_start(), 0, 1); }

template <int WORDS>
DEVICE void load_shared(u32 (&words)[WORDS], SharedAddress source) {
  __builtin_memcpy(words, model::shared_bytes(source, sizeof(words), sizeof(words)), sizeof(words));
}

DEVICE void store_shared(SharedAddress target, u32 word) { model::store_shared(target, &word, sizeof(word)); }
DEVICE void store_shared(SharedAddress target, const u32 (&words)[4]) { model::store_shared(target, words, sizeof(words)); }

DEVICE void store_shared(SharedAddress target, float first, float second) {
  const float values[] = {first, second};
  model::store_shared(target, values, sizeof(values));
}

template <class T>
DEVICE T load_produced(const T* source) {
  return *reinterpret_cast<const T*>(model::visible_bytes(source, sizeof(T)));
}

// A read-only load may be moved ahead of the dependency wait, wherever it stands.
DEVICE u32 load_constant(const u8* source) { return *reinterpret_cast<const u32*>(model::settled_bytes(source, 4)); }

DEVICE u64 evict_first_policy() { return 0; }
DEVICE u64 evict_unchanged_policy() { return 0; }

DEVICE void copy_4_async(SharedAddress target, const u8* source) { model::copy_small(target, source, 4, true); }
DEVICE void copy_16_async(SharedAddress target, const u8* source) { model::copy_small(target, source, 16, true); }
DEVICE void copy_16_of_line_async(SharedAddress target, const u8* source) { model::copy_small(target, source, 16, true); }
DEVICE void copy_16_or_zeros_async(SharedAddress target, const u8* source, bool present) {
  model::copy_small(target, source, 16, present);
}

template <int PENDING_GROUPS>
DEVICE void wait_for_copies() { model::wait_for_copies(PENDING_GROUPS); }

DEVICE void bulk_load(SharedAddress target, const u8* source, u32 bytes, SharedAddress barrier, u64 /* policy */ = 0) {
  model::bulk_load(target, source, bytes, barrier);
}

DEVICE void wait_until_bulk_stores_have_read() { model::wait_for_bulk_stores(false); }
DEVICE void wait_for_bulk_stores() { model::wait_for_bulk_stores(true); }

// Touches both ends, so that a range outside its buffer faults.
DEVICE void prefetch_to_l2(const u8* source, u32 bytes) {
  const volatile u8* range = model::visible_bytes(source, 16);
  (void)(range[0] + range[bytes - 1]);
}

constexpr u32 LINE_BYTES = 128;

DEVICE void discard_line(const void* line) {
  if (u64(line) % LINE_BYTES != 0) model::fail("%p does not start a line", line);
  __builtin_memset(const_cast<void*>(line), 0xFF, LINE_BYTES);
}

DEVICE void load_matrices_transposed(Pair (&matrices)[4], SharedAddress row) {
  struct Lane {
    u32 *matrices, row;
  } own = {matrices, row};
  model::as_warp("ldmatrix.trans", own, [](Lane* const* lanes) {
    for (u32 i = 0; i < 4 * 32; ++i) {
      const u32 matrix = i / 32, lane = i % 32;
      auto value = [&](u32 row) { return reinterpret_cast<const u16*>(model::shared_bytes(lanes[8 * matrix + row]->row, 16, 16))[lane / 4]; };
      lanes[lane]->matrices[matrix] = value(lane % 4 * 2) | u32(value(lane % 4 * 2 + 1)) << 16;
    }
  });
}

template <int COUNT>
DEVICE void store_matrices_transposed(SharedAddress row, const Pair (&matrices)[COUNT]) {
  model::store_matrices_transposed(row, matrices, COUNT);
}

using model::bulk_store, model::commit_bulk_stores, model::commit_copies, model::load_matrices;
DEVICE u32 opaque_zero() { return 0; }
DEVICE const u8* as_lanes_own(const u8* address) { return address; }

DEVICE void store_if(bool wanted, float* target, float value) {
  if (wanted) *target = value;
}

DEVICE void store_if(bool wanted, u16* target, u16 half) {
  if (wanted) *target = half;
}

DEVICE void store_if(bool wanted, u32* target, const u32 (&words)[4]) {
  if (wanted) *reinterpret_cast<uint4*>(target) = {words[0], words[1], words[2], words[3]};
}

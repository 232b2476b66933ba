// A per-slot GEMM that quantizes its activations in shared memory. Every block repeats that, which
// saves a launch.
#pragma once
#include "quantize_chunk.cuh"
#include "slot_gemm.cuh"

using SlotCall = Choose<Matrix::IS_FIRST, QuantizeCall, Call>;

class QuantizedRow {
 public:
  DEVICE QuantizedRow(const Call& call, u32 expert) : scale(encode_scale(call, expert, !Matrix::IS_FIRST)) {}

  DEVICE static u32 input_row(u32 token) { return token / INPUT_ROWS; }
  DEVICE static bool is_copied(const QuantizeCall& call) { return !call.input_scales; }
  DEVICE static bool is_copied(const Call&) { return true; }

  // Each thread takes the chunks that it copied, so no barrier is needed before this.
  DEVICE void finish(const Call&, SharedAddress row, u32, u32 thread, u32 threads) const {
    auto load = [&](u32 chunk) {
      Chunk<Value> values;
      load_shared(values.words, row + 16 * chunk);
      return values;
    };
    fill(row, thread, threads, load, [&](const Chunk<Value>& values) { return quantize_chunk(values, scale); });
  }

  DEVICE void finish(const QuantizeCall& call, SharedAddress row, u32 token, u32 thread, u32 threads) const {
    if (is_copied(call)) return finish(static_cast<const Call&>(call), row, token, thread, threads);
    auto load = [&](u32 chunk) { return load_given(call, input_row(token), chunk); };
    fill(row, thread, threads, load, [&](const Given& given) { return quantize_given(given, scale); });
  }

 private:
  // Whole warps call `convert`, and lanes in the padding or past it bring zeros.
  template <class Load, class Convert>
  DEVICE static void fill(SharedAddress row, u32 thread, u32 threads, Load load, Convert convert) {
    constexpr u32 CHUNKS = (Matrix::IS_FIRST ? HIDDEN : INTERMEDIATE) / 8, PADDED_CHUNKS = SLOT_ACTIVATION_BYTES / 16;
#pragma unroll 1
    for (u32 chunk = thread; chunk - lane_index() < PADDED_CHUNKS; chunk += threads) {
      decltype(load(0u)) loaded = {};
      if (chunk < CHUNKS) loaded = load(chunk);
      const Chunk<Value> converted = convert(loaded);
      if (chunk < PADDED_CHUNKS) store_shared(row + 16 * chunk, converted.words);
    }
  }

  const float scale;
};

DEVICE void quantizing_slot_gemm(const SlotCall& call) { slot_gemm<QuantizedRow>(call); }

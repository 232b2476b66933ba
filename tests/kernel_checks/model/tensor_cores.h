// ldmatrix, stmatrix, mma.sync and wgmma, with the fragments that the PTX manual describes.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
#pragma once
#include <array>
#include <deque>

#include "memory.h"

namespace model {

void load_matrices(u32* matrices, u32 row) {
  struct Lane {
    u32 *matrices, row;
  } own = {matrices, row};
  as_warp("ldmatrix", own, [](Lane* const* lanes) {
    for (u32 matrix = 0; matrix < 4; ++matrix) {
      for (u32 lane = 0; lane < 32; ++lane) {
        const u8* row = shared_bytes(lanes[8 * matrix + lane / 4]->row, 16, 16);
        memcpy(&lanes[lane]->matrices[matrix], row + lane % 4 * 4, 4);
      }
    }
  });
}

void store_matrices_transposed(u32 row, const u32* matrices, u32 count) {
  struct Lane {
    const u32* matrices;
    u32 row, count;
  } own = {matrices, row, count};
  as_warp("stmatrix", own, [](Lane* const* lanes) {
    for (u32 giver = 0; giver < 8 * lanes[0]->count; ++giver) {
      const u32 matrix = giver / 8, column = giver % 8;
      u16 values[8];
      for (u32 i = 0; i < 8; ++i) values[i] = lanes[4 * i + column / 2]->matrices[matrix] >> 16 * (column % 2);
      store_shared(lanes[giver]->row, values, 16);
    }
  });
}

// The product of a warp's operand A, of 16 rows of 32 bytes, and columns of B, before it is added to the sums.
// It is held in FP64, so it errs less than a tensor core does.
class Product {
 public:
  template <class Lane>
  explicit Product(Lane* const* lanes, bool fp8) : f16(lanes[0]->f16), size(fp8 ? 1 : 2) {
    for (u32 lane = 0; lane < 32; ++lane) {
      sums[lane] = lanes[lane]->sums;
      for (u32 byte = 0; byte < 16; byte += size) {
        const u32 word = byte / 4, k = (4 * (lane % 4) + 16 * (word / 2) + byte % 4) / size;
        a[k][lane / 4 + 8 * (word % 2)] = value(lanes[lane]->a[word] >> 8 * (byte % 4));
      }
    }
  }

  void add_column(const u16 (&b)[16]) {
    std::array<double, 16> column = {};
    for (u32 k = 0; k < 32 / size; ++k) {
      const double factor = value(b[k * size / 2] >> k * size % 2 * 8);
      for (u32 row = 0; row < 16; ++row) column[row] += a[k][row] * factor;
    }
    columns.push_back(column);
  }

  void write(bool accumulate) const {
    for (u32 n = 0; n < columns.size(); ++n) {
      for (u32 row = 0; row < 16; ++row) {
        float& sum = sums[row % 8 * 4 + n % 8 / 2][n / 8 * 4 + row / 8 * 2 + n % 2];
        sum = accumulate ? sum + columns[n][row] : columns[n][row];
      }
    }
  }

 private:
  double value(u16 bits) const {
    return size == 1 ? e4m3_value(bits & 0xFF) : f16 ? float(__builtin_bit_cast(_Float16, bits)) : bf16_value(bits);
  }

  bool f16;
  u32 size;  // of a value, in bytes
  float* sums[32];
  double a[32][16];  // [k][row]
  std::vector<std::array<double, 16>> columns;
};

void mma(float* sums, const u32* a, u32 b0, u32 b1, bool f16, bool fp8) {
  struct Lane {
    float* sums;
    const u32* a;
    u32 b[2];
    bool f16, fp8;
  } own = {sums, a, {b0, b1}, f16, fp8};
  as_warp("mma.sync", own, [](Lane* const* lanes) {
    Product product(lanes, lanes[0]->fp8);
    for (u32 n = 0; n < 8; ++n) {
      u16 b[16];
      for (u32 k = 0; k < 16; ++k) b[k] = lanes[4 * n + k % 8 / 2]->b[k / 8] >> 16 * (k % 2);
      product.add_column(b);
    }
    product.write(true);
  });
}

// A wgmma reads shared memory from its issue until it retires, and only then writes its sums.
struct Wgmma {
  Product product;
  bool accumulate;
  AsyncRead operands;
};

struct WgmmaQueue {
  bool is_fenced = false;
  std::vector<Wgmma> open;
  std::deque<std::vector<Wgmma>> committed;
};

std::vector<WgmmaQueue> wgmma_queues;

WgmmaQueue& own_wgmmas() { return wgmma_queues[self / 32]; }

void reset_tensor_cores() { wgmma_queues.assign(cluster_threads / 32, {}); }

// Where a K-major operand keeps 8 values of a column. The swizzle acts on address bits.
u32 chunk_address(u64 descriptor, u32 column, u32 chunk) {
  const u32 start = (descriptor & 0x3FFF) * 16, stride = (descriptor >> 32 & 0x3FFF) * 16, mode = descriptor >> 62;
  if ((descriptor >> 49 & 7) != 0) fail("the descriptor %llx is of a kind that is not modelled", descriptor);
  if (mode == 0) return in_block(start + column / 8 * stride + (chunk * (descriptor >> 16 & 0x3FFF) + column % 8) * 16, own_rank());
  const u32 row_bytes = 256 >> mode;
  const u32 address = start + column / 8 * stride + column % 8 * row_bytes + chunk * 16;
  return in_block(address ^ (address / 128 % (row_bytes / 16) * 16), own_rank());
}

void wgmma(float* sums, u32 width, const u32* a, u64 descriptor, bool accumulate, bool f16, bool fp8) {
  struct Lane {
    float* sums;
    const u32* a;
    u64 descriptor;
    u32 width;
    bool accumulate, f16, fp8;
  } own = {sums, a, descriptor, width, accumulate, f16, fp8};
  as_warp("wgmma", own, [](Lane* const* lanes) {
    const Lane& first = *lanes[0];
    if (!own_wgmmas().is_fenced) fail("no wgmma.fence precedes a group with operands in registers");
    for (u32 lane = 1; lane < 32; ++lane) {
      if (lanes[lane]->descriptor != first.descriptor) fail("the lanes of a wgmma have different descriptors");
    }
    Wgmma& issued = own_wgmmas().open.emplace_back(Wgmma{Product(lanes, first.fp8), first.accumulate});
    for (u32 n = 0; n < first.width; ++n) {
      u16 b[16];
      for (u32 chunk = 0; chunk < 2; ++chunk) {
        memcpy(b + 8 * chunk, issued.operands.add(chunk_address(first.descriptor, n, chunk)), 16);
      }
      issued.product.add_column(b);
    }
  });
}

// With A in shared memory.
void wgmma(float* sums, u32 width, u64 a, u64 b, bool accumulate, bool f16, bool fp8) {
  auto chunk = [&](u32 word) { return chunk_address(a, self / 32 % 4 * 16 + word % 2 * 8 + self % 32 / 4, word / 2); };
  u32 words[4];
  for (u32 word = 0; word < 4; ++word) memcpy(words + word, shared_bytes(chunk(word), 16, 16) + self % 4 * 4, 4);
  wgmma(sums, width, words, b, accumulate, f16, fp8);
  own_wgmmas().open.back().operands.add(chunk(self % 4));
}

void wgmma_fence() {
  meet("wgmma.fence", nullptr, [](void* const*) { own_wgmmas().is_fenced = true; });
}

void wgmma_commit() {
  meet("wgmma.commit_group", nullptr, [](void* const*) {
    own_wgmmas().committed.push_back(std::exchange(own_wgmmas().open, {}));
    own_wgmmas().is_fenced = false;
  });
}

void wgmma_wait(u32 pending_groups) {
  as_warp("wgmma.wait_group", pending_groups, [](u32* const* lanes) {
    for (auto& groups = own_wgmmas().committed; groups.size() > *lanes[0]; groups.pop_front()) {
      for (Wgmma& retired : groups.front()) {
        retired.operands.finish("a wgmma");
        retired.product.write(retired.accumulate);
      }
    }
  });
}

}  // namespace model

// mbarriers and asynchronous copies. A copy poisons its target at once and lands as late as it may.
#pragma once
#include "memory.h"

namespace model {

struct Barrier {
  u32 arrivals, missing_arrivals, maker, parity = 0;
  bool is_published = false;
  long missing_bytes = 0;
  Waiters waiters;

  void end_phase_if_complete() {
    if (missing_arrivals != 0 || missing_bytes != 0) return;
    missing_arrivals = arrivals;
    parity ^= 1;
    wake(waiters);
  }
};

struct SmallCopy {
  u32 target, size;
  u8 bytes[16];
};

struct BulkStore {
  u8* target;
  std::vector<u8> bytes;
  AsyncRead source;
};

struct ThreadCopies {
  std::vector<SmallCopy> issued;
  std::vector<size_t> group_ends;
  size_t landed = 0;
  std::vector<BulkStore> stores, committed_stores;

  void land(size_t end) {
    for (; landed < end; ++landed) store_shared(issued[landed].target, issued[landed].bytes, issued[landed].size);
  }
};

std::map<u32, Barrier> barriers;
std::vector<ThreadCopies> copies;

void reset_copies() {
  barriers.clear();
  copies.assign(cluster_threads, {});
}

void fail_if_copies_are_in_flight() {
  for (const ThreadCopies& thread : copies) {
    if (thread.landed < thread.issued.size() || !thread.stores.empty() || !thread.committed_stores.empty()) {
      fail("the block has ended with copies in flight");
    }
  }
}

Barrier& barrier_at(u32 address) {
  const auto found = barriers.find(address);
  if (found == barriers.end()) fail("the mbarrier at %u is not initialised", address);
  return found->second;
}

void init_barrier(u32 address, u32 arrivals) {
  shared_bytes(address, 8, 8);
  barriers[address] = {arrivals, arrivals, self};
}

void arrive(u32 address, u32 expected_bytes) {
  Barrier& barrier = barrier_at(address);
  if (barrier.missing_arrivals-- == 0) fail("the mbarrier at %u has too many arrivals", address);
  barrier.missing_bytes += expected_bytes;
  barrier.end_phase_if_complete();
}

void wait_for_phase(u32 address, u32 parity) {
  Barrier& barrier = barrier_at(address);
  while (barrier.parity == parity) {
    barrier.waiters.push_back(self);
    suspend("an mbarrier");
  }
}

void copy_small(u32 target, const u8* source, u32 size, bool present) {
  SmallCopy copy = {target, size};
  if (present) memcpy(copy.bytes, visible_bytes(source, size), size);
  memset(shared_bytes(target, size, size), POISON, size);
  copies[self].issued.push_back(copy);
}

void commit_copies() { copies[self].group_ends.push_back(copies[self].issued.size()); }

void wait_for_copies(u32 pending_groups) {
  ThreadCopies& own = copies[self];
  if (own.group_ends.size() > pending_groups) own.land(own.group_ends.rbegin()[pending_groups]);
}

void arrive_after_copies(u32 barrier) {
  ThreadCopies& own = copies[self];
  completions.push_back({own_rank(), [&own, barrier, end = own.issued.size()] {
    own.land(end);
    arrive(barrier, 0);
  }});
}

void check_bulk_size(u32 bytes) {
  if (bytes % 16 != 0) fail("a bulk copy of %u bytes is not a multiple of 16", bytes);
}

// Into this block's shared memory.
void copy_and_count(u32 target, const u8* source, u32 bytes, u32 barrier) {
  u8* place = shared_bytes(target, bytes, 16);
  memset(place, POISON, bytes);
  completions.push_back({own_rank(), [=, data = std::vector<u8>(source, source + bytes)] {
    memcpy(place, data.data(), bytes);
    barrier_at(barrier).missing_bytes -= bytes;
    barrier_at(barrier).end_phase_if_complete();
  }});
}

void bulk_load(u32 target, const u8* source, u32 bytes, u32 barrier) {
  check_bulk_size(bytes);
  copy_and_count(target, visible_bytes(source, 16), bytes, barrier);
}

void publish_barriers() {
  for (auto& [address, barrier] : barriers) barrier.is_published |= barrier.maker == self;
}

void send(u32 target, const u32* words, u32 barrier) {
  if (target / RANK_STRIDE != barrier / RANK_STRIDE) fail("%u and its mbarrier are in different blocks", target);
  if (!barrier_at(barrier).is_published) fail("the mbarrier at %u is not published", barrier);
  const u32 sender = std::exchange(self, target / RANK_STRIDE * block_threads);
  copy_and_count(target, reinterpret_cast<const u8*>(words), 16, barrier);
  self = sender;
}

// Returns the bytes that will land.
u8* bulk_store(u8* target, u32 source, u32 bytes) {
  check_bulk_size(bytes);
  if (visible_bytes(target, 16) != target) fail("a bulk store precedes the wait for the previous kernel");
  const u8* place = shared_bytes(source, bytes, 16);
  BulkStore& store = copies[self].stores.emplace_back(BulkStore{target, {place, place + bytes}});
  for (u32 byte = 0; byte < bytes; byte += 16) store.source.add(source + byte);
  return store.bytes.data();
}

void commit_bulk_stores() {
  ThreadCopies& own = copies[self];
  for (BulkStore& store : std::exchange(own.stores, {})) own.committed_stores.push_back(std::move(store));
}

void wait_for_bulk_stores(bool until_written) {
  std::vector<BulkStore>& stores = copies[self].committed_stores;
  for (BulkStore& store : stores) store.source.finish("a bulk store");
  if (!until_written) return;
  for (const BulkStore& store : stores) memcpy(store.target, store.bytes.data(), store.bytes.size());
  stores.clear();
}

}  // namespace model

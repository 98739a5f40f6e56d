// The way of the weights: from global memory into their ring, and from there into registers.
//
// A slot holds the tile's records for kParts consecutive blocks of K, as [part][strip][record].
// Strips past the edge of w are not loaded. Whatever lies in their place reaches only channels that
// are never stored.
#pragma once
#include "ptx/copy.cuh"
#include "gemm/ring.cuh"
#include "gemm/schedule.cuh"

constexpr u32 kPartBytes = kTileStrips * kWeightTileBytes;
static_assert(kWeightSlotBytes == kParts * kPartBytes);

// Bounds the slots that are requested but have not landed. The grid as a whole needs only enough of
// them to cover the memory's latency. More would just queue, with the first activations behind
// them: a whole ring at once costs up to 3 us on an H100.
class Throttle {
  WeightRing oldest;
  int credit = min(kWeightSlots,
                   max(2, ceil_div(kGridSlotsInFlight, min(gridDim.x, kResidentBlocks))));

 public:
  DEVICE void wait() {
    if (credit > 0) {
      --credit;
    } else {
      oldest.wait_full();
      oldest.advance();
    }
  }
};

// The weight loader. Unless it needs the routing, it never waits for the previous kernel, so its
// ring is already full when that kernel ends.
DEVICE void load_weights(const Problem& problem, int lane) {
  WeightRing::open();
  if (kBulkWeights && !elect_sync()) return;
  WeightRing ring;
  Throttle throttle;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    const u32 bytes = tile.strips * kWeightTileBytes;
    const i64 pitch = schedule.block_pitch();
    const u8* source = tile.own(problem, problem.records) + tile.first_block * pitch +
                       i64(tile.strip) * kWeightTileBytes;
    // Weights that no other block wants should not push the activations out of the L2.
    const u64 policy =
        tile.reads_weights_once ? createpolicy_evict_first() : createpolicy_evict_normal();

#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; block += kParts) {
      const int parts = min(kParts, tile.end_block - block);
      throttle.wait();
      ring.wait_empty();
      if constexpr (kBulkWeights) mbarrier_arrive_expect_tx(ring.full(), parts * bytes);
#pragma unroll
      for (int part = 0; part < kParts; ++part, source += pitch) {
        if (part > 0 && part >= parts) break;
        const u32 destination = ring.data() + part * kPartBytes;
        if constexpr (kBulkWeights) {
          if (kPair == 1 || bytes) cp_async_bulk(destination, source, bytes, ring.full(), policy);
        } else {
#pragma unroll
          for (u32 at = 0; at < kPartBytes; at += 16 * 32)
            if (at + 16 * lane < bytes)
              cp_async(destination + 16 * lane + at, source + 16 * lane + at);
        }
      }
      if constexpr (!kBulkWeights) cp_async_mbarrier_arrive(ring.full());
      ring.advance();
    }
  }
  if constexpr (!kBulkWeights) cp_async_wait_all();
}

// Reads a math warp's records from the ring's current slot.
DEVICE void read_records(Decoder (&records)[kWarpStrips], const WeightRing& ring,
                         const Thread& me) {
  const u32 first = ring.data() + me.part * kPartBytes + me.strip * kWeightTileBytes;
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) records[s].load(first + s * kWeightTileBytes, me.lane);
}

// The main loop of the wgmma pipeline, for sm90 and 16-bit activations. block.cuh has the rest of
// the kernel.
//
// Weights are operand A, since only that one may come from registers. Tokens are operand B, which
// the tensor cores read straight from an activation slot.
#pragma once
#include "gemm/warpgroup.cuh"

constexpr int kSlotSteps = kSlotBoxes / kParts * kBoxSteps;  // that one warpgroup takes from a slot

// Steps are decoded and committed in batches, and one batch runs on the tensor cores while the next
// is decoded.
//
// For a wgmma that is in flight across the loop's end, ptxas reserves the weights' registers
// throughout the kernel. With several lengths of loop that is too many, so then each block of K
// runs dry (kDrains), and other warpgroups fill the gap.
template <int kTokens>
DEVICE void multiply_tile(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  static_assert(kSlotSteps % kBatchSteps == 0 && kTileSteps % (2 * kBatchSteps) == 0);
  u32 a[2][kBatchSteps][kWarpStrips][4];
  u32 draining = 0;  // the empty barrier of the slot whose last wgmma may still be in flight
  u64 descriptor;

#pragma unroll
  for (auto& strip : acc) pin<kTokens / 2>(strip);
#pragma unroll 1
  for (int block = tile.first_block + me.part; block < tile.end_block; block += kParts) {
    Decoder records[kWarpStrips];
    weights.wait_full();
    read_records(records, weights, me);

#pragma unroll
    for (int batch = 0; batch < kTileSteps; batch += kBatchSteps) {
      // The batch that last read this buffer was retired by the wait below, one round ago.
      auto& buffer = a[batch / kBatchSteps % 2];
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i)
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) {
          records[s].decode(batch + i, buffer[i][s]);
          pin<4>(buffer[i][s]);
        }

      if (batch % kSlotSteps == 0) descriptor = await_slot(activations, me);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const u64 b = descriptor + descriptor_offset(0, (batch + i) % kSlotSteps);
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) wgmma<kTokens, true>(acc[s], buffer[i][s], b);
      }
      wgmma_commit_group();
      wgmma_wait_group<1>();

      // Every earlier batch has retired. If this one began a slot, the previous has no reader left.
      if (batch % kSlotSteps == 0 && (batch > 0 || draining)) mbarrier_arrive(draining);
      if ((batch + kBatchSteps) % kSlotSteps == 0) {
        draining = activations.empty();
        activations.advance();
      }
    }
    mbarrier_arrive(weights.empty());
    weights.advance();
    if constexpr (kDrains) {
      wgmma_wait_group<0>();
      mbarrier_arrive(draining);
      draining = 0;
    }
  }
  wgmma_wait_group<0>();
#pragma unroll
  for (auto& strip : acc) pin<kTokens / 2>(strip);
  if (kPersistent && draining) mbarrier_arrive(draining);
}

// The main loop of the wgmma pipeline, for sm90 and 16-bit activations. block.cuh has the rest of
// the kernel.
//
// Weights are operand A, since only that one may come from registers. Tokens are operand B, which
// the tensor cores read straight from an activation slot.
#pragma once
#include "warpgroup.cuh"

constexpr int kSlotSteps = kSlotBoxes / kParts * kBoxSteps;  // that one warpgroup takes from a slot

// Steps are decoded and committed in batches, and one batch runs on the tensor cores while the next
// is decoded.
template <int kTokens>
DEVICE void multiply_old(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  static_assert(kSlotSteps % kBatchSteps == 0 && kBlockSteps % (2 * kBatchSteps) == 0);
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
    for (int batch = 0; batch < kBlockSteps; batch += kBatchSteps) {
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
  }
  wgmma_wait_group<0>();
#pragma unroll
  for (auto& strip : acc) pin<kTokens / 2>(strip);
  if (kPersistent && draining) mbarrier_arrive(draining);
}

// Steps are decoded and committed in batches, and one batch runs on the tensor cores while the next
// is decoded. A warpgroup lets them run dry after each block, and the others fill that gap. If a
// wgmma were in flight across the loop's end, ptxas would reserve its weights' registers for the
// whole kernel, and again for every length of loop.
template <int kTokens>
DEVICE void multiply_new(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  static_assert(kSlotSteps % kBatchSteps == 0 && kBlockSteps % (2 * kBatchSteps) == 0);
  Decoder records[kWarpStrips];
  u32 a[2][kBatchSteps][kWarpStrips][4];
  auto decode = [&](int batch) {
    if (batch == 0) {
      weights.wait_full();
      read_records(records, weights, me);
    }
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i)
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) {
        records[s].decode(batch + i, a[batch / kBatchSteps % 2][i][s]);
        pin<4>(a[batch / kBatchSteps % 2][i][s]);
      }
  };

  int block = tile.first_block + me.part;
  if (block >= tile.end_block) return;
  decode(0);
#pragma unroll
  for (auto& strip : acc) pin<kTokens / 2>(strip);
#pragma unroll 1
  do {
    u32 slot_empty, previous_empty;
    u64 descriptor;
    block += kParts;
#pragma unroll
    for (int batch = 0; batch < kBlockSteps; batch += kBatchSteps) {
      if (batch % kSlotSteps == 0) {
        descriptor = await_slot(activations, me);
        previous_empty = slot_empty, slot_empty = activations.empty();
        activations.advance();
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const u64 b = descriptor + descriptor_offset(0, (batch + i) % kSlotSteps);
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s)
          wgmma<kTokens, true>(acc[s], a[batch / kBatchSteps % 2][i][s], b);
      }
      wgmma_commit_group();

      if (batch > 0) {  // the batch before gives up its registers, and maybe its slot
        wgmma_wait_group<1>();
        if (batch % kSlotSteps == 0) mbarrier_arrive(previous_empty);
      }
      if (batch + kBatchSteps < kBlockSteps) decode(batch + kBatchSteps);
    }
    mbarrier_arrive(weights.empty());
    weights.advance();
    if (block < tile.end_block) decode(0);
    wgmma_wait_group<0>();
    mbarrier_arrive(slot_empty);
  } while (block < tile.end_block);
#pragma unroll
  for (auto& strip : acc) pin<kTokens / 2>(strip);
}

template <int kTokens>
DEVICE void multiply_tile(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  if constexpr (kDrains) multiply_new<kTokens>(acc, tile, me, weights, activations);
  else multiply_old<kTokens>(acc, tile, me, weights, activations);
}

// The wgmma pipeline, for sm90.
//
//   warp             role
//   0 .. kMathWarps  warpgroups that decode records in registers and multiply; then finish.cuh
//   next             loads weights (weights.cuh)
//   next             waits for the previous kernel, then loads activations with tensor copies
//   two more         only where the loaders donate registers, which takes a whole warpgroup
//
// Shared memory holds the two rings, the staging area and the barriers; memory_map.py places them
// and ring.cuh says who arrives where.
//
// Weights are operand A, since only that one may come from registers. Tokens are operand B, which
// the tensor cores read straight from an activation slot. A slot is a row of boxes, each
// [token][64 of K] with the 128-byte swizzle. The copy engine zeroes what lies outside x.
#pragma once
#include "finish.cuh"
#include "ptx/wgmma.cuh"
#include "weights.cuh"

struct Parameters {
  TensorMap x_map;
  Problem problem;
};

constexpr int kBoxK = 64, kBoxSteps = kBoxK / kStepK, kBlockBoxes = kBlockK / kBoxK;
constexpr u32 kBoxBytes = kTileTokens * 2 * kBoxK;
constexpr int kSlotBoxes = kActivationSlotBytes / kBoxBytes;
constexpr int kSlotSteps = kSlotBoxes / kParts * kBoxSteps;  // that one warpgroup takes from it
static_assert(kSlotBoxes == kParts * kBlockBoxes || (kSlotBoxes == 1 && kParts == 1));
static_assert(kActivationsOffset % 1024 == 0, "the swizzle repeats every 1024 bytes");
static_assert(kPartWarps % 4 == 0 && kTileTokens % 8 == 0);
static_assert(kParts == 1 || !kPersistent, "a part with no block in the last slot never frees it");

DEVICE void load_activations(const Parameters& parameters) {
  ActivationRing::open();
  const bool copies = elect_sync();
  if (!copies && !Epilogue::kPrefetches) return;
  prefetch_tensormap(parameters.x_map);
  ActivationRing ring;
  for (Schedule schedule(parameters.problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    const int end_box = tile.end_block * kBlockBoxes;
    const int release_box = schedule.release_block(tile) * kBlockBoxes;
    griddepcontrol_wait();
#pragma unroll 1
    for (int box = tile.first_block * kBlockBoxes; box < end_box; box += kSlotBoxes) {
      const int boxes = kParts == 1 ? kSlotBoxes : min(kSlotBoxes, end_box - box);
      if (copies) {
        ring.wait_empty();
        mbarrier_arrive_expect_tx(ring.full(), boxes * kBoxBytes);
#pragma unroll
        for (int i = 0; i < kSlotBoxes; ++i)
          if (i < boxes)
            cp_async_bulk_tensor(ring.data() + i * kBoxBytes, parameters.x_map, (box + i) * kBoxK,
                                 tile.token, ring.full());
      }
      ring.advance();
      Epilogue::prefetch<kSlotBoxes * kBoxK>(parameters.problem, tile, (end_box - box) * kBoxK);
      if (box >= release_box) griddepcontrol_launch_dependents();
    }
  }
}

DEVICE void pin(Accumulators& acc) {
#pragma unroll
  for (auto& strip : acc)
#pragma unroll
    for (float& sum : strip) pin(sum);
}

// Multiplies one tile. Steps are decoded and committed in batches, and one batch runs on the tensor
// cores while the next is decoded.
DEVICE void multiply_tile(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  static_assert(kSlotSteps % kBatchSteps == 0 && kBlockSteps % (2 * kBatchSteps) == 0);
  u32 a[2][kBatchSteps][kWarpStrips][4];
  u32 draining = 0;  // the empty barrier of the slot whose last wgmma may still be in flight
  u64 descriptor;

  pin(acc);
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
#pragma unroll
          for (u32& fragment : buffer[i][s]) pin(fragment);
        }

      if (batch % kSlotSteps == 0) {
        activations.wait_full();
        descriptor = swizzled_descriptor(activations.data() + me.part * kBlockBoxes * kBoxBytes);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const int step = (batch + i) % kSlotSteps;
        const u32 offset = step / kBoxSteps * kBoxBytes + step % kBoxSteps * 2 * kStepK;
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) wgmma(acc[s], buffer[i][s], descriptor + offset / 16);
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
  pin(acc);
  if (kPersistent) mbarrier_arrive(draining);
}

DEVICE void multiply(const Problem& problem, const Thread& me) {
  wait_until_rings_open();
  WeightRing weights;
  ActivationRing activations;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    Finisher finisher(problem, tile, me);
    Accumulators acc = {};
    multiply_tile(acc, tile, me, weights, activations);
    finisher.finish(acc);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy) CLUSTER_DIMS
    packmul_wgmma(const __grid_constant__ Parameters parameters) {
  constexpr bool kDonate = kThreads == kMathThreads + 128;
  const Thread me;
  if (me.warp < kMathWarps) {
    if constexpr (kDonate) setmaxnreg_inc<kMathRegisters>();
    multiply(parameters.problem, me);
  } else {
    if constexpr (kDonate) setmaxnreg_dec<kLoaderRegisters>();
    if (me.warp == kMathWarps) load_weights(parameters.problem, me.lane);
    if (me.warp == kMathWarps + 1) load_activations(parameters);
  }
}

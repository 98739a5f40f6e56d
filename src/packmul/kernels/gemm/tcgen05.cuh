// A block of the tcgen05 pipeline, for sm100 and sm103.
//
//   warp             role
//   0 .. 3           the math warps: read sums from tensor memory (tensor_sums.cuh), for finish.cuh
//   4 .. 11          decode one strip each, from the weights' ring into the operands'
//   12               owns the tensor memory, and issues the MMAs
//   13               loads weights (weights.cuh)
//   kCopyWarps more  wait for the previous kernel, then load activations (activations.cuh)
//   any other        idle: registers are donated by whole warpgroups
//
// A tile's 128 channels are the lanes of tensor memory: strip s has the 16 from 16 * s on. A record
// is operand A of mma.sync, and tcgen05.st takes that as it is; tcgen05.ld returns the sums as
// mma.sync would. So the layout, the decoders and the epilogues are those of the other pipelines.
//
// With two slots of sums, a tile is finished while the next is multiplied. Past 192 tokens they
// leave no room for operands, so with kViaShared those go to shared memory, at the price of its
// bandwidth. The MMAs and their order are the same either way.
//
// The two blocks of a pair take adjacent channels of the same tokens. Each loads half of them,
// and one MMA reads both halves. That halves what x costs the L2 and shared memory, neither of
// which could otherwise keep up with the tensor cores.
//
// Block-scaled weights take the same way, though their decoder may only pass them on, and the MMA
// applies both operands' scales (tensor_scales.cuh).
//
// ring.cuh and tensor_rings.cuh have the barriers. Here a slot of weights is released by one lane
// of each decoder, and one of activations by a commit; and also by one lane of each math warp, if
// those read scales from it.
#pragma once
#include "gemm/activations.cuh"
#include "ptx/wgmma.cuh"
#include "gemm/tensor_scales.cuh"
#include "gemm/tensor_sums.cuh"
#include "gemm/weights.cuh"

static_assert(kTileChannels == 128 && kMathWarps == 4 && kParts == 1 && !kDirect);
static_assert(kPair == 1 || kSplit == 1);
static_assert(kTileTokens % kMmaTokenStep == 0 && kChunkTokens % 16 == 0);

constexpr int kMmaWarp = kMathWarps + kDecoderWarps;
constexpr int kSlotSteps = kSlotBoxes * kBoxSteps;  // in a slot of activations
static_assert(kSlotSteps == kTileSteps || (kPair == 1 && kInputBits == 16));

DEVICE void decode_weights(const Problem& problem, int warp, int lane) {
  Decoder::prepare(32 * warp + lane, 32 * kDecoderWarps);
  sync_opening();
  tcgen05_fence_after_sync();
  const int strip = warp % 4 * 2 + warp / 4;  // in the quarter of the lanes that this warp reaches
  WeightRing weights;
  OperandRing operands(strip);
  Decoder record;
  WeightScales scales(warp, lane);
  auto read_record = [&] {
    weights.wait_full();
    record.load(weights.data() + strip * kWeightTileBytes, lane);
    scales.load(weights.data());
  };

  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    int blocks = tile.end_block - tile.first_block;
    if (blocks > 0) read_record();
#pragma unroll 1
    while (blocks-- > 0) {
      // All of a record is decoded before its slot is free, which is then refilled in a moment.
      u32 a[kTileSteps][4];
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) record.decode(step, a[step]);
      operands.wait_empty();
      operands.store(a);
      scales.store(operands.data());

      // Only now has everything that was read from the slot been used, and so arrived.
      __syncwarp();
      if (elect_sync()) mbarrier_arrive(weights.empty());
      weights.advance();
      if (blocks > 0) read_record();  // under cover of the stores
      operands.complete_stores();
      arrive_at_mma_warp(operands.full());
      operands.advance();
    }
  }
}

DEVICE void await_activations(const ActivationRing& activations) {
  activations.wait_full();
  if constexpr (kLanesCopy) fence_proxy_async();  // cp.async writes as an ordinary store does
}

// One thread issues every MMA. Their length is a run-time value, so a short tile costs no more
// than its tokens. Returns once the last sums have been read.
DEVICE void multiply(const Problem& problem) {
  ActivationRing activations;
  OperandRing operands;
  SumRing sums;
  // The block may exit once its last sums are read, so no other commit may follow theirs.
  auto hand_over_sums = [&] {
    tcgen05_commit<kPair>(sums.full());
    sums.advance();
  };

  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    if (tile.expert == kNoExpert) continue;
    const InstructionDescriptor instruction{.m = kPair * kTileChannels,
                                            .n = u32(tile.mma_tokens()),
                                            .a_type = kWeightType,
                                            .b_type = kInputType};
    if constexpr (!kScaleSums) sums.wait_empty();
#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; ++block) {
      operands.wait_full();
#pragma unroll
      for (int first = 0; first < kTileSteps; first += kSlotSteps) {
        await_activations(activations);
        tcgen05_fence_after_sync();
        copy_token_scales(operands.data(), activations);
#pragma unroll
        for (int i = 0; i < kSlotSteps; ++i) {
          const int step = first + i;
          const u64 b = step_descriptor<kBoxTokens>(activations.data(), i);
          const bool opens_group = kScaleSums && step % Decoder::kGroupSteps == 0;
          if (opens_group) {
            if (step > 0) hand_over_sums();
            sums.wait_empty();
            tcgen05_fence_after_sync();
          }
          const bool adds = !opens_group && (step > 0 || block > tile.first_block);
          multiply_step(sums.data(), operands, b, instruction, step, adds);
        }
        tcgen05_commit<kPair>(activations.empty());
        activations.advance();
      }
      tcgen05_commit<kPair>(operands.empty());
      operands.advance();
      if constexpr (kScaleSums) hand_over_sums();
    }
    if constexpr (!kScaleSums) hand_over_sums();
  }
  for (int slot = 0; slot < kSumSlots; ++slot, sums.advance()) sums.wait_empty();
}

// Nobody can wait at another block's barrier, so the odd block reports that its tokens are there.
DEVICE void report_activations(const Problem& problem) {
  ActivationRing activations;
  OperandRing operands;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; ++block) {
      await_activations(activations);
      operands.wait_empty();  // or this arrival could count towards the previous lap
      mbarrier_arrive_cluster(mapa(operands.full(), 0));
      activations.advance();
      operands.advance();
    }
  }
}

// The next kernel may take this SM's tensor memory and then wait for us. So the warp that lets it
// start first waits here, until we have ours.
constexpr int kAllocatedBarrier = kOpeningBarrier + 2;

DEVICE void own_tensor_memory(const Problem& problem) {
  tcgen05_alloc<kPair, kColumns>(allocation_address());
  tcgen05_relinquish_alloc_permit<kPair>();
  tcgen05_fence_before_sync();
  bar_arrive<64>(kAllocatedBarrier);
  sync_opening();
  if (elect_sync()) {
    if (pair_rank() == 0) multiply(problem);
    else report_activations(problem);
  }
  __syncwarp();
  if constexpr (kPair == 2) barrier_cluster_sync();  // the other warps count as they exit
  tcgen05_fence_after_sync();
  u32 address;
  ld_shared_b32(&address, allocation_address());
  tcgen05_dealloc<kPair, kColumns>(address);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) CLUSTER_DIMS
    KERNEL(const __grid_constant__ Parameters parameters) {
  const Problem& problem = parameters.problem;
  const Thread me;
  if (me.warp == kMmaWarp && elect_sync()) {
    OperandRing::init();
    SumRing::init();
    if constexpr (kPair == 2) fence_mbarrier_init();
  }
  __syncwarp();
  if constexpr (kPair == 2) barrier_cluster_sync();  // the other block now has its barriers

  if (me.warp < kMathWarps) {
    if constexpr (kDonatesRegisters) setmaxnreg_inc<kMathRegisters>();
    finish_tiles(problem, me);
    return;
  }
  if constexpr (kDonatesRegisters) setmaxnreg_dec<kLoaderRegisters>();
  if (me.warp < kMmaWarp) {
    decode_weights(problem, me.warp - kMathWarps, me.lane);
  } else if (me.warp == kMmaWarp) {
    own_tensor_memory(problem);
  } else if (me.warp == kMmaWarp + 1) {
    load_weights(problem, me.lane);
  } else if (!kDonatesRegisters || me.warp < kMmaWarp + 2 + kCopyWarps) {
    const int warp = (me.warp - kMmaWarp - 2) % kCopyWarps;
    if (warp == 0) bar_sync<64>(kAllocatedBarrier);
    load_activations(parameters, warp, me.lane);
  }
}

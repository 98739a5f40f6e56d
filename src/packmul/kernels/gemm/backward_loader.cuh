// The weight loader of the backward pass, which loaders.cuh includes in the place of its own.
// decoder/slabs.cuh explains the terms.
//
// A stage is [part][block], and each part ends with the row scales of its 128 rows of W. The stored
// tiles of a block are adjacent in global memory, so a block is one linear copy.
#pragma once

constexpr int kBlocks = kTileChannels / kTileK;
constexpr u32 kBlockBytes = kTileSteps * kWeightTileBytes;
constexpr u32 kRowScaleBytes = kRowScales * kTileSteps * kStepRowScaleBytes;
constexpr u32 kPartBytes = kBlocks * kBlockBytes + kRowScaleBytes;
static_assert(kTileChannels % kTileK == 0 && kWeightStageBytes == kParts * kPartBytes);

// Copies kBytes for each step of a k-tile, of which W may have only the first few. The others meet
// zeros in dy, but must not be NaN. So they repeat the first.
template <u32 kBytes>
DEVICE void copy_steps(const WeightStages& stages, u32 to, const u8* from, int steps, u64 policy,
                       int lane) {
  copy_weights<kTileSteps * kBytes>(stages, to, from, steps * kBytes, policy, lane);
#pragma unroll 1
  for (int step = steps; step < kTileSteps; ++step)
    copy_weights<kBytes>(stages, to + step * kBytes, from, kBytes, policy, lane);
}

DEVICE void load_weights(const Problem& problem, int lane) {
  WeightStages::set_up();
  if (kTmaWeights && !elect_sync()) return;
  WeightStages stages;
  Throttle throttle(problem);
  const int all_steps = ceil_div(problem.k, kStepK);
  const i64 block_pitch = i64(all_steps) * kWeightTileBytes;
  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    const int blocks = ceil_div(tile.m16_tiles, kSlabs);
    const u8* weights = tile.of_expert(problem, problem.weights);
    const float* row_scales = tile.of_expert(problem, problem.row_scales);
    const u64 policy = tile_policy(tile);
    weights += tile.first_m16 / kSlabs * block_pitch;

#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile += kParts) {
      const int parts = min(kParts, tile.k_end - k_tile);
      throttle.wait();
      stages.wait_empty();
      if constexpr (kTmaWeights)
        mbarrier_arrive_expect_tx(stages.full(), parts * (blocks * kBlockBytes + kRowScaleBytes));
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
        const int first = (k_tile + part) * kTileSteps, steps = min(kTileSteps, all_steps - first);
        const u32 to = stages.data() + part * kPartBytes;
        const u8* from = weights + i64(first) * kWeightTileBytes;
#pragma unroll 1
        for (int block = 0; block < min(blocks, kBlocks); ++block, from += block_pitch)
          copy_steps<kWeightTileBytes>(stages, to + block * kBlockBytes, from, steps, policy, lane);
        if constexpr (kRowScales)  // which all CTAs read
          copy_steps<kStepRowScaleBytes>(stages, to + kBlocks * kBlockBytes,
                                         reinterpret_cast<const u8*>(row_scales + first * kStepK),
                                         steps, createpolicy_evict_normal(), lane);
      }
      if constexpr (!kTmaWeights) cp_async_mbarrier_arrive(stages.full());
      stages.advance();
    }
  }
  if constexpr (!kTmaWeights) cp_async_wait_all();
}

// Decodes a math warp's slabs of the current stage.
DEVICE void read_weights(Decoder (&decoders)[kWarpM16Tiles], const WeightStages& stages,
                         const Thread& me) {
  const u32 part = stages.data() + me.part * kPartBytes;
#pragma unroll
  for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) {
    const u32 slab = me.first_m16 + m16;
    decoders[m16].load(part + slab / kSlabs * kBlockBytes, part + kBlocks * kBlockBytes,
                       slab % kSlabs, me.lane);
  }
}

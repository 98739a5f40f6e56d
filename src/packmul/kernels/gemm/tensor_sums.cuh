// The way of the sums out of tensor memory: the math warps of the tcgen05 pipeline.
//
// Most sums stay there for all of K, and are read as they are staged. Those of FP8 leave after each
// group of K, and are scaled into accumulators in registers (groups.cuh) while the next groups are
// multiplied.
#pragma once
#include "gemm/finish.cuh"
#include "gemm/groups.cuh"
#include "gemm/tensor_rings.cuh"
#include "gemm/weights.cuh"

// The address of a token's sums, in one of the warp's strips.
DEVICE u32 sums_at(const SumRing& sums, int strip, int token) {
  return sums.data() + strip * kMmaChannels * kTensorLane + token;
}

DEVICE void finish_from_tensor_memory(Finisher& finisher, const Tile& tile, SumRing& sums) {
  constexpr int kBatchTokens = 64;  // of a strip, that are requested together
  const int tokens = tile.expert == kNoExpert ? 0 : tile.mma_tokens();
  if (tokens > 0) sums.wait_full();
  tcgen05_fence_after_sync();

  // Each part of it takes registers only from here until it is staged.
  Accumulators acc = {};
  finisher.finish(acc, [&](int s, int first) {
    const int in_chunk = first % kChunkTokens;
    if (in_chunk % kBatchTokens) return;
    const int end = first + min(kBatchTokens, kChunkTokens - in_chunk);
#pragma unroll
    for (int token = first; token < first + kBatchTokens; token += 16)
      if (token < end && token < tokens)
        tcgen05_ld_16x256b_x2(acc[s] + token / 2, sums_at(sums, s, token));
    tcgen05_wait_ld();
    const int last = max(tile.tokens - 1, 0);
    if (s == kWarpStrips - 1 && tokens > 0 && first <= last && last < end)
      arrive_at_mma_warp(sums.empty());
  });
  if (tokens > 0) sums.advance();
}

// Adds the group that begins with `step`, from the ring's current slot.
DEVICE void promote_group(Accumulators& acc, const Tile& tile, SumRing& sums,
                          const Decoder (&records)[kWarpStrips], int step, u32 x_scales) {
  float batches[2][kWarpStrips][8];  // of 16 tokens: one is loaded while the other is added
  // A short tile loads its last batch twice. With a branch, the additions would move ahead of it.
  const int last = tile.mma_tokens() - 16;
  const auto request = [&](int token) {
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s)
      tcgen05_ld_16x256b_x2(batches[token / 16 % 2][s], sums_at(sums, s, min(token, last)));
  };

  sums.wait_full();
  tcgen05_fence_after_sync();
  request(0);
#pragma unroll
  for (int token = 0; token < kTileTokens; token += 16) {
    if (token > 0 && token >= tile.tokens) break;
    tcgen05_wait_ld();
    if (token + 16 < kTileTokens) request(token + 16);
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s)
      add_group<16>(acc[s] + token / 2, batches[token / 16 % 2][s], records[s], step,
                    x_scales + 4 * token);
  }
  tcgen05_wait_ld();
  arrive_at_mma_warp(sums.empty());
  sums.advance();
}

// Both operands' scales are read from the loaders' rings. A release can overtake a shared load
// whose value is yet to be used, so it comes after the loop's branch.
DEVICE void promote_tile(Accumulators& acc, const Tile& tile, const Thread& me, SumRing& sums,
                         WeightRing& weights, ActivationRing& activations) {
  const auto release = [&] {
    __syncwarp();
    if (elect_sync()) {
      mbarrier_arrive(weights.empty());
      if constexpr (kBlockScales) mbarrier_arrive(activations.empty());
    }
    weights.advance();
    activations.advance();
  };
#pragma unroll 1
  for (int block = tile.first_block; block < tile.end_block; ++block) {
    if (block > tile.first_block) release();
    Decoder records[kWarpStrips];  // ptxas drops the loads of their codes
    weights.wait_full();
    read_records(records, weights, me);
    if constexpr (kBlockScales) activations.wait_full();
#pragma unroll
    for (int step = 0; step < kTileSteps; step += Decoder::kGroupSteps)
      promote_group(acc, tile, sums, records, step, scales_of(activations, 0));
  }
  if (tile.first_block < tile.end_block) release();
}

DEVICE void finish_tiles(const Problem& problem, const Thread& me) {
  sync_opening();
  SumRing sums(me.strip);
  WeightRing weights;
  ActivationRing activations;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    Finisher finisher(problem, tile, me);
    if constexpr (kScaleSums) {
      Accumulators acc = {};
      promote_tile(acc, tile, me, sums, weights, activations);
      finisher.finish(acc);
    } else {
      finish_from_tensor_memory(finisher, tile, sums);
    }
  }
}

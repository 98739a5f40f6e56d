// What sm80.cuh and sm120.cuh share, since both multiply with mma.sync: the math warps' loops.
#pragma once
#include "gemm/loaders.cuh"
#include "gemm/reduce.cuh"
#ifndef GENERATED
#include "epilogue/plain.cuh"
#endif

// Adds one k-tile to `acc`. The entry file defines it.
template <int kTokens>
DEVICE void multiply_k_tile(Accumulators& acc, Decoder (&decoders)[kWarpM16Tiles], const Thread& me,
                            const ActivationStages& activations);

// HAZARD: an mbarrier arrival can overtake a load from shared memory whose value is not yet used,
// and TMA would then refill the stage under that load. ptxas would move the arrivals ahead of the
// last MMAs, so they come after the loop's branch. The simulator cannot see this, and
// tests/kernels/sass.py looks for it in the machine code.
template <int kTokens>
struct MainLoop {
  static DEVICE void run(Accumulators& acc, const Tile& tile, const Thread& me,
                         WeightStages& weights, ActivationStages& activations) {
    const auto release = [&] {
      mbarrier_arrive(weights.empty());
      mbarrier_arrive(activations.empty());
      weights.advance();
      activations.advance();
    };
#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile += kParts) {
      if (k_tile > tile.k_begin) release();
      const bool has_work = kParts == 1 || k_tile + me.part < tile.k_end;
      Decoder decoders[kWarpM16Tiles];
      weights.wait_full();
      if (has_work) read_weights(decoders, weights, me);
      activations.wait_full();  // in any case, or the release could count towards the last phase
      if (has_work) multiply_k_tile<kTokens>(acc, decoders, me, activations);
    }
    if (tile.k_begin < tile.k_end) release();
  }
};

DEVICE void run_math_warp(const Problem& problem, const Thread& me) {
  Decoder::prepare(threadIdx.x, kMathThreads);
  wait_for_setup();
  WeightStages weights;
  ActivationStages activations;
  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    Reducer<Epilogue> reducer(problem, tile, me);
    Accumulators acc = {};
    run_shortest<MainLoop, TILE_LENGTHS>(acc, tile, me, weights, activations);
    reducer.reduce_and_store(acc);
  }
}

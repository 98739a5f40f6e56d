// A block of the mma or the wgmma pipeline, whose header comes first and defines `multiply_tile`.
//
//   warp             role
//   0 .. kMathWarps  decode records in registers and multiply; then finish.cuh
//   next             loads weights (weights.cuh)
//   kCopyWarps more  wait for the previous kernel, then load activations (activations.cuh)
//   any others       idle: loaders can donate registers only as a whole warpgroup
//
// Shared memory holds the two rings, the staging area and the barriers; memory_map.py places them
// and ring.cuh says who arrives where.
#pragma once
#include "gemm/activations.cuh"
#include "gemm/finish.cuh"
#include "ptx/wgmma.cuh"
#include "gemm/weights.cuh"

// The length of an MMA is part of its instruction. So a grouped kernel holds a main loop for each
// of several lengths, and a tile takes the shortest that covers its tokens.
template <int kTokens, int... kLonger>
DEVICE void multiply_fitted(Accumulators& acc, const Tile& tile, const Thread& me,
                            WeightRing& weights, ActivationRing& activations) {
  if constexpr (sizeof...(kLonger) > 0)
    if (tile.tokens > kTokens)
      return multiply_fitted<kLonger...>(acc, tile, me, weights, activations);
  multiply_tile<kTokens>(acc, tile, me, weights, activations);
}

DEVICE void multiply(const Problem& problem, const Thread& me) {
  Decoder::prepare(threadIdx.x, kMathThreads);
  sync_opening();
  WeightRing weights;
  ActivationRing activations;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    Finisher finisher(problem, tile, me);
    Accumulators acc = {};
    multiply_fitted<TILE_LENGTHS>(acc, tile, me, weights, activations);
    finisher.finish(acc);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy) CLUSTER_DIMS
    KERNEL(const __grid_constant__ Parameters parameters) {
  const Thread me;
  if (me.warp < kMathWarps) {
    if constexpr (kDonatesRegisters) setmaxnreg_inc<kMathRegisters>();
    multiply(parameters.problem, me);
  } else {
    if constexpr (kDonatesRegisters) setmaxnreg_dec<kLoaderRegisters>();
    const int loader = me.warp - kMathWarps;
    if (loader == 0) load_weights(parameters.problem, me.lane);
    else if (loader <= kCopyWarps) load_activations(parameters, (loader - 1) % kCopyWarps, me.lane);
  }
}

// The loop over K of the pipelines that multiply with mma.sync. mma.cuh and scaled.cuh each define
// its body.
#pragma once
#include "gemm/activations.cuh"
#include "gemm/weights.cuh"

template <int kTokens>
DEVICE void multiply_block(Accumulators& acc, Decoder (&records)[kWarpStrips], const Thread& me,
                           const ActivationRing& activations);

// A release can overtake a shared load whose value is yet to be used, and ptxas would move it ahead
// of the last MMAs. So it comes after the loop's branch.
template <int kTokens>
DEVICE void multiply_tile(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  const auto release = [&] {
    mbarrier_arrive(weights.empty());
    mbarrier_arrive(activations.empty());
    weights.advance();
    activations.advance();
  };
#pragma unroll 1
  for (int block = tile.first_block; block < tile.end_block; block += kParts) {
    if (block > tile.first_block) release();
    const bool has_block = kParts == 1 || block + me.part < tile.end_block;
    Decoder records[kWarpStrips];
    weights.wait_full();
    if (has_block) read_records(records, weights, me);
    activations.wait_full();  // in any case, or the release could count towards the previous lap
    if (has_block) multiply_block<kTokens>(acc, records, me, activations);
  }
  if (tile.first_block < tile.end_block) release();
}

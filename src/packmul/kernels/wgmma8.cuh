// The main loop of the wgmma pipeline, for sm90 and 8-bit activations. block.cuh has the rest of
// the kernel.
//
// Each group of K is summed from zero, and then scaled into the accumulators (groups.cuh). A
// warpgroup has to wait for its sums to do that, so the tensor cores are kept busy by the others,
// which fall into turns by themselves. A long tile is summed in slices of kSliceTokens, as there
// are no registers for a second copy of all its accumulators.
#pragma once
#include "groups.cuh"
#include "warpgroup.cuh"

static_assert(kWarpStrips == 1 && kSlotBoxes == kParts);

// One block of a strip's weights, ready for the tensor cores.
struct Fragments {
  Decoder record[1];
  u32 a[kBlockSteps][4];

  DEVICE void read(WeightRing& weights, const Thread& me) {
    weights.wait_full();
    read_records(record, weights, me);
    mbarrier_arrive(weights.empty());
    weights.advance();
  }

  DEVICE void decode(int step) {
    record->decode(step, a[step]);
    pin<4>(a[step]);
  }
};

// Multiplies the tokens from kFirst on by one block. `meanwhile` runs under the last wgmma.
template <int kTokens, int kFirst = 0, class Work>
DEVICE void multiply_slices(float* acc, Fragments& weights, u64 descriptor, u32 x_scales,
                            Work meanwhile) {
  constexpr bool kIsLast = kFirst + kSliceTokens >= kTokens;
  constexpr int kLength = kIsLast ? kTokens - kFirst : kSliceTokens;
  constexpr bool kDecodes = !kDecodesAhead && kFirst == 0;
#pragma unroll
  for (int group = 0; group < kBlockSteps; group += Decoder::kGroupSteps) {
    MmaSum sums[kLength / 2];
#pragma unroll
    for (int step = group; step < group + Decoder::kGroupSteps; ++step) {
      if (kDecodes) weights.decode(step);
      if (kDecodes || step == group) wgmma_fence();
      const u64 b = descriptor + descriptor_offset(kFirst, step);
      if (step == group) wgmma<kLength, false>(sums, weights.a[step], b);
      else wgmma<kLength, true>(sums, weights.a[step], b);
    }
    wgmma_commit_group();
    if (kIsLast && group + Decoder::kGroupSteps == kBlockSteps) meanwhile();
    wgmma_wait_group<0>();
    pin<kLength / 2>(sums);
    add_group<kLength>(acc + kFirst / 2, sums, *weights.record, group, x_scales + 4 * kFirst);
    pin<kLength / 2>(acc + kFirst / 2);  // or the sums would stay alive beside the next ones
  }
  if constexpr (!kIsLast)
    multiply_slices<kTokens, kFirst + kSliceTokens>(acc, weights, descriptor, x_scales, meanwhile);
}

template <int kTokens>
DEVICE void multiply_tile(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  int block = tile.first_block + me.part;
  auto fetch = [&](Fragments& fragments) {
    fragments.read(weights, me);
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step)
      if (kDecodesAhead) fragments.decode(step);
  };
  auto multiply = [&](Fragments& present, Fragments& next) {
    if (!kDecodesAhead) fetch(present);
    const u64 descriptor = await_slot(activations, me);
    block += kParts;
    multiply_slices<kTokens>(acc[0], present, descriptor, scales_of(activations, me.part), [&] {
      if (kDecodesAhead && block < tile.end_block) fetch(next);
    });
    mbarrier_arrive(activations.empty());
    activations.advance();
  };

  Fragments even = {}, odd = {};  // or ptxas would hold their registers for the whole kernel
  if (kDecodesAhead && block < tile.end_block) fetch(even);
#pragma unroll 1
  while (block < tile.end_block) {
    multiply(even, odd);
    if (kDecodesAhead && block < tile.end_block) multiply(odd, even);
  }
}

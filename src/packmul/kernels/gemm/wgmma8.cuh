// The main loop of the wgmma pipeline, for sm90 and 8-bit activations. block.cuh has the rest of
// the kernel.
//
// Each group of K is summed from zero, and then scaled into the accumulators (groups.cuh). A
// warpgroup has to wait for its sums to do that, so the others keep the tensor cores busy. Making
// them take strict turns gains nothing on an H100. A long tile is summed in slices of kSliceTokens,
// as there are no registers for a second copy of all its accumulators.
#pragma once
#include "gemm/groups.cuh"
#include "gemm/warpgroup.cuh"

static_assert(kWarpStrips == 1 && kSlotBoxes == kParts);

// A warp's record for one block of K, in registers.
struct HeldRecord {
  Decoder decoder[1];
  u32 slot_empty;

  DEVICE void read(WeightRing& weights, const Thread& me) {
    weights.wait_full();
    read_records(decoder, weights, me);
    slot_empty = weights.empty();
    weights.advance();
  }
};

// Multiplies the tokens from kFirst on by one block. `meanwhile` runs under the last wgmma.
template <int kTokens, int kFirst = 0, class Work>
DEVICE void multiply_slices(float* acc, const Decoder& record, const u32 (&a)[kTileSteps][4],
                            u64 descriptor, u32 x_scales, Work meanwhile) {
  constexpr bool kIsLast = kFirst + kSliceTokens >= kTokens;
  constexpr int kEnd = kIsLast ? kTokens : kFirst + kSliceTokens, kLength = kEnd - kFirst;
#pragma unroll
  for (int first = 0; first < kTileSteps; first += Decoder::kGroupSteps) {
    const int end = first + Decoder::kGroupSteps;
    MmaSum sums[kLength / 2];
    wgmma_fence();
#pragma unroll
    for (int step = first; step < end; ++step) {
      const u64 b = descriptor + descriptor_offset(kFirst, step);
      if (step == first) wgmma<kLength, false>(sums, a[step], b);
      else wgmma<kLength, true>(sums, a[step], b);
    }
    wgmma_commit_group();
    if (kIsLast && end == kTileSteps) meanwhile();
    wgmma_wait_group<0>();
    pin<kLength / 2>(sums);
    add_group<kLength>(acc + kFirst / 2, sums, record, first, x_scales + 4 * kFirst);
    pin<kLength / 2>(acc + kFirst / 2);  // or the sums would stay alive beside the next ones
  }
  if constexpr (!kIsLast)
    multiply_slices<kTokens, kEnd>(acc, record, a, descriptor, x_scales, meanwhile);
}

// With kReadsAhead, each record is read under the wgmma of the one before.
template <int kTokens>
DEVICE void multiply_tile(Accumulators& acc, const Tile& tile, const Thread& me,
                          WeightRing& weights, ActivationRing& activations) {
  int block = tile.first_block + me.part;
  auto read_ahead = [&](HeldRecord& next) {
    if (kReadsAhead && block < tile.end_block) next.read(weights, me);
  };
  auto multiply_block = [&](HeldRecord& record, HeldRecord& next) {
    if constexpr (!kReadsAhead) record.read(weights, me);
    u32 a[kTileSteps][4];
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      record.decoder->decode(step, a[step]);
      pin<4>(a[step]);
    }

    const u64 descriptor = await_slot(activations, me);
    block += kParts;
    multiply_slices<kTokens>(acc[0], *record.decoder, a, descriptor,
                             scales_of(activations, me.part), [&] { read_ahead(next); });

    // No sooner: an arrival can overtake a load from shared memory whose value is not yet used.
    mbarrier_arrive(record.slot_empty);
    mbarrier_arrive(activations.empty());
    activations.advance();
  };

  HeldRecord even = {}, odd = {};  // if undefined, ptxas would reserve them throughout the kernel
  read_ahead(even);
#pragma unroll 1
  while (block < tile.end_block) {
    multiply_block(even, odd);
    // Codes that need no decoding are operands as they lie. ptxas would drop a copy of them, and
    // then load the next ones over a wgmma in flight. So those take turns in two sets of registers.
    if constexpr (kReadsAhead && kCodesAreFragments) {
      if (block >= tile.end_block) break;
      multiply_block(odd, even);
    } else {
      even = odd;
    }
  }
}

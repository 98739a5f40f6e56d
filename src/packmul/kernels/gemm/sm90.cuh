// The matmul for Hopper: the `wgmma` pipeline. params.cuh explains the terms and every kParameter.
//
// Weights stay packed until they are in registers, so they are operand A: the only one that wgmma
// takes from there. Tokens are operand B, which the tensor cores read straight from shared memory.
//
// Warp roles
//
//   warps             role                                                     file
//   kMathWarps        in warpgroups: read packed weights, decode them, wgmma;  this one
//                     then reduce across K, and run the epilogue               reduce.cuh
//   1                 loads weights by TMA                                     loaders.cuh
//   kActivationWarps  load x by TMA, or gather it by cp.async; carry PDL       loaders.cuh
//   any others        idle: setmaxnreg works only on whole warpgroups
//
// Shared memory
//
//   offset              contents
//   0                   stages of x, in swizzled boxes: [stage][box][token][128 bytes]
//   kStagingOffset      with kTmaStores, y in swizzled boxes: [warpgroup][token][128 bytes]
//   kWeightsOffset      stages of packed weights: [stage][part][m16 tile]
//   kSumsOffset         fp32 sums: [part][token][channel]; over the stages unless kPersistent
//   kEpilogueOffset     for an epilogue that reduces over tokens; with kTmaStores, x's scales
//   kTableOffset        for a format that is a table of values
//   kInputScalesOffset  for an x with scales along K: [stage][part][token]
//   kBarriersOffset     a full and an empty mbarrier for each stage of weights, and then of x
//
// Barriers
//
//   barrier        who arrives                                               who waits
//   setup          each loader, once its mbarriers exist                     all other warps
//   weights full   TMA's bytes, which one lane announces                     the math warps
//   weights empty  each math thread, once it has used what it read           the weight loader
//   x full         TMA's bytes; each loader lane, for what cp.async brings   the math warps
//   x empty        each math thread, once its last wgmma on the stage ends   the x loader
//   math           the math warps, before and after they write their sums    the math warps
//   warpgroup      with kTmaStores, the same within each warpgroup           that warpgroup
//   cluster        with kSplit, the same across CTAs; and before one exits   the math warps
//
// There are two main loops. With 16-bit activations, the decoder scales the weights, and sums stay
// in their accumulators. If no scale changes along K, so do sums of int8, and those of FP8 whose
// weight asks for folded scales. Other 8-bit activations have kScaleSums: each group's sums are
// scaled instead.
#include "gemm/loaders.cuh"
#include "gemm/reduce.cuh"
#include "ptx/wgmma.cuh"
#ifndef GENERATED
#include "epilogue/plain.cuh"
#endif

static_assert(kPartWarps % 4 == 0 && kTileTokens % 8 == 0);
static_assert(kParts == 1 || !kPersistent, "a part with no work in the last stage never frees it");

// Returns the descriptor of this warpgroup's part of the current stage, once that is full.
DEVICE u64 wait_for_tokens(const ActivationStages& activations, const Thread& me) {
  activations.wait_full();
  if constexpr (!kTmaActivations) fence_proxy_async();  // cp.async writes like an ordinary store
  return swizzled_descriptor(boxes_of(activations, me.part));
}

// What moves a descriptor on by so many tokens and steps.
DEVICE constexpr u32 descriptor_offset(int token, int step) {
  return (step / kBoxSteps * kBoxBytes + token * kBoxRowBytes + step % kBoxSteps * kStepBytes) / 16;
}

// ---- The main loop that accumulates -------------------------------------------------------------

// Steps are decoded and committed in batches, and one batch runs on the tensor cores while the next
// is decoded.
//
// For a wgmma that is in flight across the loop's end, ptxas reserves the weights' registers
// throughout the kernel. With several lengths of loop that is too many, so then each k-tile waits
// for its last wgmma (kWaitsEachKTile), and other warpgroups fill the gap.
template <int kTokens>
DEVICE void multiply_accumulating(auto& acc, const Tile& tile, const Thread& me,
                                  WeightStages& weights, ActivationStages& activations) {
  constexpr int kStageSteps = kStageBoxes / kParts * kBoxSteps;  // that one warpgroup takes
  static_assert(kStageSteps % kBatchSteps == 0 && kTileSteps % (2 * kBatchSteps) == 0);
  u32 a[2][kBatchSteps][kWarpM16Tiles][4];
  u32 to_release = 0;  // the empty barrier of the stage whose last wgmma may still be in flight
  u64 descriptor;

#pragma unroll
  for (auto& sums : acc) pin<kTokens / 2>(sums);
#pragma unroll 1
  for (int k_tile = tile.k_begin + me.part; k_tile < tile.k_end; k_tile += kParts) {
    Decoder decoders[kWarpM16Tiles];
    weights.wait_full();
    read_weights(decoders, weights, me);

#pragma unroll
    for (int batch = 0; batch < kTileSteps; batch += kBatchSteps) {
      // The batch that last read this buffer was retired by the wait below, one round ago.
      auto& buffer = a[batch / kBatchSteps % 2];
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i)
#pragma unroll
        for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) {
          decoders[m16].decode(batch + i, buffer[i][m16]);
          pin<4>(buffer[i][m16]);
        }

      if (batch % kStageSteps == 0) descriptor = wait_for_tokens(activations, me);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const u64 b = descriptor + descriptor_offset(0, (batch + i) % kStageSteps);
#pragma unroll
        for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
          wgmma<kTokens, true>(acc[m16], buffer[i][m16], b);
      }
      wgmma_commit_group();
      wgmma_wait_group<1>();

      // Every earlier batch has retired. If this one began a stage, the last has no reader left.
      if (batch % kStageSteps == 0 && (batch > 0 || to_release)) mbarrier_arrive(to_release);
      if ((batch + kBatchSteps) % kStageSteps == 0) {
        to_release = activations.empty();
        activations.advance();
      }
    }
    mbarrier_arrive(weights.empty());
    weights.advance();
    if constexpr (kWaitsEachKTile) {
      wgmma_wait_group<0>();
      mbarrier_arrive(to_release);
      to_release = 0;
    }
  }
  wgmma_wait_group<0>();
#pragma unroll
  for (auto& sums : acc) pin<kTokens / 2>(sums);
  if (kPersistent && to_release) mbarrier_arrive(to_release);
}

// ---- The main loop that promotes ----------------------------------------------------------------
//
// Each group of K is summed from zero, and then promoted into the accumulators. A warpgroup has to
// wait for its sums to do that, so the others keep the tensor cores busy. Making them take strict
// turns gains nothing on an H100. A long tile is summed in slices of kSliceTokens, as there are no
// registers for a second copy of all its accumulators.

static_assert(!kScaleSums || (kWarpM16Tiles == 1 && kStageBoxes == kParts));

// A warp's weights for one k-tile, in registers, and the barrier that frees their stage.
struct HeldWeights {
  Decoder decoder[kWarpM16Tiles];
  u32 stage_empty;

  DEVICE void read(WeightStages& weights, const Thread& me) {
    weights.wait_full();
    read_weights(decoder, weights, me);
    stage_empty = weights.empty();
    weights.advance();
  }
};

// Multiplies the tokens from kFirst on by one k-tile. `meanwhile` runs under the last wgmma.
template <int kTokens, int kFirst = 0, class Work>
DEVICE void multiply_slices(float* acc, const Decoder& decoder, const u32 (&a)[kTileSteps][4],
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
    promote<kLength>(acc + kFirst / 2, sums, decoder, first, x_scales + 4 * kFirst);
    pin<kLength / 2>(acc + kFirst / 2);  // or the sums would stay alive beside the next ones
  }
  if constexpr (!kIsLast)
    multiply_slices<kTokens, kEnd>(acc, decoder, a, descriptor, x_scales, meanwhile);
}

// With kReadsAhead, each k-tile's weights are read under the last wgmma of the one before.
template <int kTokens>
DEVICE void multiply_promoting(Accumulators& acc, const Tile& tile, const Thread& me,
                               WeightStages& weights, ActivationStages& activations) {
  int k_tile = tile.k_begin + me.part;
  auto read_ahead = [&](HeldWeights& next) {
    if (kReadsAhead && k_tile < tile.k_end) next.read(weights, me);
  };
  auto multiply_k_tile = [&](HeldWeights& held, HeldWeights& next) {
    if constexpr (!kReadsAhead) held.read(weights, me);
    u32 a[kTileSteps][4];
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      held.decoder->decode(step, a[step]);
      pin<4>(a[step]);
    }

    const u64 descriptor = wait_for_tokens(activations, me);
    k_tile += kParts;
    multiply_slices<kTokens>(acc[0], *held.decoder, a, descriptor, scales_of(activations, me.part),
                             [&] { read_ahead(next); });

    // HAZARD: an mbarrier arrival can overtake a load from shared memory whose value is not yet
    // used, and TMA would then refill the stage under that load. So these come no sooner.
    mbarrier_arrive(held.stage_empty);
    mbarrier_arrive(activations.empty());
    activations.advance();
  };

  HeldWeights even = {}, odd = {};  // if undefined, ptxas would reserve them throughout the kernel
  read_ahead(even);
#pragma unroll 1
  while (k_tile < tile.k_end) {
    multiply_k_tile(even, odd);
    // HAZARD: codes that need no decoding are operands as they lie. ptxas would drop a copy of
    // them, and then load the next ones over a wgmma in flight. So they alternate between two sets
    // of registers. tests/kernels/sass.py looks for both hazards, which the simulator cannot see.
    if constexpr (kReadsAhead && kCodesAreFragments) {
      if (k_tile >= tile.k_end) break;
      multiply_k_tile(odd, even);
    } else {
      even = odd;
    }
  }
}

// ---- The kernel ---------------------------------------------------------------------------------

template <int kTokens>
struct MainLoop {
  static DEVICE void run(auto&... state) {
    if constexpr (kScaleSums) multiply_promoting<kTokens>(state...);
    else multiply_accumulating<kTokens>(state...);
  }
};

// Whole sums of int8 are exact, and are rounded once. That follows the choice of a length, since
// ptxas would otherwise give each loop's sums registers of their own.
DEVICE void multiply(Accumulators& acc, auto&... state) {
  if constexpr (kScaleSums || kInputBits == 16) {
    run_shortest<MainLoop, TILE_LENGTHS>(acc, state...);
  } else {
    MmaSum sums[kWarpM16Tiles][4 * kN8Tiles] = {};
    run_shortest<MainLoop, TILE_LENGTHS>(sums, state...);
#pragma unroll
    for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
#pragma unroll
      for (int i = 0; i < 4 * kN8Tiles; ++i) acc[m16][i] = sums[m16][i];
  }
}

DEVICE void run_math_warp(const Parameters& parameters, const Thread& me) {
  const Problem& problem = parameters.problem;
  Decoder::prepare(threadIdx.x, kMathThreads);
  wait_for_setup();
  WeightStages weights;
  ActivationStages activations;
  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    Reducer<Epilogue> reducer(problem, tile, me);
    Accumulators acc = {};
    multiply(acc, tile, me, weights, activations);
    if constexpr (kTmaStores) reducer.store_by_tma(acc, parameters.y_map);
    else reducer.reduce_and_store(acc);
  }
  if constexpr (kTmaStores) cp_async_bulk_wait_group();
}

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy) CLUSTER_DIMS
    packmul_wgmma(const __grid_constant__ Parameters parameters) {
  const Thread me;
  if (me.warp < kMathWarps) {
    if constexpr (kMathRegisters) setmaxnreg_inc<kMathRegisters>();
    run_math_warp(parameters, me);
  } else {
    if constexpr (kMathRegisters) setmaxnreg_dec<kOtherRegisters>();
    const int loader = me.warp - kMathWarps;
    if (loader == 0)
      load_weights(parameters.problem, me.lane);
    else if (loader <= kActivationWarps)
      load_activations<Epilogue>(parameters, (loader - 1) % kActivationWarps, me.lane);
  }
}

// The matmul for every GPU from Ampere on: the `mma` pipeline. params.cuh explains the terms and
// every kParameter.
//
// A warp decodes its weights in registers, as operand A of mma.sync, and reads the tokens with
// ldmatrix. From sm90 on the same source gains TMA for the weights, clusters and PDL.
//
// Warp roles
//
//   warps       role                                                 file
//   kMathWarps  read packed weights, decode them, mma.sync;          this one, mma_sync.cuh
//               then reduce across K, and run the epilogue           reduce.cuh
//   1           loads weights by cp.async, or by TMA if kTmaWeights  loaders.cuh
//   1           loads x by cp.async; carries PDL                     loaders.cuh
//
// Shared memory
//
//   offset              contents
//   0                   stages of x, in swizzled boxes: [stage][box][token][128 bytes]
//   kWeightsOffset      stages of packed weights: [stage][part][m16 tile]
//   kSumsOffset         fp32 sums: [part][token][channel]; over the stages unless kPersistent
//   kEpilogueOffset     for an epilogue that reduces over tokens
//   kTableOffset        for a format that is a table of values
//   kInputScalesOffset  for an x with scales along K: [stage][part][token]
//   kBarriersOffset     a full and an empty mbarrier for each stage of weights, and then of x
//
// Barriers
//
//   barrier        who arrives                                               who waits
//   setup          each loader, once its mbarriers exist                     the math warps
//   weights full   each loader lane as its cp.async lands, or TMA's bytes    the math warps
//   x full         each loader lane as its cp.async lands                    the math warps
//   both empty     each math thread, once it has used what it read           the loaders
//   math           the math warps, before and after they write their sums    the math warps
//   cluster        with kSplit, the same across CTAs; and before one exits   the math warps
//
// Before sm90 there are no clusters, so CTAs that divide K meet in workspace.cuh, without a wait.
#include "gemm/mma_sync.cuh"
#include "ptx/bits.cuh"

#if WIDENS_OPERANDS
// Two bytes of FP8 from `word`, as fp16. e5m2 is its upper half already.
template <bool kE5M2>
DEVICE u32 widen_pair(u32 word, int half) {
  const u32 high = spread_bytes(word, half) << 8;
  if constexpr (kE5M2) return high;
  const u32 size = (high & 0x7f007f00) >> 1;
  const u32 nan = (size + 0x00800080) & 0x40004000;  // only all ones carry into the spare bit
  constexpr u32 kBiasGap = 0x5c005c00;               // 2**8
  return F16::mul(high & 0x80008000 | size | nan, kBiasGap);
}

// Before sm89 there is no FP8 MMA, and two in fp16 give the same sums. The first takes the low two
// bytes of every register, and the second the high two. That reorders both operands' K alike.
DEVICE void mma(float* d, const u32* a, const u32* b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 wide_a[4], wide_b[2];
#pragma unroll
    for (int r = 0; r < 4; ++r) wide_a[r] = widen_pair<kE5M2Weights>(a[r], half);
#pragma unroll
    for (int r = 0; r < 2; ++r) wide_b[r] = widen_pair<false>(b[r], half);
    mma_sync(d, wide_a, wide_b);
  }
}
#else
DEVICE void mma(MmaSum* d, const u32* a, const u32* b) { mma_sync(d, a, b); }
#endif

// Scaling a step's weights costs four multiplies. Scaling a group's sums costs four for each n8
// tile, so with few tokens kScaleSums is cheaper even in 16 bits.
template <int kTokens>
DEVICE void multiply_k_tile(Accumulators& acc, Decoder (&decoders)[kWarpM16Tiles], const Thread& me,
                            const ActivationStages& activations) {
  constexpr int kOpenGroups = Decoder::kGroupSteps == 1 ? 2 : 1;
  MmaSum unscaled[kOpenGroups][kWarpM16Tiles][kTokens / 2] = {};
#pragma unroll
  for (int step = 0; step < kTileSteps; step += 2) {  // one ldmatrix feeds two steps
    u32 a[2][kWarpM16Tiles][4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) decoders[m16].decode(step + i, a[i][m16]);

    const u32 box = boxes_of(activations, me.part) + step / kBoxSteps * kBoxBytes;
    const u32 rows = box + swizzled_offset(me.lane % 8, step % kBoxSteps * 2 + me.lane / 8);
#pragma unroll
    for (int n8 = 0; n8 < kTokens / 8; ++n8) {
      u32 b[4];
      ldmatrix_x4(b, rows + 8 * n8 * kBoxRowBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i)
#pragma unroll
        for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) {
          auto* sums = choose<kScaleSums>(unscaled[i % kOpenGroups][m16], acc[m16]);
          mma(sums + 4 * n8, a[i][m16], b + 2 * i);
        }
    }

    if (kScaleSums && (step + 2) % Decoder::kGroupSteps == 0) {
#pragma unroll
      for (int i = 0; i < kOpenGroups; ++i)
#pragma unroll
        for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) {
          const u32 x_scales = scales_of(activations, me.part);
          promote<kTokens>(acc[m16], unscaled[i][m16], decoders[m16], step + i, x_scales);
#pragma unroll
          for (MmaSum& sum : unscaled[i][m16]) sum = 0;
        }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy) CLUSTER_DIMS
    packmul_mma(const __grid_constant__ Parameters parameters) {
  const Thread me;
  if (me.warp < kMathWarps) {
    run_math_warp(parameters.problem, me);
  } else {
    const int loader = me.warp - kMathWarps;
    if (loader == 0) load_weights(parameters.problem, me.lane);
    else if (loader <= 1) load_activations<Epilogue>(parameters, 0, me.lane);
  }
}

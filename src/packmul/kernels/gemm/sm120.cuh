// The matmul for MXFP8, MXFP4 and NVFP4 operands on sm120 and sm121: the `mma_scaled` pipeline.
// params.cuh explains the terms and every kParameter. Other operands run sm80.cuh on these GPUs.
//
// The block-scaled mma.sync applies the scales of both operands, so sums stay in their accumulators
// for all of K. With WIDENS_OPERANDS, MMAs in bf16 stand in for it. That is the `mma` pipeline for
// a weight in this layout: it runs on any GPU, and the self-check compares the others with it.
//
// Warp roles
//
//   warps             role                                                 file
//   kMathWarps        read codes and scales, mma.sync;                     this one, mma_sync.cuh
//                     then reduce across K, and run the epilogue           reduce.cuh
//   1                 loads weights                                        loaders.cuh
//   kActivationWarps  load x, and its scales by cp.async; carry PDL        loaders.cuh
//   any others        idle: setmaxnreg works only on whole warpgroups
//
// Shared memory
//
//   offset              contents
//   0                   stages of x, in swizzled boxes: [stage][part][token][128 or 64 bytes]
//   kWeightsOffset      stages of packed weights: [stage][part][m16 tile]
//   kSumsOffset         fp32 sums: [part][token][channel]; over the stages unless kPersistent
//   kEpilogueOffset     for an epilogue that reduces over tokens
//   kInputScalesOffset  the scales of x, four to a word: [stage][part][word][token]
//   kBarriersOffset     a full and an empty mbarrier for each stage of weights, and then of x
//
// Barriers
//
//   barrier        who arrives                                               who waits
//   setup          each loader, once its mbarriers exist                     all other warps
//   weights full   TMA's bytes; without TMA, each loader lane                the math warps
//   x full         TMA's bytes, and each loader lane as its cp.async lands   the math warps
//   both empty     each math thread, once it has used what it read           the loaders
//   math           the math warps, before and after they write their sums    the math warps
//   cluster        with kSplit, the same across CTAs; and before one exits   the math warps
#include "gemm/mma_sync.cuh"
#include "numbers/block_scaled.cuh"

constexpr int kStepScales = 4 * kScaleWords / kTileSteps;  // that one MMA takes for each row

// Below, `byte` is the first of a step's scales in their word, and `lane` is the one of each quad
// that has the word. Both are constants once unrolled.

#if !WIDENS_OPERANDS
// ---- Operands of the block-scaled MMA: codes and scales as they are -----------------------------

struct WeightOperand {
  u32 codes[4], scales;
  u16 byte;
};
struct TokenOperand {
  u32 codes[2], scales;
  u16 byte, lane;
};

DEVICE WeightOperand weight_operand(const u32* codes, u32 scales, int byte) {
  return {{codes[0], codes[1], codes[2], codes[3]}, scales, u16(byte)};
}

DEVICE TokenOperand token_operand(const u32* codes, u32 scales, int byte, int lane) {
  return {{codes[0], codes[1]}, scales, u16(byte), u16(lane)};
}

DEVICE void mma(float* d, const WeightOperand& a, const TokenOperand& b) {
  mma_block_scale(d, a.codes, b.codes, a.scales, a.byte, b.scales, b.byte, b.lane);
}

#else
// ---- Operands in bf16, which holds every code times its scale exactly ---------------------------
//
// MMA `j` takes code `j` from each half of every register. That reorders K, but alike for both
// operands.

constexpr int kHalfCodes = 16 / kInputBits;
using TokenCode = SmallFloat<kInputBits, kInputBits == 4 ? 1 : 3>;
using WeightCode = SmallFloat<kInputBits, kInputBits == 4 ? 1 : kE5M2Weights ? 2 : 3>;

struct WeightOperand { u32 pairs[kHalfCodes][4]; };
struct TokenOperand { u32 pairs[kHalfCodes][2]; };

// The scale of this lane's codes in the first or the second half of a step, as a pair of bf16.
DEVICE u32 own_scale(u32 word, int byte, int half) {
  const u32 index = byte + (4 * half + threadIdx.x % 4) * kStepScales / 8;
  return 0x10001 * scale_to_bf16<kStepScales == 4>(word >> 8 * index);
}

DEVICE WeightOperand weight_operand(const u32* codes, u32 scales, int byte) {
  WeightOperand a;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const u32 scale = own_scale(__shfl_sync(~0u, scales, r % 2, 4), byte, r / 2);
#pragma unroll
    for (int j = 0; j < kHalfCodes; ++j)
      a.pairs[j][r] = BF16::mul(WeightCode::to_bf16(codes[r] >> kInputBits * j), scale);
  }
  return a;
}

DEVICE TokenOperand token_operand(const u32* codes, u32 scales, int byte, int lane) {
  const u32 word = __shfl_sync(~0u, scales, lane, 4);
  TokenOperand b;
#pragma unroll
  for (int r = 0; r < 2; ++r)
#pragma unroll
    for (int j = 0; j < kHalfCodes; ++j)
      b.pairs[j][r] =
          BF16::mul(TokenCode::to_bf16(codes[r] >> kInputBits * j), own_scale(word, byte, r));
  return b;
}

DEVICE void mma(float* d, const WeightOperand& a, const TokenOperand& b) {
#pragma unroll
  for (int j = 0; j < kHalfCodes; ++j) mma_sync(d, a.pairs[j], b.pairs[j]);
}
#endif

// ---- The kernel ---------------------------------------------------------------------------------

// Of each quad of lanes, the MMA reads a word of scales from the first two for their channels, and
// from any one for its token. So one load brings the scales of four n8 tiles.
template <int kTokens>
DEVICE void multiply_k_tile(Accumulators& acc, Decoder (&decoders)[kWarpM16Tiles], const Thread& me,
                            const ActivationStages& activations) {
  u32 x_scales[2][ceil_div(kTokens, 32)];  // NVFP4 has two words, and the MX formats one
#pragma unroll
  for (int first = 0; first < kTokens; first += 32) {
    const int n8 = first + 32 <= kTokens ? me.lane % 4 : min(me.lane % 4, kTokens % 32 / 8 - 1);
    const u32 own = scales_of(activations, me.part) + 4 * (first + 8 * n8 + me.lane / 4);
#pragma unroll
    for (int word = 0; word < kScaleWords; ++word)
      ld_shared_b32(&x_scales[word][first / 32], own + 4 * word * kTileTokens);
  }

#pragma unroll
  for (int step = 0; step < kTileSteps; step += 2) {  // one ldmatrix feeds two steps
    const auto word = [&](int i) { return (step + i) * kStepScales / 4; };
    const auto byte = [&](int i) { return (step + i) * kStepScales % 4; };
    WeightOperand a[2][kWarpM16Tiles];
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) {
        u32 codes[4];
        decoders[m16].decode(step + i, codes);
        a[i][m16] = weight_operand(codes, decoders[m16].scales[word(i)], byte(i));
      }

    const u32 rows =  // a k-tile of 8 bits or 4 is one box
        boxes_of(activations, me.part) + swizzled_offset(me.lane % 8, 2 * step + me.lane / 8);
#pragma unroll
    for (int n8 = 0; n8 < kTokens / 8; ++n8) {
      u32 codes[4];
      ldmatrix_x4(codes, rows + 8 * n8 * kBoxRowBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const TokenOperand b =
            token_operand(codes + 2 * i, x_scales[word(i)][n8 / 4], byte(i), n8 % 4);
#pragma unroll
        for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) mma(acc[m16] + 4 * n8, a[i][m16], b);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy) CLUSTER_DIMS
    packmul_mma_scaled(const __grid_constant__ Parameters parameters) {
  const Thread me;
  if (me.warp < kMathWarps) {
    if constexpr (kMathRegisters) setmaxnreg_inc<kMathRegisters>();
    run_math_warp(parameters.problem, me);
  } else {
    if constexpr (kMathRegisters) setmaxnreg_dec<kOtherRegisters>();
    const int loader = me.warp - kMathWarps;
    if (loader == 0)
      load_weights(parameters.problem, me.lane);
    else if (loader <= kActivationWarps)
      load_activations<Epilogue>(parameters, (loader - 1) % kActivationWarps, me.lane);
  }
}

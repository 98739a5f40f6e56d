// The main loop for block-scaled operands: MXFP8, MXFP4 and NVFP4. block.cuh has the rest of the
// kernel.
//
// The MMA applies the scales of both operands, so sums stay in their accumulators for all of K. It
// takes `WeightOperand` and `TokenOperand`, which scaled_operands.cuh defines for sm120's own
// instruction and scaled_widen.cuh for any GPU.
//
// Scales come in words of four. Of each quad of lanes, the MMA reads a word from the first two for
// their channels, and from any one for its token. So one load brings the scales of four octets.
#pragma once
#include "gemm/mma_loop.cuh"

static_assert(kBlockBoxes == 1 && kStepScales * kTileSteps == 4 * kScaleWords);

// Adds one block of K to `acc`.
template <int kTokens>
DEVICE void multiply_block(Accumulators& acc, Decoder (&records)[kWarpStrips], const Thread& me,
                           const ActivationRing& activations) {
  u32 x_scales[kScaleWords][ceil_div(kTokens, 32)];
#pragma unroll
  for (int first = 0; first < kTokens; first += 32) {
    const int octet = first + 32 <= kTokens ? me.lane % 4 : min(me.lane % 4, kTokens % 32 / 8 - 1);
    const u32 own = scales_of(activations, me.part) + 4 * (first + 8 * octet + me.lane / 4);
#pragma unroll
    for (int word = 0; word < kScaleWords; ++word)
      ld_shared_b32(&x_scales[word][first / 32], own + 4 * word * kTileTokens);
  }

#pragma unroll
  for (int step = 0; step < kTileSteps; step += 2) {  // one ldmatrix feeds two steps
    const auto word = [&](int i) { return (step + i) * kStepScales / 4; };
    const auto byte = [&](int i) { return (step + i) * kStepScales % 4; };
    WeightOperand a[2][kWarpStrips];
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) {
        u32 codes[4];
        records[s].decode(step + i, codes);
        a[i][s] = weight_operand(codes, records[s].scales[word(i)], byte(i));
      }

    const u32 rows =
        boxes_of(activations, me.part) + swizzled_offset(me.lane % 8, 2 * step + me.lane / 8);
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      u32 codes[4];
      ldmatrix_x4(codes, rows + 8 * octet * kBoxRowBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const TokenOperand b =
            token_operand(codes + 2 * i, x_scales[word(i)][octet / 4], byte(i), octet % 4);
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) mma(acc[s] + 4 * octet, a[i][s], b);
      }
    }
  }
}

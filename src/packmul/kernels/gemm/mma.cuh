// The main loop of the mma pipeline: every GPU from sm80 on. block.cuh has the rest of the kernel.
#pragma once
#include "gemm/groups.cuh"
#include "gemm/mma_loop.cuh"

// Adds one block of K to `acc`.
//
// Scaling a step's weights costs four multiplies. Scaling a group's sums costs four for each octet
// of tokens, so with few tokens it is cheaper even in 16 bits.
template <int kTokens>
DEVICE void multiply_block(Accumulators& acc, Decoder (&records)[kWarpStrips], const Thread& me,
                           const ActivationRing& activations) {
  constexpr int kOpenGroups = Decoder::kGroupSteps == 1 ? 2 : 1;
  MmaSum unscaled[kOpenGroups][kWarpStrips][kTokens / 2] = {};
#pragma unroll
  for (int step = 0; step < kTileSteps; step += 2) {  // one ldmatrix feeds two steps
    u32 a[2][kWarpStrips][4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) records[s].decode(step + i, a[i][s]);

    const u32 box = boxes_of(activations, me.part) + step / kBoxSteps * kBoxBytes;
    const u32 rows = box + swizzled_offset(me.lane % 8, step % kBoxSteps * 2 + me.lane / 8);
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      u32 b[4];
      ldmatrix_x4(b, rows + 8 * octet * kBoxRowBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i)
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) {
          auto* sums = choose<kScaleSums>(unscaled[i % kOpenGroups][s], acc[s]);
          mma(sums + 4 * octet, a[i][s], b + 2 * i);
        }
    }

    if (kScaleSums && (step + 2) % Decoder::kGroupSteps == 0) {
#pragma unroll
      for (int i = 0; i < kOpenGroups; ++i)
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) {
          const u32 x_scales = scales_of(activations, me.part);
          add_group<kTokens>(acc[s], unscaled[i][s], records[s], step + i, x_scales);
#pragma unroll
          for (MmaSum& sum : unscaled[i][s]) sum = 0;
        }
    }
  }
}

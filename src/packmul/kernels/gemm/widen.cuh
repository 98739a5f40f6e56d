// An FP8 MMA for GPUs before sm89, which have none: the same sums from two in fp16.
//
// The first takes the low two bytes of every register, and the second the high two. That reorders
// K, but alike for both operands.
#pragma once
#include "ptx/bits.cuh"

// Two bytes of `word` as fp16. e5m2 is its upper half already.
template <bool kE5M2>
DEVICE u32 widen_pair(u32 word, int half) {
  const u32 high = spread_bytes(word, half) << 8;
  if constexpr (kE5M2) return high;
  const u32 size = (high & 0x7f007f00) >> 1;
  const u32 nan = (size + 0x00800080) & 0x40004000;  // only all ones carry into the spare bit
  constexpr u32 kRebias = 0x5c005c00;  // 2**8
  return F16::mul(high & 0x80008000 | size | nan, kRebias);
}

DEVICE void mma(float* d, const u32* a, const u32* b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 wide_a[4], wide_b[2];
#pragma unroll
    for (int r = 0; r < 4; ++r) wide_a[r] = widen_pair<kE5M2Weights>(a[r], half);
#pragma unroll
    for (int r = 0; r < 2; ++r) wide_b[r] = widen_pair<false>(b[r], half);
    mma_f16(d, wide_a, wide_b);
  }
}

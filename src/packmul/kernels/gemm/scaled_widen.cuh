// A block-scaled MMA for any GPU: the same sums from several in bf16, which holds every code times
// its scale exactly. The interface is that of scaled_operands.cuh.
//
// MMA `j` takes code `j` from each half of every register. That reorders K, but alike for both
// operands.
#pragma once
#include "numbers/block_scaled.cuh"

constexpr int kHalfCodes = 16 / kInputBits;

template <int kRegisters>
struct Widened {
  u32 pairs[kHalfCodes][kRegisters];
};
using WeightOperand = Widened<4>;
using TokenOperand = Widened<2>;

// In both halves: the scale of this lane's codes in the first or the second half of a step.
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
  for (int j = 0; j < kHalfCodes; ++j) mma_bf16(d, a.pairs[j], b.pairs[j]);
}

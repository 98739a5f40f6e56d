// The operands of sm120's block-scaled mma.sync, which takes codes and scales as they are.
#pragma once
#include "ptx/types.cuh"

// `byte` is the first of the step's scales in their word, and `lane` the one of each quad that has
// the word. Both are constants once unrolled.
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

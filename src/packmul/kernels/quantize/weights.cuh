// Reads single weights and their scales, as fp32, from what a `Decoder` has made of a weight tile.
#pragma once
#include "numbers/block_scaled.cuh"

constexpr int kCells = 32 / kInputBits;  // weights in a register of a fragment

// The column, within the k-tile, of the first cell of this lane's register `r`. Its channel is
// `r % 2` of the lane's pair.
DEVICE int column_of(int lane, int step, int r) {
  return kStepK * step + kStepK / 2 * (r / 2) + kCells * (lane % 4);
}

// Of the lane's `channel`, at column `k`, which lies in `step`.
DEVICE float scale_of(const Decoder& decoder, u32 tile, int lane, int step, int channel, int k) {
  if constexpr (!kScales) return 1;  // the decoder has applied it
  if constexpr (kScaleGroups == 0) return decoder.scale(step, channel);
  u32 both;  // the decoder has dealt these scales out as the MMA wants them, so read them again
  const int group = k * kScaleGroups / kTileK;
  ld_shared_b16(&both, tile + kCodeBytes + 2 * (lane / 4 * kScaleGroups + group));
  constexpr bool kE4M3 = kScaleGroups == kTileK / 16;  // NVFP4; MX has e8m0, for 32 columns
  return BF16::widen(scale_to_bf16<kE4M3>(both >> 8 * channel));
}

template <class Type>
DEVICE float widen_cell(u32 fragment, int cell) {
  const u32 bits = fragment >> kInputBits * cell;
  return Type::widen(kCells == 8 ? SmallFloat<4, 1>::to_bf16(bits & 15) : bits);
}

#if __CUDA_ARCH__ >= 890
template <>
DEVICE float widen_cell<F8E4M3>(u32 fragment, int cell) {  // neighbours share the conversion
  return F16::widen(cvt_f16x2_e4m3x2(fragment >> cell / 2 * 16) >> cell % 2 * 16);
}
#endif

DEVICE float weight_in(u32 fragment, int cell) {
  return widen_cell<Cell>(fragment, cell) * Decoder::kRebias;
}

// The way of block scales into tensor memory, for the tcgen05 pipeline.
//
// A slot of operands holds the codes, then the weights' scales, and then the tokens'. A word is
// four scales of a row. Row r has its words in lane r % 32 of every quarter, as [word][r / 32].
#pragma once
#include "gemm/activations.cuh"
#include "ptx/bits.cuh"
#include "gemm/tensor_rings.cuh"

static_assert(!kTensorScales || !kViaShared);

constexpr u32 kWeightScalesColumn = kTileSteps * kStepColumns, kWeightWordColumns = 4;
constexpr u32 kTokenScalesColumn = kWeightScalesColumn + kScaleWords * kWeightWordColumns;
constexpr u32 kTokenWordColumns = kScaleTokens / 32;

// Four decoders reach all quarters, so there are enough of them for two words.
class WeightScales {
  u32 pairs[kWeightWordColumns][2];  // a word of two channels, whose bytes alternate
  const int word, lane;

 public:
  DEVICE WeightScales(int warp, int lane) : word(warp / 4), lane(lane) {}

  DEVICE void load(u32 records) {
    if (!kTensorScales || word >= kScaleWords) return;
    const u32 first = records + lane / 16 * kWeightTileBytes + kRecordScalesOffset +
                      (lane % 8 * kScaleWords + word) * 8;
#pragma unroll
    for (int i = 0; i < kWeightWordColumns; ++i)
      ld_shared_b64(pairs[i], first + 2 * i * kWeightTileBytes);
  }

  // `strip` is the warp's own strip in a slot of operands.
  DEVICE void store(u32 strip) const {
    if (!kTensorScales || word >= kScaleWords) return;
    u32 words[kWeightWordColumns];
#pragma unroll
    for (int i = 0; i < kWeightWordColumns; ++i)
      words[i] = prmt(pairs[i][0], pairs[i][1], lane & 8 ? 0x7531 : 0x6420);
    const u32 quarter = strip - word * kMmaChannels * kTensorLane;
    tcgen05_st_32x32b_x4(quarter + kWeightScalesColumn + word * kWeightWordColumns, words);
  }
};

// By the thread that issues the MMAs, which then stay behind these copies.
DEVICE void copy_token_scales(u32 operands, const ActivationRing& activations) {
  if constexpr (!kTensorScales) return;
  const u64 source = MatrixDescriptor{.address = scales_of(activations, 0),
                                      .stride_bytes = 8 * 16,
                                      .swizzle = MatrixDescriptor::kNone}.bits();
#pragma unroll
  for (int i = 0; i < kScaleWords * kScaleTokens / 128; ++i)
    tcgen05_cp_32x128b_warpx4<kPair>(operands + kTokenScalesColumn + 4 * i, source + 32 * i);
}

// One step of a block of K, with its scales if there are any.
DEVICE void multiply_step(u32 sums, const OperandRing& operands, u64 tokens,
                          const InstructionDescriptor& form, int step, bool adds) {
  const auto weights = operands.weights(step);
  if constexpr (kTensorScales) {
    constexpr bool kUe8m0 = kScaleWords == 1;  // NVFP4's are e4m3, and twice as many
    const int scale = step * (4 * kScaleWords / kTileSteps), word = scale / 4;
    tcgen05_mma<kPair, Kind>(sums, weights, tokens, form.scaled_bits(kUe8m0, scale % 4),
                             operands.data() + kWeightScalesColumn + word * kWeightWordColumns,
                             operands.data() + kTokenScalesColumn + word * kTokenWordColumns, adds);
  } else {
    tcgen05_mma<kPair, Kind>(sums, weights, tokens, form.bits(), adds);
  }
}

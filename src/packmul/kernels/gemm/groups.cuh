// Scales that multiply sums instead of weights (kScaleSums). That holds for any scale at all, and
// it is the only exact way with 8-bit operands. It also keeps FP8 sums, which the tensor cores hold
// to fewer bits than fp32, from growing past one block of K.
#pragma once
#include "gemm/activations.cuh"

// Adds one group's sums for kTokens tokens to a strip's accumulators. `x_scales` is the address of
// the first token's scale, if blocks have them.
template <int kTokens>
DEVICE void add_group(float* acc, const MmaSum* sums, const Decoder& record, int step,
                      u32 x_scales) {
  const float scales[] = {record.scale(step, 0), record.scale(step, 1)};
#pragma unroll
  for (int octet = 0; octet < kTokens / 8; ++octet) {
    u32 pair[2];
    if constexpr (kBlockScales) ld_shared_b64(pair, x_scales + 32 * octet + threadIdx.x % 4 * 8);
#pragma unroll
    for (int i = 4 * octet; i < 4 * octet + 4; ++i) {
      const float scale = scales[i % 4 / 2];
      acc[i] = fmaf(float(sums[i]), kBlockScales ? scale * F32::widen(pair[i % 2]) : scale, acc[i]);
    }
  }
}

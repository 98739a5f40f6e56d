// Turns activations that come block-scaled into bf16, which is exact, for the 16-bit pipelines.
// A CTA takes one token, and a thread eight values at a time.
#pragma once
#include "numbers/block_scaled.cuh"
#include "ptx/bits.cuh"
#include "ptx/global.cuh"
#include "ptx/sync.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    packmul_widen_blocks(const __grid_constant__ Widening job) {
  const u32 token = blockIdx.x;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const u8* codes = job.codes + token * job.code_pitch;
  const u8* scales = job.scales + token * job.scale_pitch + 4 * kHasOuter;
  for (u32 at = threadIdx.x; at < job.vectors; at += blockDim.x) {
    u32 words[2] = {}, bits = 0, pairs[4];
    ld_global_if<kCodeBits, false>(true, words, codes + i64(kCodeBits) * at);
    ld_global_if<1, false>(true, &bits, scales + at / (kHasOuter ? 2 : 4));
    const u32 scale = 0x10001 * scale_to_bf16<kHasOuter>(bits);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Of a byte and itself 12 bits up, each half begins with one of the nibbles.
      const u32 spread = kCodeBits == 8 ? spread_bytes(words[i / 2], i % 2)
                                        : (words[0] >> 8 * i & 0xff) * 0x1001;
      pairs[i] = BF16::mul(Code::to_bf16(spread), scale);
    }
    st_global_if<16>(true, job.values + 16 * (token * job.vectors + at), pairs);
  }
}

// Rounds 16-bit activations to 8 bits.
//
// A CTA takes one token, and a thread eight values at a time. It keeps its first kHeld vectors in
// registers while the token's largest value is found, and reads any others twice.
#pragma once
#include "ptx/global.cuh"
#include "ptx/sync.cuh"
#include "quantize/scale.cuh"
#include "quantize/vectors.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    packmul_quantize(const __grid_constant__ Quantizing job) {
  const u32 token = blockIdx.x, sweep = kHeld * blockDim.x;
  const u8* x = job.x + token * job.x_pitch;
  auto load = [&](Vector (&vectors)[kHeld], u32 first) {
#pragma unroll
    for (u32 i = 0, at = first + threadIdx.x; i < kHeld; ++i, at += blockDim.x) {
      vectors[i] = {};
      ld_global_if<16, false>(at < job.vectors, vectors[i].pairs, x + 16ll * at);
    }
  };
  // With few tokens the matmul only waits for its weights, and should start on them at once. With
  // more, its CTAs must not land unevenly among those of a kernel that is still running.
  if (gridDim.x <= 8) griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  release_matmul();

  Vector vectors[kHeld];
  u32 sizes = 0;
  for (u32 first = kBlockScales ? 0 : (job.vectors - 1) / sweep * sweep;; first -= sweep) {
    load(vectors, first);
#pragma unroll
    for (const Vector& vector : vectors) sizes = vector.largest_sizes(sizes);
    if (first == 0) break;
  }
  Scale scale(kBlockScales ? 0 : largest_in_cta(larger_half(sizes)), job.static_scale);
  if (!kBlockScales && threadIdx.x == 0) job.scales[token] = scale.value;

  for (u32 first = 0; first < job.code_vectors; first += sweep) {
    if (first > 0) load(vectors, first);
#pragma unroll
    for (u32 i = 0, at = first + threadIdx.x; i < kHeld; ++i, at += blockDim.x) {
      if constexpr (kBlockScales) {  // a k-tile is sixteen vectors
        scale = Scale(largest_in_lanes<16>(larger_half(vectors[i].largest_sizes(0))), nullptr);
        if (at % 16 == 0 && at < job.vectors)
          job.scales[u64(at / 16) * gridDim.x + token] = scale.value;
      }
      const auto& pairs = vectors[i].pairs;
      const u32 codes[] = {scale.encode(pairs[0], pairs[1]), scale.encode(pairs[2], pairs[3])};
      st_global_if<8>(at < job.code_vectors, job.codes + token * job.code_pitch + 8ll * at, codes);
    }
  }
}

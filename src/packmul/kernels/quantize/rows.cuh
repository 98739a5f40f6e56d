// Rounds 16-bit activations to 8 bits, with the same bits as formats/activations.py.
//
// A CTA takes one token, and a thread eight values at a time. It keeps its first kHeld vectors in
// registers while the token's largest value is found, and reads any others twice.
#pragma once
#include "numbers/bytes.cuh"
#include "ptx/global.cuh"
#include "ptx/sync.cuh"
#include "quantize/vectors.cuh"

class Scale {
  float reciprocal;

 public:
  float value;

  DEVICE Scale(u32 largest_size, const float* static_scale) {
    float size = Input::widen(largest_size);
    if (const float bound = __uint_as_float(kBoundBits); kBoundBits && size > bound) size = bound;
    if constexpr (kStatic) value = size != size ? size : *static_scale;
    else value = max_nan(__fdiv_rn(size, kLargest), 0x1p-126f);
    if constexpr (kPowerOfTwo) {  // any bit of the mantissa carries into the exponent
      if (value < 0x1p127f) value = __uint_as_float(__float_as_uint(value) + 0x7fffff & ~0x7fffff);
    }
    reciprocal = __frcp_rn(value);
  }

  DEVICE void encode(const Vector& vector, u32 (&codes)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float quad[] = {quotient(vector[4 * i]), quotient(vector[4 * i + 1]),
                           quotient(vector[4 * i + 2]), quotient(vector[4 * i + 3])};
      codes[i] = reciprocal > 0 ? Code::pack_nearest(quad) : 0;  // not if it is NaN or infinite
    }
  }

 private:
  // One correction with the exact remainder makes it the correctly rounded one.
  DEVICE float quotient(float x) const {
    float rough = x * reciprocal;
    if constexpr (kStatic || kBoundBits) {
      if (fabsf(rough) >= kLargest) return copysignf(kLargest, x);
    }
    return fmaf(fmaf(rough, -value, x), reciprocal, rough);
  }
};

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
      u32 codes[2];
      scale.encode(vectors[i], codes);
      st_global_if<8>(at < job.code_vectors, job.codes + token * job.code_pitch + 8ll * at, codes);
    }
  }
}

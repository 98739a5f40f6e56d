// Adds a block's result to the residual, and takes the next block's RMSNorm, where no matmul's
// epilogue can. With a router it also computes each expert's logit. norm.py declares `Normalizing`.
//
// A CTA takes one token. With a router, several do, each for kExperts experts; the first stores.
// With ROUNDS_X there is no router, and x leaves in 8 bits.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "step/vectors.cuh"

constexpr int kWarps = kThreads / 32, kVectors = ceil_div(kWidth, 4 * kThreads);

// This thread's part of a row. The rest of its vectors, or all if there is no row, are zero.
struct Row {
  Four vectors[kVectors];

  static DEVICE int channel(int i) { return 4 * (i * kThreads + threadIdx.x); }

  DEVICE void load(const Input::Bits* rows, i64 index = 0) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      vectors[i].load_if(rows && channel(i) < kWidth, rows + index * kWidth + channel(i));
  }
  DEVICE float4 operator[](int i) const { return vectors[i].values(); }
};

// Gives every thread the CTA's sums. Each `slot` of shared memory serves only once.
template <int kCount>
DEVICE void sum_over_cta(float (&values)[kCount], int slot) {
  const u32 table = shared_base() + 4 * kWarps * (1 + kExperts) * slot;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const u32 sum = F32::narrow(sum_of_lanes<1, 32>(values[i]));
    if (threadIdx.x % 32 == 0) st_shared_b32(table + 4 * (i * kWarps + threadIdx.x / 32), sum);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float4 sum = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; warp += 4)
      sum = sum + ld_shared_f32x4(table + 4 * (i * kWarps + warp));
    values[i] = dot(sum, splat(1));
  }
}

DEVICE float inverse_rms(const Normalizing& job, float squares) {
  return rsqrtf(squares * (1.f / kWidth) + job.epsilon);
}

#ifdef ROUNDS_X
#include "ptx/warp.cuh"
#include "quantize/scale.cuh"

// Gives the bits that quantize/rows.cuh would. A warp's vectors are one group of 128.
DEVICE void store_codes(const Normalizing& job, u32 token, const Row& x, float static_scale) {
  const auto sizes_in = [&](int i, u32 so_far) {
    const auto& [first, second] = x.vectors[i].words;
    return Row::channel(i) < kWidth ? larger_sizes(larger_sizes(so_far, first), second) : so_far;
  };
  u32 sizes = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) sizes = sizes_in(i, sizes);
  // This reuses slot 0 of shared memory, which all warps had read before they met for slot 1.
  Scale scale(kGroupScales ? 0 : largest_in_cta(larger_half(sizes)), &static_scale);
  if (!kGroupScales && threadIdx.x == 0) job.scales[token] = scale.value;

#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const int channel = Row::channel(i);
    if constexpr (kGroupScales) {
      scale = Scale(redux_max(larger_half(sizes_in(i, 0))), nullptr);
      if (channel % 128 == 0 && channel < kWidth)
        job.scales[u64(channel / 128) * gridDim.x + token] = scale.value;
    }
    const u32 codes = scale.encode(x.vectors[i].words[0], x.vectors[i].words[1]);
    st_global_if<4>(channel < kWidth, job.codes + i64(token) * kWidth + channel, &codes);
  }
}
#endif

extern "C" __global__ void __launch_bounds__(kThreads)
    packmul_norm(const __grid_constant__ Normalizing job) {
  const u32 token = blockIdx.x / job.token_ctas;
  const int first_expert = blockIdx.x % job.token_ctas * kExperts;
  Row result_gain, gain, router[kExperts ? kExperts : 1], result, residual;
  u32 bias = 0;
  result_gain.load(job.result_gain);
  gain.load(job.gain);
#pragma unroll
  for (int i = 0; i < kExperts; ++i)
    router[i].load(job.router, min(first_expert + i, job.experts - 1));
  const int expert = first_expert + threadIdx.x;
  const bool has_expert = int(threadIdx.x) < kExperts && expert < job.experts;
  ld_global_if<2, false>(has_expert && job.router_bias, &bias, job.router_bias + expert);
#ifdef ROUNDS_X
  u32 static_scale = 0;
  ld_global_if<4, false>(kStatic, &static_scale, job.static_scale);
#endif

  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  result.load(job.result, token);
  residual.load(job.residual, token);

  float scale = job.multiplier;
  if (job.result_gain) {
    float squares[1] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) squares[0] += dot(result[i], result[i]);
    sum_over_cta(squares, 0);
    scale *= inverse_rms(job, squares[0]);
  }

  const auto store = [&](Four four, Input::Bits* rows, int i) {
    const int channel = Row::channel(i);
    four.store_if(first_expert == 0 && channel < kWidth, rows + i64(token) * kWidth + channel);
  };
  float4 scaled[kVectors];
  float sums[1 + kExperts] = {};  // of the squares, and for each expert
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const float4 factor = job.result_gain ? result_gain[i] + splat(job.gain_offset) : splat(1);
    const Four hidden = rounded(residual[i] + result[i] * splat(scale) * factor);
    store(hidden, job.hidden, i);
    scaled[i] = hidden.values() * (gain[i] + splat(job.gain_offset));
    sums[0] += dot(hidden.values(), hidden.values());
#pragma unroll
    for (int e = 0; e < kExperts; ++e) sums[1 + e] += dot(scaled[i], router[e][i]);
  }
  sum_over_cta(sums, 1);

  scale = inverse_rms(job, sums[0]);
#ifdef ROUNDS_X
  Row x;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) x.vectors[i] = rounded(scaled[i] * splat(scale));
  store_codes(job, token, x, F32::widen(static_scale));
#else
#pragma unroll
  for (int i = 0; i < kVectors; ++i) store(rounded(scaled[i] * splat(scale)), job.x, i);
#endif
#pragma unroll
  for (int e = 0; e < kExperts; ++e)
    if (has_expert && threadIdx.x == e)
      job.logits[i64(token) * job.experts + expert] = sums[1 + e] * scale + Input::widen(bias);
}

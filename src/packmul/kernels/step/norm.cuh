// Adds a block's result to the residual, and takes the next block's RMSNorm, where no matmul's
// epilogue can. With a router it also computes each expert's logit. norm.py declares `Normalizing`.
//
// A CTA takes one token. With a router, several do, each for kExperts experts; the first stores.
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
#pragma unroll
  for (int i = 0; i < kVectors; ++i) store(rounded(scaled[i] * splat(scale)), job.x, i);
#pragma unroll
  for (int e = 0; e < kExperts; ++e)
    if (has_expert && threadIdx.x == e)
      job.logits[i64(token) * job.experts + expert] = sums[1 + e] * scale + Input::widen(bias);
}

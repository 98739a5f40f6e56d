// The last kernel of a mixture of experts: weights each token's fp32 results, adds them in the
// order of its ids, and rounds once. A thread takes four channels of one token.
#pragma once
#include "ptx/global.cuh"
#include "ptx/sync.cuh"
#include "moe/routing.cuh"

DEVICE int place_of(const Combining& job, u32 at) {
  if (job.places) return job.places[at];
  return expert_of(job.ids[at], job.experts) == kNoExpert ? -1 : at;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    packmul_combine(const __grid_constant__ Combining job) {
  const u32 vectors = (job.n - 1) / 4 + 1, token_ctas = (vectors - 1) / kThreads + 1;
  const u32 token = blockIdx.x / token_ctas;
  const u32 vector = blockIdx.x % token_ctas * kThreads + threadIdx.x;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();  // not sooner, or the next kernel's CTAs land unevenly
  if (vector >= vectors) return;

  float4 sum = {};
  for (int first = 0; first < job.top_k; first += kBatch) {
    // All loads of a batch go first, so that their latencies overlap.
    int places[kBatch];
    Weight::Bits weights[kBatch];
    u32 terms[kBatch][4] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const u32 at = token * job.top_k + min(first + i, job.top_k - 1);
      places[i] = place_of(job, at), weights[i] = job.weights[at];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= job.top_k) places[i] = -1;
      const float4* term = job.results + i64(places[i]) * vectors + vector;
      ld_global_if<16, true>(places[i] >= 0, terms[i], term);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = places[i] >= 0 ? Weight::widen(weights[i]) : 0;  // even if it is NaN
      auto add = [&](int channel, float to) {
        return fmaf(weight, F32::widen(terms[i][channel]), to);
      };
      sum = {add(0, sum.x), add(1, sum.y), add(2, sum.z), add(3, sum.w)};
    }
  }
  st_global_rounded<Output, kAlignedOutput>(job.y + i64(token) * job.n + 4 * vector, sum,
                                             job.n - 4 * vector);
}

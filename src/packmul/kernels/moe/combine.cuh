// The combine of a mixture of experts, as a kernel of its own. A thread takes 16 bytes of each of
// one token's products.
#pragma once
#include "moe/weighted_sum.cuh"
#include "ptx/sync.cuh"

// Unless it is told that fewer CTAs will do, ptxas keeps to 32 registers. It then waits for the
// first products before it asks for the last.
constexpr int kOccupancy = 1024 / kThreads;

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy)
    packmul_combine(const __grid_constant__ Combining job) {
  const u32 token_ctas = u32(job.n - 1) / (kSumChannels * kThreads) + 1;
  const u32 token = blockIdx.x / token_ctas, first_id = token * kTopK;
  const u32 channel = (blockIdx.x % token_ctas * kThreads + threadIdx.x) * kSumChannels;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();  // not sooner, or the next kernel's CTAs land unevenly
  if (channel >= job.n) return;

  if (job.places) {
    store_weighted_sum(job, token, channel, true, [&](int i) -> Term {
      const int row = job.places[first_id + i];
      return {row >= 0, u32(row), job.weights[first_id + i]};
    });
  } else {
    store_weighted_sum(job, token, channel, true, [&](int i) -> Term {
      const u32 row = first_id + i;
      return {expert_of(job.ids[row], job.experts) != kNoExpert, row, job.weights[row]};
    });
  }
}

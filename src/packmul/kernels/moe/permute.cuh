// Copies each token to the rows that its ids were given, so that TMA can feed the matmul.
#pragma once
#include "ptx/sync.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    packmul_permute(const __grid_constant__ Permuting job) {
  const u32 token_ctas = (job.vectors - 1) / kThreads + 1, token = blockIdx.x / token_ctas;
  const u32 vector = blockIdx.x % token_ctas * kThreads + threadIdx.x;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (vector >= job.vectors) return;
  const uint4 values = reinterpret_cast<const uint4*>(job.x + token * job.x_pitch)[vector];
  for (u32 i = 0; i < job.top_k; ++i)
    if (const i64 row = job.places[token * job.top_k + i]; row >= 0)
      job.rows[row * job.vectors + vector] = values;
}

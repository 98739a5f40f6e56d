// Copies each token to the rows that its ids were given, so that tensor copies can feed the matmul.
#pragma once
#include "ptx/sync.cuh"

// Packed by `SPREADING` in routing.py.
struct Spreading {
  const u8* x;
  uint4* rows;
  const int* places;  // for each id, its row or -1
  i64 x_pitch;        // in bytes
  u32 vectors, top_k;  // of 16 bytes, in a row
};

extern "C" __global__ void __launch_bounds__(kThreads)
    packmul_spread(const __grid_constant__ Spreading job) {
  const u32 token_blocks = (job.vectors - 1) / kThreads + 1, token = blockIdx.x / token_blocks;
  const u32 vector = blockIdx.x % token_blocks * kThreads + threadIdx.x;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (vector >= job.vectors) return;
  const uint4 values = reinterpret_cast<const uint4*>(job.x + token * job.x_pitch)[vector];
  for (u32 i = 0; i < job.top_k; ++i)
    if (const i64 row = job.places[token * job.top_k + i]; row >= 0)
      job.rows[row * job.vectors + vector] = values;
}

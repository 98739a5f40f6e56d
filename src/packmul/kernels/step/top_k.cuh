// Picks each token's experts by their logits, and weights them by a softmax. A warp takes a token,
// and lane i stores its i-th best. Of equal logits, the first wins. norm.py declares `Picking`.
#pragma once
#include "ptx/sync.cuh"
#include "ptx/warp.cuh"
#include "step/vectors.cuh"

constexpr int kHeld = ceil_div(kExperts, 32);

// Integers in the order of the floats, and back. No number becomes 0.
DEVICE u32 rank_of(float x) { return F32::narrow(x) ^ (int(F32::narrow(x)) >> 31 | 0x80000000); }
DEVICE float logit_of(u32 rank) { return F32::widen(rank ^ (int(~rank) >> 31 | 0x80000000)); }

extern "C" __global__ void __launch_bounds__(32)
    packmul_top_k(const __grid_constant__ Picking job) {
  const int lane = threadIdx.x;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  u32 ranks[kHeld];
#pragma unroll
  for (int i = 0, expert = lane; i < kHeld; ++i, expert += 32)
    ranks[i] = expert < kExperts ? rank_of(job.logits[i64(blockIdx.x) * kExperts + expert]) : 0;

  u32 own_id = 0, own_rank = 0;
  for (int turn = 0; turn < job.top_k; ++turn) {
    u32 best = 0, id = ~0u;
#pragma unroll
    for (const u32 rank : ranks) best = max(best, rank);
    best = redux_max(best);
#pragma unroll
    for (int i = kHeld - 1; i >= 0; --i) id = ranks[i] == best ? 32 * i + lane : id;
    id = ~redux_max(~id);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) ranks[i] = 32 * i + lane == id ? 0 : ranks[i];
    if (lane == turn) own_id = id, own_rank = best;
  }

  const float top = logit_of(__shfl_sync(~0u, own_rank, 0));
  const float weight = lane < job.top_k ? expf(logit_of(own_rank) - top) : 0;
  float total = weight;
#pragma unroll
  for (const u32 rank : ranks)
    if (rank && !job.renormalizes) total += expf(logit_of(rank) - top);
  total = sum_of_lanes<1, 32>(total);
  if (lane >= job.top_k) return;
  job.ids[i64(blockIdx.x) * job.top_k + lane] = own_id;
  job.weights[i64(blockIdx.x) * job.top_k + lane] = weight / total;
}

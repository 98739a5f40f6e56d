// The kernel that follows a rank's matmul (inbox.cuh). A thread waits for one vector of every
// rank, adds them in rank order, and rounds once. No CTA waits for another of its own GPU.
#pragma once
#include "all_reduce/inbox.cuh"
#include "ptx/sync.cuh"
#include "ptx/global.cuh"

// Between polls. It is short beside a poll's own trip to the L2, and leaves that some room.
constexpr u32 kNapNanoseconds = 100;

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Loads a vector of each rank. Returns 0 if all are there, or 1 more than the first missing rank.
DEVICE u32 poll(const Inboxes& inboxes, u32 half, u32 index, uint4 (&terms)[kRanks]) {
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank)
    terms[rank] = ld_relaxed_sys(inboxes.run(0, inboxes.slot(half, rank) + index));
  u32 missing = 0;
#pragma unroll
  for (int rank = kRanks - 1; rank >= 0; --rank)
    if (const auto [x, y, z, w] = terms[rank]; max(max(x, y), max(z, w)) == kEmpty)
      missing = rank + 1;
  return missing;
}

// Polls until all are there, and returns 0; or until this or any other rank fails.
DEVICE u32 wait(const Summing& job, u32 half, u32 index, uint4 (&terms)[kRanks]) {
  const Inboxes& inboxes = job.inboxes;
  const i64 start = globaltimer();
  while (true) {
    nanosleep(kNapNanoseconds);
    const bool overdue = globaltimer() - start > job.patience;  // one more poll follows the limit
    const u32 missing = poll(inboxes, half, index, terms);
    if (!missing) return 0;
    if (const u32 failure = ld_relaxed_sys(&inboxes.own().next.failure)) return failure;
    if (overdue) {
#pragma unroll
      for (Header* header : inboxes.headers) st_relaxed_sys(&header->next.failure, missing);
      return missing;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    packmul_all_reduce(const __grid_constant__ Summing job) {
  const Inboxes& inboxes = job.inboxes;
  const u32 row_vectors = ceil_div(job.n, 4), index = blockIdx.x * kThreads + threadIdx.x;
  const u32 token = index / row_vectors, channel = index % row_vectors * 4;
  griddepcontrol_wait();
  // The next layer's weights may load while we wait for the peers. With one rank on an H100 and
  // 8192 channels, that gains 1 us up to 16 tokens. At 64, with 8 CTAs an SM, it loses 2 us.
  if (gridDim.x <= kSms) griddepcontrol_launch_dependents();
  if (token >= job.m) return;

  auto [half, failure] = inboxes.own().current;
  if (index == 0) inboxes.own().next.half = half ^ 1;
  uint4 terms[kRanks];
  if (!failure && poll(inboxes, half, index, terms)) failure = wait(job, half, index, terms);

  float4 sum;
  if (failure) {
    st_relaxed_sys(job.alarm, failure);
    sum.x = sum.y = sum.z = sum.w = F32::widen(kEmpty);
  } else {
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      const auto [x, y, z, w] = terms[rank];
      const float4 term = {F32::widen(x), F32::widen(y), F32::widen(z), F32::widen(w)};
      sum = rank == 0 ? term : sum + term;
      st_relaxed_sys(inboxes.run(0, inboxes.slot(half, rank) + index),
                     {kEmpty, kEmpty, kEmpty, kEmpty});
    }
  }
  st_global_rounded<Output, kAlignedOutput>(job.y + token * job.n + channel, sum, job.n - channel);
}

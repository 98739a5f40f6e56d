// Sums, maxima and exchanges across a whole warp, or a CTA.
#pragma once
#include "ptx/memory.cuh"

DEVICE int redux_add(int value) { return __reduce_add_sync(~0u, value); }
DEVICE u32 redux_max(u32 value) { return __reduce_max_sync(~0u, value); }

// It takes the first word of shared memory for each warp.
DEVICE u32 largest_in_cta(u32 size) {
  u32* of_warps = reinterpret_cast<u32*>(dynamic_shared);
  const int lane = threadIdx.x % 32;
  size = redux_max(size);
  if (lane == 0) of_warps[threadIdx.x / 32] = size;
  __syncthreads();
  return redux_max(lane < blockDim.x / 32 ? of_warps[lane] : 0);
}

// Transposes 8 by 8 values of 16 bits. Lane i holds two of row i / 4, as in an MMA's fragments.
DEVICE u32 movmatrix_trans(u32 a) {
  u32 d;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(d) : "r"(a));
  return d;
}

// Of this lane's value and those of all lanes before it.

DEVICE int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

DEVICE int running_max(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    value = max(value, __shfl_up_sync(~0u, value, distance));
  return value;
}

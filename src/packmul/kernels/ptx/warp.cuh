// Sums and maxima across a whole warp.
#pragma once
#include "ptx/types.cuh"

DEVICE int redux_add(int value) { return __reduce_add_sync(~0u, value); }
DEVICE u32 redux_max(u32 value) { return __reduce_max_sync(~0u, value); }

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

// Finds the largest size among 16-bit values. As bits, sizes compare like integers, and a NaN is
// the largest.
#pragma once
#include "ptx/types.cuh"

constexpr float kLargest = kLargestCode;  // that a code can have

// For each half of a pair by itself.
DEVICE u32 larger_sizes(u32 so_far, u32 pair) { return Input::max_nan(so_far, pair & 0x7fff7fff); }

DEVICE u32 larger_half(u32 pair) { return max(pair >> 16, pair & 0xffff); }

// Among so many adjacent lanes.
template <int kLanes>
DEVICE u32 largest_in_lanes(u32 size) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    size = max(size, __shfl_xor_sync(~0u, size, distance));
  return size;
}

// What the kernels that round activations share: a thread takes eight 16-bit values at a time.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "ptx/warp.cuh"
#include "quantize/sizes.cuh"

// Lets the matmul start, if its CTAs fit beside ours: 512 threads take at most half of the
// registers. Otherwise they would land in pairs on the SMs that we leave free. On an H100 that
// makes 64 tokens by 8192x28672 take 77 us in place of 46.
DEVICE void release_matmul() {
  if (blockDim.x <= 512) griddepcontrol_launch_dependents();
}

struct Vector {
  u32 pairs[4] = {};

  DEVICE float operator[](int i) const { return Input::widen(pairs[i / 2] >> 16 * (i % 2)); }

  DEVICE u32 largest_sizes(u32 so_far) const {
#pragma unroll
    for (u32 pair : pairs) so_far = larger_sizes(so_far, pair);
    return so_far;
  }
};

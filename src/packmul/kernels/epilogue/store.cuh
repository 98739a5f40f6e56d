// Rounds four adjacent sums once, and stores them.
#pragma once
#include "ptx/types.cuh"

// kAligned promises that every run is whole, and aligned to its size.
template <class Type, bool kAligned>
DEVICE void store_run(typename Type::Bits* y, float4 run, u32 channels_left) {
  if constexpr (!kAligned) {
    const float values[] = {run.x, run.y, run.z, run.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < channels_left) y[i] = Type::narrow(values[i]);
  } else if constexpr (sizeof(*y) == 4) {
    *reinterpret_cast<float4*>(y) = run;
  } else {
    *reinterpret_cast<uint2*>(y) = {Type::pack(run.x, run.y), Type::pack(run.z, run.w)};
  }
}

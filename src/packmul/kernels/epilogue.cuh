// What happens to finished sums: they are rounded once and stored.
#pragma once
#include "problem.cuh"

constexpr int kRunChannels = 4;

// `run` holds one token's sums for kRunChannels channels, of which at least the first is inside y.
template <class Type = Output>
DEVICE void epilogue(const Problem& problem, int token, u32 channel, float4 run) {
  typename Type::Bits* y = problem.y + token * problem.y_stride + channel;
  if constexpr (!kAlignedOutput) {
    const float values[] = {run.x, run.y, run.z, run.w};
#pragma unroll
    for (int i = 0; i < kRunChannels; ++i)
      if (channel + i < problem.n) y[i] = Type::narrow(values[i]);
  } else if constexpr (sizeof(*y) == 4) {
    *reinterpret_cast<float4*>(y) = run;
  } else {
    *reinterpret_cast<uint2*>(y) = {Type::pack(run.x, run.y), Type::pack(run.z, run.w)};
  }
}

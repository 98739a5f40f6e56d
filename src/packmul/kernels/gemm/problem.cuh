// What a launch computes, and which part of it a thread takes.
#pragma once
#include "ptx/copy.cuh"
#include "moe/routing.cuh"

// What quantized activations must be multiplied by. A token has a float if kTokenScales, and then
// kScaleWords words for each block of K: a float, or four bytes for a block-scaled MMA.
struct InputScales {
  const float* data;
  i64 token_step, block_step;
};

// epilogue(x[m, k] @ w[n, k].T + bias[n]). Packed by `PRODUCT` in kernel.py, up to the arguments.
struct Problem {
  const u8* records;
  const float* factors;
  const u8* x;  // rows are 16-byte aligned
  const Bias::Bits* bias;  // or null
  u32 x_pitch;  // in bytes
  int m, n, k;
  InputScales x_scales;
  Routing routing;  // of a grouped matmul
  Arguments arguments;  // the epilogue's, which defines them
};

struct Parameters {
  TensorMap x_map;  // if kBulkActivations
  Problem problem;
};

constexpr int kStepBytes = 32;
constexpr int kTileStrips = kTileChannels / kMmaChannels;
constexpr int kPartWarps = kTileStrips / kWarpStrips;
constexpr int kMathWarps = kPartWarps * kParts, kMathThreads = 32 * kMathWarps;
constexpr int kTokenOctets = kTileTokens / 8;  // an MMA takes tokens in eights
static_assert(kPartWarps * kWarpStrips * kMmaChannels == kTileChannels);

// Math warps come first. Each owns kWarpStrips strips, all of the tile's tokens, and every
// kParts-th block of K, starting from its `part`.
struct Thread {
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells ptxas that it is uniform
  int lane = threadIdx.x % 32;
  int part = kParts == 1 ? 0 : warp / kPartWarps;
  int strip = (warp - part * kPartWarps) * kWarpStrips;  // the first one, within the tile
};

// Element [s][4 * o + i] is channel 2 * (lane / 4) + i / 2 of strip s, and token
// 2 * (lane % 4) + i % 2 of octet o. mma.sync and wgmma agree on this.
using Accumulators = float[kWarpStrips][4 * kTokenOctets];

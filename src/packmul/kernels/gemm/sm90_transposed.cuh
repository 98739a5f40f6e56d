// The matmul for block FP8 and many tokens on Hopper: the `wgmma` pipeline with `transposed`.
// params.cuh explains the terms and every kParameter.
//
// In sm90.cuh a thread's sums belong to 2 channels and 64 tokens. If x has a scale for each token
// and k-tile, the thread must fetch 64 of them, and multiply each sum twice. Here the operands
// trade places: tokens are operand A, so a thread has 2 tokens, and its 64 channels have only a few
// scales between them (layouts/blocks.py). Promoting is then one FFMA for each sum. This takes
// weights that need no decoding, since wgmma reads both operands from shared memory.
//
// A warpgroup has 64 tokens and all channels. It multiplies the even channels and then the odd
// ones, as each of those is a core matrix in every weight tile. The arithmetic is that of sm90.cuh.
//
// Warp roles
//
//   warps             role                                                     file
//   kMathWarps        in warpgroups: wgmma, and promote its sums;              this one
//                     then reduce across K, and run the epilogue               reduce.cuh
//   1                 loads weights by TMA                                     loaders.cuh
//   kActivationWarps  load x by TMA, or gather it by cp.async; carry PDL       loaders.cuh
//   any others        idle: setmaxnreg works only on whole warpgroups
//
// Shared memory and the barriers are those of sm90.cuh.
#include "gemm/loaders.cuh"
#include "gemm/reduce.cuh"
#include "ptx/wgmma.cuh"
#ifndef GENERATED
#include "epilogue/plain.cuh"
#endif

constexpr int kSpanChannels = 64, kSpans = kTileChannels / kSpanChannels;
constexpr int kParityChannels = kTileChannels / 2;
constexpr int kCoreMatrixBytes = 128;
static_assert(kParts == 1 && kMathWarps == kTileTokens / 16 && kTileChannels % kSpanChannels == 0);
static_assert(kScaleWords == 1 && !kTokenScales);

// Element [parity][4 * m16 + i] is channel 4 * (lane % 4) + 2 * (i % 2) + parity of that m16 tile,
// and token `token_of(me, i / 2)`. So a thread has four adjacent channels: an epilogue's vector.
using Sums = float[2][kParityChannels / 2];

DEVICE int token_of(const Thread& me, int half) { return 16 * me.warp + 8 * half + me.lane / 4; }

// ---- The main loop ------------------------------------------------------------------------------

// One parity's sums over one k-tile, and what they are to be multiplied by.
struct Group {
  MmaSum sums[kParityChannels / 2];
  float scales[kSpans][2];

  // A step has four core matrices: both parities' for its first 16 of K, and then for the rest.
  DEVICE void multiply(int parity, u32 tokens, u32 weights) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      const u64 a = swizzled_descriptor(tokens) + step * kStepBytes / 16;
      const u64 b = core_matrix_descriptor(weights, 2 * kCoreMatrixBytes, kWeightTileBytes) +
                    (4 * step + parity) * kCoreMatrixBytes / 16;
      if (step == 0) wgmma<kParityChannels, false>(sums, a, b);
      else wgmma<kParityChannels, true>(sums, a, b);
    }
  }

  DEVICE void read_scales(int parity, u32 weights, const u32 (&x_scales)[2]) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      Decoder decoder;
      decoder.load_scales(weights + span * kSpanChannels / kMmaChannels * kWeightTileBytes, 0);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        scales[span][half] = decoder.scale(0, parity) * F32::widen(x_scales[half]);
      pin<2>(scales[span]);
    }
  }

  DEVICE void promote(float* acc) {
    pin<kParityChannels / 2>(sums);
#pragma unroll
    for (int i = 0; i < kParityChannels / 2; ++i)
      acc[i] = fmaf(sums[i], scales[i / 4 * kMmaChannels / kSpanChannels][i / 2 % 2], acc[i]);
    pin<kParityChannels / 2>(acc);  // or the sums would stay alive beside the next ones
  }
};

// While one warpgroup promotes, the other keeps the tensor cores busy. Making them take strict
// turns loses 2% on an H100. A narrow tile has the registers to sum both parities at once.
DEVICE void multiply(Sums& acc, const Tile& tile, const Thread& me, WeightStages& weights,
                     ActivationStages& activations) {
  constexpr int kTogether = kTileChannels <= 128 ? 2 : 1;
  u32 x_scales[2];
  auto wait_for_operands = [&] {
    weights.wait_full();
    activations.wait_full();
    if constexpr (!kTmaActivations) fence_proxy_async();  // cp.async writes like an ordinary store
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ld_shared_b32(x_scales + half, scales_of(activations, 0) + 4 * token_of(me, half));
  };

  wait_for_operands();
#pragma unroll 1
  for (int left = tile.k_end - tile.k_begin; left > 0; --left) {
    const u32 w = weights.data(), x = activations.data() + me.warp / 4 * 64 * kBoxRowBytes;
    const u32 weights_empty = weights.empty(), activations_empty = activations.empty();
    weights.advance();
    activations.advance();
#pragma unroll
    for (int first = 0; first < 2; first += kTogether) {
      Group groups[kTogether];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kTogether; ++i) groups[i].multiply(first + i, x, w);
      wgmma_commit_group();

      // All of this runs under the wgmma. HAZARD: this stage's scales must have been used before it
      // is released, as in sm90.cuh.
      const bool is_last = first + kTogether == 2;
#pragma unroll
      for (int i = 0; i < kTogether; ++i) groups[i].read_scales(first + i, w, x_scales);
      if (is_last && left > 1) wait_for_operands();

      wgmma_wait_group<0>();
      if (is_last) mbarrier_arrive(weights_empty), mbarrier_arrive(activations_empty);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) groups[i].promote(acc[first + i]);
    }
  }
}

// A warpgroup whose tokens all lie past the tile's end only keeps its place in the stages.
DEVICE void skip(const Tile& tile, WeightStages& weights, ActivationStages& activations) {
#pragma unroll 1
  for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile) {
    weights.wait_full();
    activations.wait_full();
    mbarrier_arrive(weights.empty());
    mbarrier_arrive(activations.empty());
    weights.advance();
    activations.advance();
  }
}

// ---- After the main loop ------------------------------------------------------------------------

// What `Reducer` in reduce.cuh is for the other kernels.
template <class Epilogue>
class TransposedReducer {
  const Problem& problem;
  const Tile& tile;
  const Thread& me;
  float row_scale = 0;  // lane `2 * span + parity` holds that one's
  Epilogue epilogue;

 public:
  DEVICE TransposedReducer(const Problem& problem, const Tile& tile, const Thread& me)
      : problem(problem), tile(tile), me(me), epilogue(problem, tile) {
    const int channel = me.lane / 2 * kSpanChannels + me.lane % 2;
    if (tile.expert != kNoExpert && channel < tile.m16_tiles * kMmaChannels)
      ld_global(row_scale,
                tile.of_expert(problem, problem.row_scales) + tile.first_channel() + channel);
    griddepcontrol_wait();
    epilogue.begin_tile();
  }

  DEVICE void reduce_and_store(Sums& acc, const TensorMap& y_map) {
    // One partial sum carries the bias.
    if (problem.bias && tile.expert != kNoExpert && split_rank() == 0) finish<true>(acc);
    else finish<false>(acc);

    if constexpr (kTmaStores) {
      typename Epilogue::template Staging<64, kSpans> staging;
      for_each_own(acc, [&](int half, int m16, float4 sums) {
        const int n8 = me.warp % 4 * 2 + half, channel = m16 % 4 * kMmaChannels + me.lane % 4 * 4;
        staging.write(staging.at(m16 / 4, n8, me.lane / 4, channel), sums);
      });
      staging.store(y_map, tile.first_token + me.warp / 4 * 64, tile.first_channel());
    } else if constexpr (kDirectStores) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        epilogue.store_token(token_of(me, half), [&](int m16) { return vector(acc, half, m16); });
    } else {
      store_via_shared(problem, tile, epilogue, [&](int first_token) {
        if (16 * me.warp / kChunkTokens * kChunkTokens != first_token) return;
        const u32 corner = partial_at(0, token_of(me, 0) - first_token, me.lane % 4 * 4);
        for_each_own(acc, [&](int half, int m16, float4 sums) {
          st_shared_f32x4(corner + 8 * half * kSumsRowBytes + m16 * 4 * kMmaChannels, sums);
        });
      });
    }
  }

 private:
  // Applies the row scales, and adds the bias.
  template <bool kAddsBias>
  DEVICE void finish(Sums& acc) const {
    Bias::Bits biases[kTileChannels / 32] = {};  // the lanes hold them in turn
#pragma unroll
    for (int i = 0; i < kAddsBias * kTileChannels / 32; ++i)
      if (const u32 at = tile.first_channel() + 32 * i + me.lane; at < problem.n)
        ld_global(biases[i], problem.bias + i64(tile.expert) * problem.n + at);

#pragma unroll
    for (int channel = 0; channel < kTileChannels; channel += kMmaChannels)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int holder = channel % 32 + me.lane % 4 * 4 + i;
        const float bias = Bias::widen(biases[channel / 32]);
        const float addend = kAddsBias ? __shfl_sync(~0u, bias, holder) : 0;
        const float scale = __shfl_sync(~0u, row_scale, channel / kSpanChannels * 2 + i % 2);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float& sum = acc[i % 2][channel / 4 + 2 * half + i / 2];
          sum = fmaf(sum, scale, addend);
        }
      }
  }

  static DEVICE float4 vector(const Sums& acc, int half, int m16) {
    const int i = 4 * m16 + 2 * half;
    return {acc[0][i], acc[1][i], acc[0][i + 1], acc[1][i + 1]};
  }

  // Calls `take(half, m16, vector)` for all of this thread's sums.
  template <class Take>
  static DEVICE void for_each_own(const Sums& acc, Take take) {
#pragma unroll
    for (int i = 0; i < 2 * kM16Tiles; ++i) take(i % 2, i / 2, vector(acc, i % 2, i / 2));
  }
};

// ---- The kernel ---------------------------------------------------------------------------------

DEVICE void run_math_warp(const Parameters& parameters, const Thread& me) {
  wait_for_setup();
  WeightStages weights;
  ActivationStages activations;
  for (Scheduler scheduler(parameters.problem); scheduler.has_tile(); scheduler.advance()) {
    Tile tile = scheduler.tile();
    TransposedReducer<Epilogue> reducer(parameters.problem, tile, me);
    Sums acc = {};
    const bool has_work = me.warp / 4 * 64 < tile.tokens && tile.k_begin < tile.k_end;
    if (has_work) multiply(acc, tile, me, weights, activations);
    else skip(tile, weights, activations);
    // These kernels have no register to keep the tile's place in, so they work it out again.
    if constexpr (kTileChannels == 256 && !kPersistent && !kTmaStores) {
      asm volatile("" ::: "memory");
      tile = Scheduler(parameters.problem).tile();
    }
    reducer.reduce_and_store(acc, parameters.y_map);
  }
  if constexpr (kTmaStores) cp_async_bulk_wait_group();
}

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy) CLUSTER_DIMS
    packmul_wgmma_transposed(const __grid_constant__ Parameters parameters) {
  const Thread me;
  if (me.warp < kMathWarps) {
    if constexpr (kMathRegisters) setmaxnreg_inc<kMathRegisters>();
    run_math_warp(parameters, me);
  } else {
    if constexpr (kMathRegisters) setmaxnreg_dec<kOtherRegisters>();
    const int loader = me.warp - kMathWarps;
    if (loader == 0)
      load_weights(parameters.problem, me.lane);
    else if (loader <= kActivationWarps)
      load_activations<Epilogue>(parameters, (loader - 1) % kActivationWarps, me.lane);
  }
}

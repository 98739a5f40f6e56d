// From the accumulators of any pipeline to y: reduce, then run the epilogue.
//
// Sums pass through shared memory, a chunk of tokens at a time, as [part][token][channel]. That one
// trip adds up the parts of a block and the blocks of a cluster, always in the same order, and it
// turns MMA fragments into runs of adjacent channels that the epilogue can store coalesced.
//
// A block with a single tile stages all of it over its drained rings. A persistent block is already
// loading its next tile, so it has a small area of its own.
//
// Where nothing has to be added up, fragments may skip that trip (kDirect).
#pragma once
#include EPILOGUE  // epilogue.cuh, fused.cuh for a traced function, or all_reduce_send.cuh
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "gemm/ring.cuh"
#include "gemm/schedule.cuh"

// With rows 16 bytes past a multiple of 64, a half-warp's fragments fall in 32 different banks.
static_assert(kStagingRowBytes == 4 * kTileChannels + 16);
static_assert(kSplit == 1 || kChunkTokens == kTileTokens, "a cluster meets only once");
constexpr u32 kStagingPartBytes = kChunkTokens * kStagingRowBytes;

// It cannot go into the factors, which may lie at the very top of fp32's range.
constexpr float kLift = Decoder::kRebias;

class Finisher {
  static constexpr bool kEarlyScales = kTileTokens <= 64;  // longer tiles lack the registers

  const Problem& problem;
  const Tile& tile;
  const Thread& me;
  float2 factors[kWarpStrips] = {};
  Bias::Bits biases[kWarpStrips][2] = {};
  float x_scales[ceil_div(kTileTokens, 32)] = {};  // the lanes hold them in turn
  Epilogue epilogue;

 public:
  // Requests the factors, biases and scales that this thread needs, so that they arrive under cover
  // of the main loop. Also waits for the previous kernel, as must be done before y is written.
  DEVICE Finisher(const Problem& problem, const Tile& tile, const Thread& me)
      : problem(problem), tile(tile), me(me), epilogue(problem, tile) {
    const bool has_expert = tile.expert != kNoExpert;
    const u32 channel = (tile.strip + me.strip) * kMmaChannels + me.lane / 4 * 2;
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s)
      if (has_expert && me.strip + s < tile.strips)
        ld_global(factors[s], tile.own(problem, problem.factors) + channel + s * kMmaChannels);

    griddepcontrol_wait();
    epilogue.open();
    if (!has_expert) return;
    if constexpr (kEarlyScales) load_x_scales();
    if (!problem.bias || me.part != 0 || split_rank() != 0) return;  // one partial sum carries it
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (const u32 at = channel + s * kMmaChannels + i; at < problem.n)
          ld_global(biases[s][i], problem.bias + i64(tile.expert) * problem.n + at);
  }

  // If the sums lie elsewhere, `fetch(s, token)` precedes the use of each octet of each strip.
  template <class... Fetch>
  DEVICE void finish(const Accumulators& acc, Fetch... fetch) {
    if constexpr (!kEarlyScales) load_x_scales();
    if constexpr (kDirect && Epilogue::kStoresPairs) store_directly(acc, epilogue);
    else if constexpr (kDirect) exchange_and_drain(acc);
    else stage_and_drain(acc, fetch...);
  }

 private:
  DEVICE void load_x_scales() {
#pragma unroll
    for (int token = 0; token < kTileTokens; token += 32)
      if (kTokenScales && token + me.lane < tile.tokens && tile.expert != kNoExpert) {
        const i64 at = tile.source(problem, token + me.lane) * problem.x_scales.token_step;
        ld_global(x_scales[token / 32], problem.x_scales.data + at);
      }
  }

  // The finished sums of this thread's two channels, for the `i`-th of its two tokens in an octet.
  DEVICE float2 finished(const Accumulators& acc, int s, int octet, int i) const {
    float lift = kLift;
    if constexpr (kTokenScales)
      lift *= __shfl_sync(~0u, x_scales[octet / 4], octet % 4 * 8 + me.lane % 4 * 2 + i);
    const float* sums = acc[s] + 4 * octet + i;
    return {fmaf(sums[0] * lift, factors[s].x, Bias::widen(biases[s][0])),
            fmaf(sums[2] * lift, factors[s].y, Bias::widen(biases[s][1]))};
  }

  template <class Plain>
  DEVICE void store_directly(const Accumulators& acc, const Plain& plain) const {
    const int token = me.lane % 4 * 2;
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      auto cursor = plain.seek(token, (me.strip + s) * kMmaChannels + me.lane / 4 * 2);
#pragma unroll
      for (int octet = 0; octet < kTokenOctets; ++octet) {
        if (octet % 2 == 0 && octet > 0 && 8 * octet >= tile.tokens) break;
        plain.store_octet(cursor, finished(acc, s, octet, 0), finished(acc, s, octet, 1));
      }
    }
  }

  // Lanes 4 apart hold adjacent pairs of channels, for the same two tokens. They trade, so that
  // each has a run of four channels for one token.
  DEVICE void exchange_and_drain(const Accumulators& acc) {
    const bool second = me.lane & 4;
    epilogue.prepare();
#pragma unroll
    for (int token = 0; token < kTileTokens; token += kChunkTokens) {
      if (token > 0 && token >= tile.tokens) break;
      epilogue.drain(token, [&](int round, int, int) {
        const int octet = token / 8 + round;
        const float2 a = finished(acc, 0, octet, 0), b = finished(acc, 0, octet, 1);
        const float x = __shfl_xor_sync(~0u, second ? a.x : b.x, 4);
        const float y = __shfl_xor_sync(~0u, second ? a.y : b.y, 4);
        return second ? float4{x, y, b.x, b.y} : float4{a.x, a.y, x, y};
      });
    }
  }

  template <class... Fetch>
  DEVICE void stage_and_drain(const Accumulators& acc, Fetch... fetch) {
    epilogue.prepare();
#pragma unroll
    for (int token = 0; token < kTileTokens; token += kChunkTokens) {
      if (token > 0 && token >= tile.tokens) break;
      sync_math_warps();  // nobody still reads the rings, or the previous chunk
      stage(acc, token, fetch...);
      if constexpr (kSplit == 1) {
        sync_math_warps();
      } else {
        fence_release_shared_to_cluster();
        barrier_cluster_arrive();
        barrier_cluster_wait();
      }
      epilogue.drain(token, [](int, int token, int channel) { return sum_staged(token, channel); });
    }
    epilogue.close();
    if constexpr (kSplit > 1) {  // a block must outlive the reads of its shared memory
      barrier_cluster_arrive();
      barrier_cluster_wait();
    }
  }

  static DEVICE u32 staged_at(int part, int token, int channel) {
    return shared_base() + kStagingOffset + part * kStagingPartBytes + token * kStagingRowBytes +
           4 * channel;
  }

  template <class... Fetch>
  DEVICE void stage(const Accumulators& acc, int first_token, Fetch... fetch) const {
    const int token = me.lane % 4 * 2;
    const u32 corner = staged_at(me.part, token, me.strip * kMmaChannels + me.lane / 4 * 2);
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s)
#pragma unroll
      for (int octet = 0; octet < kChunkTokens / 8; ++octet) {
        (fetch(s, first_token + 8 * octet), ...);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          st_shared_f32x2(corner + (8 * octet + i) * kStagingRowBytes + s * 4 * kMmaChannels,
                          finished(acc, s, first_token / 8 + octet, i));
      }
  }

  static DEVICE float4 sum_staged(int token, int channel) {
    float4 sum;
#pragma unroll
    for (int i = 0; i < kSplit * kParts; ++i) {
      const u32 at = staged_at(i % kParts, token, channel);
      float4 term;
      if constexpr (kSplit == 1) term = ld_shared_f32x4(at);
      else term = ld_shared_cluster_f32x4(mapa(at, i / kParts));
      sum = i == 0 ? term : float4{sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    return sum;
  }
};

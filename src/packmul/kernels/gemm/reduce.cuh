// The reduction across K: from the sums of an MMA to the finished sums that an epilogue takes.
//
//   level             what is added                           where
//   groups of K       their sums times their scales           in a thread's registers (`promote`)
//   kParts parts      the accumulators of sets of math warps  in the CTA's shared memory
//   kSplit CTAs       the same, across a cluster              in distributed shared memory
//                     or, with WORKSPACE, across any CTAs     in global memory (workspace.cuh)
//
// The order is always the same, and no float is added atomically, so a call's bits repeat.
//
// The last two levels are one trip through shared memory, a chunk of tokens at a time, as
// [part][token][channel]. That trip also turns MMA fragments into vectors of adjacent channels,
// which can be stored coalesced. A CTA with a single tile writes all of it over its stages, which
// it needs no more. A persistent CTA is already loading its next tile, so it has a small area of
// its own. Where nothing has to be added, fragments may skip the trip (kDirectStores), or be
// rounded at once and left to TMA (kTmaStores).
//
// Only this file knows how the partial sums meet, and which thread of which CTA then stores which
// token. Epilogues ask it, so they work with every way to split K.
#pragma once
#include "gemm/scheduler.cuh"
#include "ptx/memory.cuh"

// ---- Groups of K --------------------------------------------------------------------------------

// With kScaleSums, each group of K is summed from zero, and this scales those sums for kTokens
// tokens into the accumulators of an m16 tile. That holds for any scale at all, and it is the only
// exact way with 8-bit operands. It also keeps FP8 sums, which the tensor cores hold to fewer bits
// than fp32, from growing past one k-tile. `x_scales` is the address of the first token's scale for
// this k-tile, if x has such scales.
template <int kTokens>
DEVICE void promote(float* acc, const MmaSum* sums, const Decoder& decoder, int step,
                    u32 x_scales) {
  const float scales[] = {decoder.scale(step, 0), decoder.scale(step, 1)};
#pragma unroll
  for (int n8 = 0; n8 < kTokens / 8; ++n8) {
    u32 pair[2];
    if constexpr (kScaleWords > 0) ld_shared_b64(pair, x_scales + 32 * n8 + threadIdx.x % 4 * 8);
#pragma unroll
    for (int i = 4 * n8; i < 4 * n8 + 4; ++i) {
      const float scale = scales[i % 4 / 2];
      acc[i] = fmaf(float(sums[i]), kScaleWords ? scale * F32::widen(pair[i % 2]) : scale, acc[i]);
    }
  }
}

// ---- Who stores what ----------------------------------------------------------------------------

// The tokens of a tile that this CTA stores. The CTAs of a cluster take them in turn.
struct OwnTokens {
  static DEVICE int rank() { return blockIdx.x % kClusterSplit; }

  // The `i`-th of them, counted from the start of the tile or of a chunk.
  static DEVICE int at(auto i) { return i * kClusterSplit + rank(); }

  // The most that there are among so many tokens, and the tokens that so many of them span.
  static DEVICE constexpr int among(int tokens) { return ceil_div(tokens, kClusterSplit); }
  static DEVICE constexpr int span(int own) { return own * kClusterSplit; }

  // Numbers all the sets of tokens that CTAs store, for results that reduce over tokens.
  static DEVICE int set_index(const Tile& tile) { return tile.m_tile * kClusterSplit + rank(); }
};

// The math threads take a chunk's vectors in rounds. If they cover whole tokens, a thread keeps its
// channels for all of the tile, and this tells which they are.
template <int kChannels>
struct Rounds {
  static constexpr int kRowVectors = kTileChannels / kChannels;
  static constexpr int kTokens = OwnTokens::span(kMathThreads / kRowVectors);  // of a round

  // Of this thread's vector in the first round. With kDirectStores it follows from the fragments.
  static DEVICE int token() {
    if constexpr (kDirectStores) return threadIdx.x % 4 * 2 + threadIdx.x / 4 % 2;
    return OwnTokens::at(threadIdx.x / kRowVectors);
  }
  static DEVICE int channel() {
    return (kDirectStores ? threadIdx.x / 8 : threadIdx.x % kRowVectors) * kChannels;
  }
};

// For any number of threads: calls `store(token, channel, vector)` for each of this thread's
// vectors of four that begins inside y, with a token of the tile and a channel of y. `first_token`
// and `sums` are as `Epilogue::store` got them.
template <class Sums, class Store>
DEVICE void for_each_vector(const Problem& problem, const Tile& tile, int first_token, Sums sums,
                            Store store) {
  constexpr int kRowVectors = kTileChannels / 4;
  constexpr int kRounds = ceil_div(OwnTokens::among(kChunkTokens) * kRowVectors, kMathThreads);
  constexpr bool kWhole = OwnTokens::span(kRounds * kMathThreads) == kChunkTokens * kRowVectors;
  auto token_of = [](int round) -> int {
    if constexpr (kMathThreads % kRowVectors == 0)  // the same, without arithmetic in each round
      return OwnTokens::at(round * (kMathThreads / kRowVectors) + threadIdx.x / kRowVectors);
    return OwnTokens::at((round * kMathThreads + threadIdx.x) / kRowVectors);
  };
  auto channel_of = [](int round) -> int {
    return (round * kMathThreads % kRowVectors + threadIdx.x) % kRowVectors * 4;
  };

  // All loads go first, so that their latencies overlap.
  float4 vectors[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    if (kWhole || token_of(round) < kChunkTokens)
      vectors[round] = sums(round, token_of(round), channel_of(round));

#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = first_token + token_of(round);
    const u32 channel = tile.first_channel() + channel_of(round);
    const bool inside = token < tile.tokens && channel < problem.n;
    const bool in_chunk = kWhole || token_of(round) < kChunkTokens;
    if (inside && in_chunk) store(token, channel, vectors[round]);
  }
}

// ---- Parts and CTAs -----------------------------------------------------------------------------

// With rows 16 bytes past a multiple of 64, a half-warp's fragments fall in 32 different banks. So
// do the vectors of a quarter-warp in sm90_transposed.cuh, if they are 64 past a multiple of 128.
static_assert(kSumsRowBytes == 4 * kTileChannels + (kTransposed ? 64 : 16));
static_assert(kSplit == 1 || kChunkTokens == kTileTokens, "CTAs meet only once");
static_assert(!(kDirectStores || kTmaStores) || kParts * kSplit == 1);

DEVICE u32 partial_at(int part, int token, int channel) {
  constexpr u32 kChunkBytes = kChunkTokens * kSumsRowBytes;
  return shared_base() + kSumsOffset + part * kChunkBytes + token * kSumsRowBytes + 4 * channel;
}

DEVICE float4 add_partials(int token, int channel) {
  float4 sum;
#pragma unroll
  for (int i = 0; i < kClusterSplit * kParts; ++i) {
    const u32 at = partial_at(i % kParts, token, channel);
    float4 term;
    if constexpr (kClusterSplit == 1) term = ld_shared_f32x4(at);
    else term = ld_shared_cluster_f32x4(mapa(at, i / kParts));
    sum = i == 0 ? term : float4{sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }
  return sum;
}

// `write_partials(first_token)` puts this thread's sums for a chunk at `partial_at`.
#if WORKSPACE
#include "gemm/workspace.cuh"
#else
template <class Epilogue, class Write>
DEVICE void store_via_shared(const Problem&, const Tile& tile, Epilogue& epilogue,
                             Write write_partials) {
  epilogue.begin_stores();
#pragma unroll
  for (int token = 0; token < kTileTokens; token += kChunkTokens) {
    if (token > 0 && token >= tile.tokens) break;
    sync_math_warps();  // nobody still reads the stages, or the previous chunk
    write_partials(token);
    if constexpr (kSplit == 1) {
      sync_math_warps();
    } else {
      fence_release_shared_to_cluster();
      barrier_cluster_arrive();
      barrier_cluster_wait();
    }
    epilogue.store(token, [](int, int row, int channel) { return add_partials(row, channel); });
  }
  epilogue.end_tile();
  if constexpr (kSplit > 1) {  // a CTA must outlive the reads of its shared memory
    barrier_cluster_arrive();
    barrier_cluster_wait();
  }
}
#endif

// Each math thread makes one for each tile, before its main loop, and hands it the accumulators
// afterwards. It applies the scales of rows and tokens, adds the bias and the other partial sums,
// and runs the epilogue.
template <class Epilogue>
class Reducer {
  static constexpr bool kEarlyScales = kTileTokens <= 64;  // longer tiles lack the registers

  const Problem& problem;
  const Tile& tile;
  const Thread& me;
  float2 row_scales[kWarpM16Tiles] = {};
  Bias::Bits biases[kWarpM16Tiles][2] = {};
  float token_scales[ceil_div(kTileTokens, 32)] = {};  // the lanes hold them in turn
  Epilogue epilogue;

 public:
  // Requests the scales and biases that this thread needs, so that they arrive under cover of the
  // main loop. Also waits for the previous kernel, as PDL requires before y is written.
  DEVICE Reducer(const Problem& problem, const Tile& tile, const Thread& me)
      : problem(problem), tile(tile), me(me), epilogue(problem, tile) {
    const bool has_expert = tile.expert != kNoExpert;
    const u32 channel = (tile.first_m16 + me.first_m16) * kMmaChannels + me.lane / 4 * 2;
#pragma unroll
    for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
      if constexpr (BACKWARD)  // they belong to K
        row_scales[m16] = {1, 1};
      else if (has_expert && me.first_m16 + m16 < tile.m16_tiles)
        ld_global(row_scales[m16],
                  tile.of_expert(problem, problem.row_scales) + channel + m16 * kMmaChannels);

    griddepcontrol_wait();
    epilogue.begin_tile();
    if (!has_expert) return;
    if constexpr (kTmaStores) copy_token_scales();
    else if constexpr (kEarlyScales) load_token_scales();
    if (!problem.bias || me.part != 0 || split_rank() != 0) return;  // one partial sum carries it
#pragma unroll
    for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (const u32 at = channel + m16 * kMmaChannels + i; at < problem.n)
          ld_global(biases[m16][i], problem.bias + i64(tile.expert) * problem.n + at);
  }

  // If the sums are not yet in `acc`, `fetch(m16, token)` is called before each n8 tile is used.
  template <class... Fetch>
  DEVICE void reduce_and_store(const Accumulators& acc, Fetch... fetch) {
    if constexpr (!kEarlyScales) load_token_scales();
    if constexpr (!kDirectStores)
      store_via_shared(problem, tile, epilogue,
                       [&](int token) { write_partials(acc, token, fetch...); });
    else if constexpr (Epilogue::kStoresFragments) store_fragments(acc);
    else store_via_shuffles(acc);
  }

  // Takes the place of that with kTmaStores. A warpgroup has 64 channels, and all tokens.
  DEVICE void store_by_tma(const Accumulators& acc, const TensorMap& y_map) {
    if constexpr (kTokenScales) cp_async_wait_all();
    typename Epilogue::template Staging<kTileTokens, 1> staging;
    const int token = me.lane % 4 * 2, channel = me.warp % 4 * kMmaChannels + me.lane / 4 * 2;
    constexpr int kBatch = 8;  // of loads, so that their latencies overlap
    u32 scales[kBatch][2];
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; ++n8) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (kTokenScales && n8 % kBatch == 0 && n8 + i < kN8Tiles)
          ld_shared_b64(scales[i], token_scale_at(token) + 4 * 8 * (n8 + i));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale = kTokenScales ? F32::widen(scales[n8 % kBatch][i]) : 1;
        staging.write(staging.at(0, n8, token + i, channel), scaled(acc, 0, n8, i, scale));
      }
    }
    staging.store(y_map, tile.first_token, tile.first_channel() + me.warp / 4 * 64);
  }

 private:
  DEVICE void load_token_scales() {
#pragma unroll
    for (int token = 0; token < kTileTokens; token += 32)
      if (kTokenScales && token + me.lane < tile.tokens && tile.expert != kNoExpert) {
        const int row = tile.source(problem, token + me.lane);
        ld_global(token_scales[token / 32], problem.x_scales.at(row, problem.x_scales.data));
      }
  }

  // With kTmaStores a warpgroup meets before and after its stores anyway. So it can keep a copy of
  // the tokens' scales in shared memory, which arrives under the main loop and takes no registers.
  static DEVICE u32 token_scale_at(int token) {
    return shared_base() + kEpilogueOffset + 4 * (threadIdx.x / 128 * kTileTokens + token);
  }
  DEVICE void copy_token_scales() const {
    const InputScales& scales = problem.x_scales;
#pragma unroll
    for (int first = 0; first < kTokenScales * kTileTokens; first += 128) {
      const int token = first + threadIdx.x % 128;
      cp_async_b32_if(token < tile.tokens, token_scale_at(token),
                      scales.at(tile.first_token + token, scales.data));
    }
  }

  // The scaled sums of this thread's two channels, for the `i`-th of its two tokens in an n8 tile.
  // kRebias cannot be folded into the row scales, which may lie at the very top of fp32's range.
  DEVICE float2 scaled(const Accumulators& acc, int m16, int n8, int i) const {
    const int holder = n8 % 4 * 8 + me.lane % 4 * 2 + i;
    const float scale = kTokenScales ? __shfl_sync(~0u, token_scales[n8 / 4], holder) : 1;
    return scaled(acc, m16, n8, i, scale);
  }
  DEVICE float2 scaled(const Accumulators& acc, int m16, int n8, int i, float token_scale) const {
    const float scale = Decoder::kRebias * token_scale;
    const float* sums = acc[m16] + 4 * n8 + i;
    return {fmaf(sums[0] * scale, row_scales[m16].x, Bias::widen(biases[m16][0])),
            fmaf(sums[2] * scale, row_scales[m16].y, Bias::widen(biases[m16][1]))};
  }

  template <class... Fetch>
  DEVICE void write_partials(const Accumulators& acc, int first_token, Fetch... fetch) const {
    const int token = me.lane % 4 * 2;
    const u32 corner = partial_at(me.part, token, me.first_m16 * kMmaChannels + me.lane / 4 * 2);
#pragma unroll
    for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
#pragma unroll
      for (int n8 = 0; n8 < kChunkTokens / 8; ++n8) {
        (fetch(m16, first_token + 8 * n8), ...);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          st_shared_f32x2(corner + (8 * n8 + i) * kSumsRowBytes + m16 * 4 * kMmaChannels,
                          scaled(acc, m16, first_token / 8 + n8, i));
      }
  }

  // Lanes 4 apart hold adjacent pairs of channels, for the same two tokens. They trade, so that
  // each has a vector of four channels for one token.
  DEVICE void store_via_shuffles(const Accumulators& acc) {
    const bool second = me.lane & 4;
    epilogue.begin_stores();
#pragma unroll
    for (int token = 0; token < kTileTokens; token += kChunkTokens) {
      if (token > 0 && token >= tile.tokens) break;
      epilogue.store(token, [&](int round, int, int) {
        const int n8 = token / 8 + round;
        const float2 a = scaled(acc, 0, n8, 0), b = scaled(acc, 0, n8, 1);
        const float x = __shfl_xor_sync(~0u, second ? a.x : b.x, 4);
        const float y = __shfl_xor_sync(~0u, second ? a.y : b.y, 4);
        return second ? float4{x, y, b.x, b.y} : float4{a.x, a.y, x, y};
      });
    }
  }

  DEVICE void store_fragments(const Accumulators& acc) const {
    const int token = me.lane % 4 * 2;
#pragma unroll
    for (int m16 = 0; m16 < kWarpM16Tiles; ++m16) {
      auto cursor = epilogue.seek(token, (me.first_m16 + m16) * kMmaChannels + me.lane / 4 * 2);
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles; ++n8) {
        if (n8 % 2 == 0 && n8 > 0 && 8 * n8 >= tile.tokens) break;
        epilogue.store_fragment(cursor, scaled(acc, m16, n8, 0), scaled(acc, m16, n8, 1));
      }
    }
  }
};

// Deals a chunk of staged sums out to the math threads, which take runs of channels in turn.
#pragma once
#include "gemm/ring.cuh"
#include "gemm/schedule.cuh"

constexpr int kVectorChannels = 4;

// Calls `store(token, channel, run)` for each of this thread's runs that begins inside y, with a
// token of the tile and a channel of y. The other arguments are those of `Epilogue::drain`.
template <class Sums, class Store>
DEVICE void drain_runs(const Problem& problem, const Tile& tile, int first_token, Sums sums,
                       Store store) {
  constexpr int kRowRuns = kTileChannels / kVectorChannels;
  constexpr int kRounds = ceil_div(ceil_div(kChunkTokens, kSplit) * kRowRuns, kMathThreads);
  constexpr bool kWholeRounds = kRounds * kMathThreads * kSplit == kChunkTokens * kRowRuns;
  auto token_of = [](int round) -> int {
    if constexpr (kMathThreads % kRowRuns == 0)  // the same value, without arithmetic per round
      return (round * (kMathThreads / kRowRuns) + threadIdx.x / kRowRuns) * kSplit + split_rank();
    return (round * kMathThreads + threadIdx.x) / kRowRuns * kSplit + split_rank();
  };
  auto channel_of = [](int round) -> int {
    return (round * kMathThreads % kRowRuns + threadIdx.x) % kRowRuns * kVectorChannels;
  };

  // All loads go first, so that their latencies overlap.
  float4 runs[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    if (kWholeRounds || token_of(round) < kChunkTokens)
      runs[round] = sums(round, token_of(round), channel_of(round));

#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = first_token + token_of(round);
    const u32 channel = tile.strip * kMmaChannels + channel_of(round);
    const bool inside = token < tile.tokens && channel < problem.n;
    const bool in_chunk = kWholeRounds || token_of(round) < kChunkTokens;
    if (inside && in_chunk) store(token, channel, runs[round]);
  }
}

// What happens to finished sums: they are rounded once and stored.
#pragma once
#include "ring.cuh"
#include "schedule.cuh"

constexpr int kRunChannels = 4;

// Every math thread makes one for each tile.
class Epilogue {
  const Problem& problem;
  const Tile& tile;

 public:
  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  // The warp that loads activations calls it after each slot, with the K that was left before it.
  static constexpr bool kPrefetches = false;
  template <int kSlotK>
  static DEVICE void prefetch(const Problem&, const Tile&, u32 k_left) {}

  // Comes before the main loop, once the previous kernel has ended.
  DEVICE void open() {}

  // Comes after the main loop, before the first chunk is staged.
  DEVICE void prepare() {}

  // Takes the kChunkTokens tokens of the tile from `first_token` on. `sums(token, channel)` gives a
  // run of channels, counting from the chunk's corner. The blocks of a cluster take tokens in turn,
  // and may ask only for their own; within a block, threads take runs in turn.
  template <class Sums>
  DEVICE void drain(int first_token, Sums sums) {
    constexpr int kRowRuns = kTileChannels / kRunChannels;
    constexpr int kRounds = ceil_div(ceil_div(kChunkTokens, kSplit) * kRowRuns, kMathThreads);
    constexpr bool kWholeRounds = kRounds * kMathThreads * kSplit == kChunkTokens * kRowRuns;
    auto token_of = [](int round) -> int {
      if constexpr (kMathThreads % kRowRuns == 0)  // the same value, without arithmetic per round
        return (round * (kMathThreads / kRowRuns) + threadIdx.x / kRowRuns) * kSplit + split_rank();
      return (round * kMathThreads + threadIdx.x) / kRowRuns * kSplit + split_rank();
    };
    auto channel_of = [](int round) -> int {
      return (round * kMathThreads % kRowRuns + threadIdx.x) % kRowRuns * kRunChannels;
    };

    // All loads go first, so that their latencies overlap.
    float4 runs[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (kWholeRounds || token_of(round) < kChunkTokens)
        runs[round] = sums(token_of(round), channel_of(round));

#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = first_token + token_of(round);
      const u32 channel = tile.strip * kStripChannels + channel_of(round);
      const bool inside = token < tile.tokens && channel < problem.n;
      if (inside && (kWholeRounds || token_of(round) < kChunkTokens))
        store(tile.token + token, channel, runs[round]);
    }
  }

  // Follows the tile's last chunk.
  DEVICE void close() {}

 private:
  // At least the run's first channel is inside y.
  template <class Type = Output>
  DEVICE void store(int token, u32 channel, float4 run) const {
    typename Type::Bits* y = problem.arguments.y + token * problem.arguments.y_stride + channel;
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
};

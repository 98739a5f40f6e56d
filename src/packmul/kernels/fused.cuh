// The epilogue of a traced function: walks a tile and feeds the generated `Formula`, run by run.
//
// An operand as large as the tile is requested in three steps, so that nothing waits for it:
//
//   as the main loop ends    the loader warp draws it into the L2, a little at a time
//   before the first chunk   each thread loads its first kAheadRounds runs
//   as the sums drain        it loads the rest, into the registers that they leave
#pragma once
#include "partials.cuh"

class Epilogue {
  static constexpr int kRoundTokens = kRows * kSplit;  // the blocks of a cluster take them in turn
  static constexpr int kChunkRounds = ceil_div(kChunkTokens, kRoundTokens);
  static constexpr int kTileRounds = kTileTokens / kChunkTokens * kChunkRounds;

  static constexpr int kRoundRegisters = Formula::kRunRegisters;
  // Sixteen warps have few registers to spare, and need fewer to keep as many bytes in flight.
  static constexpr int kAheadRounds =
      ceil_div(kMathWarps > 8 ? 8 : 16, kRoundRegisters ? kRoundRegisters : 1);
  // Rounds requested for each that is done. The registers of its sums make room for a second.
  static constexpr int kPace = kRoundRegisters <= kRunChannels ? 2 : 1;

  const Problem& problem;
  const Tile& tile;
  Formula formula;
  Formula::Loads loads[kTileRounds];

 public:
  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  // All blocks reach the end of a tile together. Prefetching whole tiles at once then holds up the
  // loads of the main loop, and gains nothing (H100, M = N = K = 4096, with a bf16 residual).
  static constexpr bool kPrefetches = Formula::kPrefetches;
  template <int kSlotK>
  static DEVICE void prefetch(const Problem& problem, const Tile& tile, u32 k_left) {
    constexpr int kPieceChannels = 32;  // of 16 bits: the 64 bytes that the L2 fetches at once
    constexpr int kRowPieces = ceil_div(kTileChannels, kPieceChannels);
    constexpr int kPieces = ceil_div(kTileTokens, kSplit) * kRowPieces;
    constexpr int kPaceK = 64;  // for each of which the warp takes 32 pieces
    if constexpr (kPrefetches) {
      __syncwarp();
      const u32 steps = k_left / kPaceK;
      const int end = 32 * min(steps, ceil_div(kPieces, 32));
#pragma unroll 1
      for (int i = 32 * max(0, int(steps) - kSlotK / kPaceK) + threadIdx.x % 32; i < end; i += 32) {
        const int token = i / kRowPieces * kSplit + split_rank();
        const Place piece = in_tile(problem, tile, token, i % kRowPieces * kPieceChannels);
        if (piece.wanted) Formula::prefetch(problem.arguments, piece);
      }
    }
  }

  DEVICE void open() {
    formula.open(problem.arguments, place(0));
    load_rounds(0, kAheadRounds);
  }

  template <class Sums>
  DEVICE void drain(int first_token, Sums sums) {
    // All sums are requested first, so that their latencies overlap.
    Run<kRunChannels> runs[kChunkRounds] = {};
#pragma unroll
    for (int round = 0; round < kChunkRounds; ++round)
#pragma unroll
      for (int i = 0; i < kRunChannels; i += 4)
        if (in_chunk(round)) {
          const float4 four = sums(round * kRoundTokens + own_token(), own_channel() + i);
          float* values = runs[round].values + i;
          values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
        }

#pragma unroll
    for (int i = 0; i < kChunkRounds; ++i) {
      const int round = first_token / kChunkTokens * kChunkRounds + i;
      formula.apply(problem.arguments, problem.m, place(round), runs[i], loads[round]);
      load_rounds(kAheadRounds + kPace * round, kPace);
    }
  }

  DEVICE void close() {
    Place slot = in_tile(problem, tile, 0, own_channel());
    slot.token = tile.token / kTileTokens * kSplit + split_rank();
    slot.wanted &= threadIdx.x < kRowRuns;
    formula.close(problem.arguments, slot);
  }

 private:
  // Of this thread's run in a tile's first round.
  static DEVICE int own_token() { return threadIdx.x / kRowRuns * kSplit + split_rank(); }
  static DEVICE int own_channel() { return threadIdx.x % kRowRuns * kRunChannels; }

  static DEVICE bool in_chunk(int round) {
    const int left = kChunkTokens - round % kChunkRounds * kRoundTokens;
    return left >= kRoundTokens || own_token() < left;
  }

  // Rounds count on through the tile's chunks.
  static DEVICE int tokens_before(int round) {
    return round / kChunkRounds * kChunkTokens + round % kChunkRounds * kRoundTokens;
  }

  // Counts from the tile's corner.
  static DEVICE Place in_tile(const Problem& problem, const Tile& tile, int token, int channel) {
    const u32 first = u32(tile.strip * kStripChannels) + channel, n = problem.n;
    return {tile.token + token, first, n, first < n && token < tile.tokens};
  }

  DEVICE Place place(int round) const {
    Place run = in_tile(problem, tile, own_token() + tokens_before(round), own_channel());
    // The same test, arranged to leave one comparison for each round.
    const int tokens = run.channel < run.n ? tile.tokens - own_token() : 0;
    run.wanted = tokens_before(round) < tokens && in_chunk(round);
    run.stride = tokens_before(round + 1) - tokens_before(round);
    return run;
  }

  DEVICE void load_rounds(int first, int count) {
#pragma unroll
    for (int round = first; round < first + count; ++round)
      if (round < kTileRounds) formula.load(problem.arguments, place(round), loads[round]);
  }
};

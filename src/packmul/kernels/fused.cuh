// The epilogue of a traced function: walks a tile and feeds the generated `Formula`, run by run.
//
// Nothing may wait for an operand, so each is requested well before its use:
//
//   when                      a small tile                a large one
//   before the main loop      loads all into registers    prefetches all into the L2
//   after it                                              loads the first kAheadRounds
//   as the sums drain                                     loads the rest, into their registers
#pragma once
#include "partials.cuh"

class Epilogue {
  static constexpr int kRoundTokens = kRows * kSplit;  // the blocks of a cluster take them in turn
  static constexpr int kChunkRounds = ceil_div(kChunkTokens, kRoundTokens);
  static constexpr int kTileRounds = kTileTokens / kChunkTokens * kChunkRounds;

  static constexpr int kRoundRegisters = Formula::kRunRegisters;
  static constexpr bool kSmall =
      !kPersistent && Formula::kTileRegisters + kTileRounds * kRoundRegisters <= kEarlyRegisters;
  // Sixteen warps have few registers to spare, and need fewer to keep as many bytes in flight.
  static constexpr int kAheadRounds =
      kSmall || !kRoundRegisters
          ? kTileRounds
          : ceil_div(kMathWarps > 8 ? kAheadRegisters / 2 : kAheadRegisters, kRoundRegisters);
  // Rounds requested for each that is done. The registers of its sums make room for a second.
  static constexpr int kPace = kRoundRegisters <= kRunChannels ? 2 : 1;

  const Problem& problem;
  const Tile& tile;
  Formula formula;
  Formula::Loads loads[kTileRounds];

 public:
  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  DEVICE void open() {
    if constexpr (kSmall) load_first();
    else if constexpr (Formula::kPrefetches) prefetch();
  }

  DEVICE void prepare() {
    if constexpr (!kSmall) load_first();
    formula.open(problem.arguments, place(0));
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
    Place slot = corner(0, own_channel());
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
  DEVICE Place corner(int token, int channel) const {
    const u32 first = u32(tile.strip * kStripChannels) + channel, n = problem.n;
    return {tile.token + token, first, n, first < n && token < tile.tokens};
  }

  DEVICE Place place(int round) const {
    Place run = corner(own_token() + tokens_before(round), own_channel());
    // The same test, arranged to leave one comparison for each round.
    const int tokens = run.channel < run.n ? tile.tokens - own_token() : 0;
    run.wanted = tokens_before(round) < tokens && in_chunk(round);
    run.stride = tokens_before(round + 1) - tokens_before(round);
    return run;
  }

  DEVICE void load_first() {
    formula.open_loads(problem.arguments, place(0));
    load_rounds(0, kAheadRounds);
  }

  DEVICE void load_rounds(int first, int count) {
#pragma unroll
    for (int round = first; round < first + count; ++round)
      if (round < kTileRounds) formula.load(problem.arguments, place(round), loads[round]);
  }

  DEVICE void prefetch() const {
    constexpr int kPieceChannels = 32;  // of 16 bits: the 64 bytes that the L2 fetches at once
    constexpr int kRowPieces = ceil_div(kTileChannels, kPieceChannels);
#pragma unroll 1
    for (int i = threadIdx.x; i < ceil_div(kTileTokens, kSplit) * kRowPieces; i += kMathThreads) {
      const Place piece =
          corner(i / kRowPieces * kSplit + split_rank(), i % kRowPieces * kPieceChannels);
      if (piece.wanted) Formula::prefetch(problem.arguments, piece);
    }
  }
};

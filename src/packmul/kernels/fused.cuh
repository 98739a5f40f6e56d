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
  static constexpr int kChunkRounds = ceil_div(kChunkTokens, kRows * kSplit);
  static constexpr int kTileRounds = kTileTokens / kChunkTokens * kChunkRounds;
  static constexpr int kRoundRegisters = Formula::kRunRegisters;
  static constexpr bool kSmall =
      !kPersistent && Formula::kTileRegisters + kTileRounds * kRoundRegisters <= kEarlyRegisters;
  static constexpr int kAheadRounds =
      kSmall || !kRoundRegisters ? kTileRounds : ceil_div(kAheadRegisters, kRoundRegisters);

  const Problem& problem;
  const Tile& tile;
  Formula formula;
  Formula::TileLoads tile_loads;
  Formula::RunLoads run_loads[kTileRounds];

 public:
  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  DEVICE void open() {
    if constexpr (kSmall) load_first();
    else prefetch();
  }

  DEVICE void prepare() {
    if constexpr (!kSmall) load_first();
  }

  template <class Sums>
  DEVICE void drain(int first_token, Sums sums) {
    Run<kRunChannels> runs[kChunkRounds] = {};
#pragma unroll
    for (int round = 0; round < kChunkRounds; ++round)
#pragma unroll
      for (int i = 0; i < kRunChannels; i += 4)
        if (in_chunk(round)) {
          const float4 four = sums(token_of(round), channel() + i);
          float* values = runs[round].values + i;
          values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
        }

#pragma unroll
    for (int i = 0; i < kChunkRounds; ++i) {
      const int round = first_token / kChunkTokens * kChunkRounds + i;
      formula.apply(problem.arguments, problem.m, place(round), runs[i], tile_loads,
                    run_loads[round]);
      load_rounds(kAheadRounds + kPace * round, kPace);
    }
  }

  DEVICE void close() {
    const int slot = tile.token / kTileTokens * kSplit + split_rank();
    formula.close(problem.arguments, place_at(0, channel(), threadIdx.x < kRowRuns), slot);
  }

 private:
  // Rounds requested for each that is done. Its sums' registers make room for a second.
  static constexpr int kPace = kRoundRegisters <= kRunChannels ? 2 : 1;

  static DEVICE int channel() { return threadIdx.x % kRowRuns * kRunChannels; }

  // Within a chunk. The blocks of a cluster take tokens in turn.
  static DEVICE int token_of(int round) {
    return (round * kRows + threadIdx.x / kRowRuns) * kSplit + split_rank();
  }
  static DEVICE bool in_chunk(int round) {
    return (round + 1) * kRows * kSplit <= kChunkTokens || token_of(round) < kChunkTokens;
  }

  DEVICE Place place_at(int token, int channel, bool wanted) const {
    return {.token = tile.token + token,
            .channel = u32(tile.strip * kStripChannels) + channel,
            .n = u32(problem.n),
            .wanted = wanted && token < tile.tokens};
  }

  // Rounds count on through the tile's chunks.
  DEVICE Place place(int round) const {
    const int within = round % kChunkRounds;
    return place_at(round / kChunkRounds * kChunkTokens + token_of(within), channel(),
                    in_chunk(within));
  }

  DEVICE void load_first() {
    tile_loads.load(problem.arguments, place_at(0, channel(), true));
    load_rounds(0, kAheadRounds);
  }

  DEVICE void load_rounds(int first, int count) {
#pragma unroll
    for (int round = first; round < first + count; ++round)
      if (round < kTileRounds) run_loads[round].load(problem.arguments, place(round));
  }

  DEVICE void prefetch() const {
    if constexpr (Formula::kPrefetches) {
      constexpr int kPieceChannels = 32;  // of 16 bits: the 64 bytes that the L2 fetches at once
      constexpr int kRowPieces = ceil_div(kTileChannels, kPieceChannels);
#pragma unroll 1
      for (int i = threadIdx.x; i < ceil_div(kTileTokens, kSplit) * kRowPieces; i += kMathThreads) {
        const int token = i / kRowPieces * kSplit + split_rank();
        const Place place = place_at(token, i % kRowPieces * kPieceChannels, true);
        if (place.inside(0, 1)) Formula::prefetch(problem.arguments, place);
      }
    }
  }
};

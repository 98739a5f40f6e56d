// The epilogue of a traced function: walks a tile and feeds the generated `Formula`, run by run.
//
// Operands are requested in steps, so that nothing waits for them:
//
//   open     a block with one tile draws them into the L2
//   prefetch a persistent block does that from its loader warp, over the last slots of each tile
//   prepare  each thread loads its first kAheadRounds runs, or in `open` if it has the registers
//   drain    it loads the rest in batches, into the registers that the sums leave
//
// The figures below are an H100's, for a bf16 residual on the projections of Llama-3-8B.
#pragma once
#include "epilogue/partials.cuh"

class Epilogue {
  static constexpr int kRoundTokens = kRows * kSplit;  // the blocks of a cluster take them in turn
  static constexpr int kChunkRounds = ceil_div(kChunkTokens, kRoundTokens);
  static constexpr int kTileRounds = kTileTokens / kChunkTokens * kChunkRounds;

  static constexpr int kRoundRegisters = Formula::kVectorRegisters;
  // Sixteen warps have few registers to spare, and need fewer to keep as many bytes in flight.
  static constexpr int kAheadRounds =
      ceil_div(kMathWarps > 8 ? 8 : 16, kRoundRegisters ? kRoundRegisters : 1);
  static constexpr bool kEarly = kPersistent && kMathWarps <= 8 && kOccupancy == 1;

  // A line is the 128 bytes that a prefetch brings, if the operand has 16 bits.
  static constexpr int kLineChannels = 64, kRowLines = ceil_div(kTileChannels, kLineChannels);
  static constexpr int kTileLines = ceil_div(kTileTokens, kSplit) * kRowLines;

  const Problem& problem;
  const Tile& tile;
  Formula formula;
  Formula::Loads loads[kTileRounds];

 public:
  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  static constexpr bool kStoresPairs = false;

  // Persistent blocks begin their tiles together, and asking for whole tiles then is 1% slower than
  // not prefetching at all. Other blocks lose up to 20% if their loader has this to do as well.
  static constexpr bool kPrefetches = kPersistent && Formula::kPrefetches;
  template <int kSlotK>
  static DEVICE void prefetch(const Problem& problem, const Tile& tile, u32 k_left) {
    if constexpr (kPrefetches) {
      constexpr int kPaceK = 64;  // for each of which the warp takes 32 lines
      constexpr int kLoaded = kEarly ? tokens_before(kAheadRounds) * kRowLines : 0;
      __syncwarp();
      const int steps = k_left / kPaceK, first = 32 * max(0, steps - kSlotK / kPaceK);
      prefetch_lines(problem, tile, kLoaded + first + threadIdx.x % 32, kLoaded + 32 * steps, 32);
    }
  }

  DEVICE void open() {
    if constexpr (kEarly) load_first();
    else if (own_token() < kSplit && place(0).wanted)
      Formula::prefetch_row(problem.arguments, place(0));
    if constexpr (!kPersistent && Formula::kPrefetches)
      prefetch_lines(problem, tile, threadIdx.x, kTileLines, kMathThreads);
  }

  DEVICE void prepare() {
    if constexpr (!kEarly) load_first();
    formula.open(problem.arguments, place(0));
  }

  template <class Sums>
  DEVICE void drain(int first_token, Sums sums) {
    // All sums are requested first, so that their latencies overlap.
    Vector<kVectorChannels> runs[kChunkRounds] = {};
#pragma unroll
    for (int round = 0; round < kChunkRounds; ++round)
#pragma unroll
      for (int i = 0; i < kVectorChannels; i += 4)
        if (in_chunk(round)) {
          const float4 four = sums(round, round * kRoundTokens + own_token(), own_channel() + i);
          float* values = runs[round].values + i;
          values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
        }

#pragma unroll
    for (int i = 0; i < kChunkRounds; ++i) {
      const int round = first_token / kChunkTokens * kChunkRounds + i;
      formula.apply(problem.arguments, problem.m, place(round), runs[i], loads[round]);
      if (const int count = batch_at(round)) load_rounds(round + count, batch_at(round + count));
    }
  }

  DEVICE void close() {
    Place slot = in_tile(problem, tile, 0, own_channel());
    slot.token = tile.piece * kSplit + split_rank();
    slot.wanted = slot.channel < slot.n && threadIdx.x < kRowRuns;  // even if the tile is empty
    formula.close(problem.arguments, slot);
  }

 private:
  // Of this thread's run in a tile's first round. With kDirect it follows from the fragments.
  static DEVICE int own_token() {
    if constexpr (kDirect) return threadIdx.x % 4 * 2 + threadIdx.x / 4 % 2;
    return threadIdx.x / kRowRuns * kSplit + split_rank();
  }
  static DEVICE int own_channel() {
    return (kDirect ? threadIdx.x / 8 : threadIdx.x % kRowRuns) * kVectorChannels;
  }

  static DEVICE bool in_chunk(int round) {
    const int left = kChunkTokens - round % kChunkRounds * kRoundTokens;
    return left >= kRoundTokens || own_token() < left;
  }

  // Rounds count on through the tile's chunks.
  static DEVICE constexpr int tokens_before(int round) {
    return round / kChunkRounds * kChunkTokens + round % kChunkRounds * kRoundTokens;
  }

  // The size of the batch of loads that begins with this round, if one does. A warp can wait only
  // for all its loads, so a batch is requested just after the previous one is first used. Batches
  // double if the sums that have left make room for that.
  static DEVICE constexpr int batch_at(int round) {
    const int batches = round / kAheadRounds;
    if (round % kAheadRounds) return 0;
    if (batches == 0 || 2 * kRoundRegisters > kVectorChannels) return kAheadRounds;
    return batches & (batches - 1) ? 0 : round;
  }

  // Counts from the tile's corner.
  static DEVICE Place in_tile(const Problem& problem, const Tile& tile, int token, int channel) {
    const u32 first = u32(tile.strip * kMmaChannels) + channel, n = problem.n;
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

  static DEVICE void prefetch_lines(const Problem& problem, const Tile& tile, int first, int end,
                                    int step) {
#pragma unroll 1
    for (int i = first; i < min(end, kTileLines); i += step) {
      const int token = i / kRowLines * kSplit + split_rank();
      const Place line = in_tile(problem, tile, token, i % kRowLines * kLineChannels);
      if (line.wanted) Formula::prefetch(problem.arguments, line);
    }
  }

  DEVICE void load_first() {
    formula.open_loads(problem.arguments, place(0));
    load_rounds(0, kAheadRounds);
  }

  DEVICE void load_rounds(int first, int count) {
#pragma unroll
    for (int round = 0; round < kTileRounds; ++round)
      if (first <= round && round < first + count)
        formula.load(problem.arguments, place(round), loads[round]);
  }
};

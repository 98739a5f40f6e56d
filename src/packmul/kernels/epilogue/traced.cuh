// The epilogue of a traced function. It walks a tile, and feeds the generated `Formula` one vector
// in each round. plain.cuh says when each member is called.
//
// The function's operands are requested in steps, so that nothing waits for them:
//
//   begin_tile    a CTA with one tile draws them into the L2; any CTA reduces rows of them
//   prefetch      a persistent CTA does that from its loader warp, over each tile's last stages
//   begin_stores  each thread loads its first kAheadRounds vectors; sooner if it has the registers
//   store         it loads the rest in batches, into the registers that the sums leave
//
// The figures below are an H100's, for a bf16 residual on the projections of Llama-3-8B.
#pragma once
#include "epilogue/partials.cuh"

class Epilogue {
  static constexpr int kChunkRounds = ceil_div(kChunkTokens, Round::kTokens);
  static constexpr int kTileRounds = kTileTokens / kChunkTokens * kChunkRounds;

  static constexpr int kRoundRegisters = Formula::kVectorRegisters;
  // Sixteen warps have few registers to spare, and need fewer to keep as many bytes in flight.
  static constexpr int kAheadRounds =
      ceil_div(kMathWarps > 8 ? 8 : 16, kRoundRegisters ? kRoundRegisters : 1);
  static constexpr bool kEarly = kPersistent && kMathWarps <= 8 && kOccupancy == 1;

  // A line is the 128 bytes that a prefetch brings, if the operand has 16 bits.
  static constexpr int kLineChannels = 64, kRowLines = ceil_div(kTileChannels, kLineChannels);
  static constexpr int kTileLines = OwnTokens::among(kTileTokens) * kRowLines;

  const Problem& problem;
  const Tile& tile;
  Formula formula;
  Formula::Loads loads[kTileRounds];

 public:
  static constexpr bool kStoresFragments = false;

  // Persistent CTAs begin their tiles together, and asking for whole tiles then is 1% slower than
  // not prefetching at all. Other CTAs lose up to 20% if their loader has this to do as well.
  static constexpr bool kPrefetches = kPersistent && Formula::kPrefetches;
  static DEVICE void prefetch(const Problem& problem, const Tile& tile, int stage_k, u32 k_left) {
    if constexpr (!kPrefetches) return;
    constexpr int kPaceK = 64;  // for each of which the warp takes 32 lines
    const int loaded = kEarly ? tokens_before(kAheadRounds) * kRowLines : 0;
    __syncwarp();
    const int steps = k_left / kPaceK, first = 32 * max(0, steps - stage_k / kPaceK);
    prefetch_lines(problem, tile, loaded + first + threadIdx.x % 32, loaded + 32 * steps, 32);
  }

  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  DEVICE void begin_tile() {
    if constexpr (kReleasesEarly) griddepcontrol_launch_dependents();
    if constexpr (kEarly) load_first();
    else if constexpr (Formula::kPrefetchesRow)
      if (Round::token() < OwnTokens::span(1) && place(0).wanted)  // the first row's threads
        Formula::prefetch_row(problem.arguments, place(0));
    if constexpr (!kPersistent && Formula::kPrefetches)
      prefetch_lines(problem, tile, threadIdx.x, kTileLines, kMathThreads);
    formula.reduce_rows(problem.arguments, tile);
  }

  DEVICE void begin_stores() {
    if constexpr (!kEarly) load_first();
    formula.open(problem.arguments, place(0));
  }

  template <class Sums>
  DEVICE void store(int first_token, Sums sums) {
    // All sums are requested first, so that their latencies overlap.
    Vector<kVectorChannels> vectors[kChunkRounds] = {};
#pragma unroll
    for (int round = 0; round < kChunkRounds; ++round)
#pragma unroll
      for (int i = 0; i < kVectorChannels; i += 4)
        if (in_chunk(round)) {
          const int token = round * Round::kTokens + Round::token();
          const float4 four = sums(round, token, Round::channel() + i);
          float* values = vectors[round].values + i;
          values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
        }

#pragma unroll
    for (int i = 0; i < kChunkRounds; ++i) {
      const int round = first_token / kChunkTokens * kChunkRounds + i;
      formula.apply(problem.arguments, problem.m, place(round), vectors[i], loads[round]);
      if (const int count = batch_at(round)) load_rounds(round + count, batch_at(round + count));
    }
  }

  // Reductions over tokens store their partials, even if the tile is empty.
  DEVICE void end_tile() {
    Place set = in_tile(problem, tile, 0, Round::channel());
    set.token = OwnTokens::set_index(tile);
    set.wanted = set.channel < set.n && threadIdx.x < Round::kRowVectors;
    formula.close(problem.arguments, set);
  }

 private:
  static DEVICE bool in_chunk(int round) {
    const int left = kChunkTokens - round % kChunkRounds * Round::kTokens;
    return left >= Round::kTokens || Round::token() < left;
  }

  // Rounds count on through the tile's chunks.
  static DEVICE constexpr int tokens_before(int round) {
    return round / kChunkRounds * kChunkTokens + round % kChunkRounds * Round::kTokens;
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

  // `token` and `channel` count from the tile's corner.
  static DEVICE Place in_tile(const Problem& problem, const Tile& tile, int token, int channel) {
    const u32 first = u32(tile.first_channel()) + channel, n = problem.n;
    return {tile.first_token + token, first, n, first < n && token < tile.tokens};
  }

  DEVICE Place place(int round) const {
    Place at = in_tile(problem, tile, Round::token() + tokens_before(round), Round::channel());
    // The same test, arranged to leave one comparison for each round.
    const int tokens = at.channel < at.n ? tile.tokens - Round::token() : 0;
    at.wanted = tokens_before(round) < tokens && in_chunk(round);
    at.stride = tokens_before(round + 1) - tokens_before(round);
    return at;
  }

  static DEVICE void prefetch_lines(const Problem& problem, const Tile& tile, int first, int end,
                                    int step) {
#pragma unroll 1
    for (int i = first; i < min(end, kTileLines); i += step) {
      const int token = OwnTokens::at(i / kRowLines);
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

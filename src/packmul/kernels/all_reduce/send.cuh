// The epilogue of a matmul whose sums are one rank's share: they go to every inbox, unrounded.
// inbox.cuh has the protocol, and epilogue/plain.cuh says when each member is called.
#pragma once
#include "all_reduce/inbox.cuh"
#include "gemm/reduce.cuh"

class Epilogue {
  const Problem& problem;
  const Tile& tile;
  Turn turn;

  // No sum may look like an empty place.
  static DEVICE u32 word(float sum) { return min(F32::narrow(sum), kEmpty - 1); }

 public:
  static constexpr bool kPrefetches = false, kStoresFragments = false;
  static DEVICE void prefetch(const Problem&, const Tile&, int stage_k, u32 k_left) {}

  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  DEVICE void begin_tile() {
    const Turn& next = problem.arguments.own().next;
    turn = {ld_relaxed_sys(&next.half), ld_relaxed_sys(&next.failure)};
  }

  DEVICE void begin_stores() {}

  template <class Sums>
  DEVICE void store(int first_token, Sums sums) {
    const Inboxes& inboxes = problem.arguments;
    const u32 slot = inboxes.slot(turn.half, inboxes.rank);
    const u32 row_vectors = ceil_div(problem.n, 4);
    if (turn.failure) return;
    for_each_vector(problem, tile, first_token, sums, [&](int token, u32 channel, float4 vector) {
      const uint4 words = {word(vector.x), word(vector.y), word(vector.z), word(vector.w)};
      const u32 index = slot + (tile.first_token + token) * row_vectors + channel / 4;
#pragma unroll
      for (int i = 0; i < kRanks; ++i) st_relaxed_sys(inboxes.run(i, index), words);
    });
  }

  DEVICE void end_tile() {
    if (blockIdx.x == 0 && threadIdx.x == 0) problem.arguments.own().current = turn;
  }
};

// The epilogue of a matmul whose sums are one rank's share: they go to every inbox, unrounded.
// all_reduce.cuh has the protocol, and epilogue.cuh says when each member is called.
#pragma once
#include "all_reduce/inbox.cuh"
#include "gemm/drain.cuh"

class Epilogue {
  const Problem& problem;
  const Tile& tile;
  Turn turn;

 public:
  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  static constexpr bool kPrefetches = false, kStoresPairs = false;
  template <int kSlotK>
  static DEVICE void prefetch(const Problem&, const Tile&, u32 k_left) {}

  DEVICE void open() {
    const Turn& next = problem.arguments.own().next;
    turn = {ld_relaxed_sys(&next.half), ld_relaxed_sys(&next.failure)};
  }

  DEVICE void prepare() {}

  template <class Sums>
  DEVICE void drain(int first_token, Sums sums) {
    const Inboxes& inboxes = problem.arguments;
    const u32 slot = inboxes.slot(turn.half, inboxes.rank);
    const u32 row_runs = ceil_div(problem.n, kVectorChannels);
    if (turn.failure) return;
    drain_runs(problem, tile, first_token, sums, [&](int token, u32 channel, float4 run) {
      const uint4 words = {word(run.x), word(run.y), word(run.z), word(run.w)};
      const u32 index = slot + (tile.token + token) * row_runs + channel / kVectorChannels;
#pragma unroll
      for (int i = 0; i < kRanks; ++i) st_relaxed_sys(inboxes.run(i, index), words);
    });
  }

  DEVICE void close() {
    if (blockIdx.x == 0 && threadIdx.x == 0) problem.arguments.own().current = turn;
  }

 private:
  static DEVICE u32 word(float sum) { return min(F32::narrow(sum), kEmpty - 1); }
};

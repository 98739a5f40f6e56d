// A tile's share of the reductions that span tiles. totals.cuh finishes them.
//
// Each reduction has a matrix in the call's workspace, with one row for each element of its result:
//
//   over       rows          columns
//   channels   tokens        segments: the channels that adjacent lanes of one warp hold
//   tokens     channels      slots: one for each tile of tokens and block of its cluster
//   both       one           segments by slots
//
// Every cell is written exactly once, so the workspace needs no clearing and no atomics.
#pragma once
#include "ring.cuh"
#include "schedule.cuh"
#include "trees.cuh"

// A thread keeps its channels for the whole tile. Each round, the block covers kRows tokens.
constexpr int kRowRuns = kTileChannels / kRunChannels, kRows = kMathThreads / kRowRuns;
static_assert(kRows * kRowRuns == kMathThreads);

constexpr int kSegmentLanes = (kRowRuns | 32) & -(kRowRuns | 32);  // their greatest common divisor
constexpr int kSegmentChannels = kSegmentLanes * kRunChannels;

// Drops what lies outside the result, and the copies of an element that spans several runs.
template <class Op, int kSpan, int kCount>
DEVICE Run<kCount> masked(const Place& place, Run<kCount> run) {
  const bool first = kSpan <= kRunChannels || place.channel % kSpan == 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    if (!first || !place.inside(i, kCount)) run.values[i] = Op::identity();
  return run;
}

// Reduces a masked run with the rest of its segment.
template <class Op, int kCount>
DEVICE void store_segment(const Place& place, const Run<kCount>& run, float* row) {
  const Run<1> segment = {across_lanes<Op, kSegmentLanes>(fold<Op>(run).values[0])};
  Stored<F32, kSegmentChannels, true>::store(
      place, segment, [&](u32 channel) { return row + channel / kSegmentChannels; });
}

template <class Op, int kSpan>
struct OverChannels {
  template <int kCount>
  DEVICE void add(const Place& place, const Run<kCount>& run, float* cells, const Grid& grid) {
    store_segment<Op>(place, masked<Op, kSpan>(place, run), cells + place.token * grid.segments);
  }

  DEVICE void close(const Place&, int, float*, const Grid&) {}
};

template <class Op, int kSpan, bool kAndChannels>
class OverTokens {
  static constexpr int kCount = run_count(kSpan);
  Run<kCount> held;

 public:
  DEVICE OverTokens() {
#pragma unroll
    for (float& value : held.values) value = Op::identity();
  }

  DEVICE void add(const Place& place, const Run<kCount>& run, float*, const Grid&) {
    held = each<Op::join>(held, masked<Op, kSpan>(place, run));
  }

  // Every math thread calls it. `place` is wanted in the first row of threads alone.
  DEVICE void close(const Place& place, int slot, float* cells, const Grid& grid) {
    join_rows();
    if constexpr (kAndChannels) {
      store_segment<Op>(place, held, cells + slot * grid.segments);
    } else {
      Stored<F32, kSpan, false>::store(
          place, held, [&](u32 channel) { return cells + channel / kSpan * grid.slots + slot; });
    }
  }

 private:
  DEVICE void join_rows() {
    // Volatile accesses keep their place between the barriers.
    auto table = reinterpret_cast<volatile float(*)[kMathThreads]>(dynamic_shared + kEpilogueOffset);
    sync_math_warps();  // the previous reduction has been read
#pragma unroll
    for (int i = 0; i < kCount; ++i) table[i][threadIdx.x] = held.values[i];
    sync_math_warps();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      held.values[i] = Op::identity();
#pragma unroll 8
      for (int row = 0; row < kRows; ++row)
        held.values[i] = Op::join(held.values[i], table[i][row * kRowRuns + threadIdx.x % kRowRuns]);
    }
  }
};

// The mma pipeline: every GPU from sm80 on.
//
//   warp             role
//   0 .. kMathWarps  decode records in registers and multiply with mma.sync; then finish.cuh
//   next             loads weights (weights.cuh)
//   last             waits for the previous kernel, then loads activations
//
// Shared memory holds the two rings, the staging area and the barriers; memory_map.py places them
// and ring.cuh says who arrives where. Weights come by bulk copies where the GPU has them.
// Activations always come by cp.async: a bulk copy for each short row is slower (8% at 8 tokens on
// an H100).
//
// An activation slot is [token][kParts blocks of K]. Rows past the edge of x are not loaded: what
// lies there reaches only tokens that are never stored. Columns past the edge are zeroed, since
// they do reach real sums.
#pragma once
#include "finish.cuh"
#include "weights.cuh"

// 16 bytes of padding put the eight rows of an ldmatrix in different banks.
constexpr u32 kRowBytes = 2 * kParts * kBlockK + 16;
static_assert(kActivationSlotBytes == kTileTokens * kRowBytes);

// Fills the ring's current slot with `columns` values a row, of which `inside` exist in x.
DEVICE void copy_rows(const ActivationRing& ring, const u16* x, i64 stride, int rows, int columns,
                      int inside, int lane) {
  // A lane moves eight values at a time, so one block is a row for half of the warp.
  constexpr int kRowLanes = kParts == 1 ? 16 : 32, kRowsAtOnce = 32 / kRowLanes;
  const int first_row = lane / kRowLanes;
#pragma unroll 1
  for (int column = 8 * (lane % kRowLanes); column < columns; column += 8 * kRowLanes) {
    const u16* source = x + first_row * stride + (column < inside ? column : 0);
    const u32 destination = ring.data() + first_row * kRowBytes + 2 * column;
    // Unrolled, since this one warp has to keep up with all the others.
#pragma unroll
    for (int row = 0; row < kTileTokens; row += kRowsAtOnce, source += kRowsAtOnce * stride)
      if (row < rows - first_row)
        cp_async(destination + row * kRowBytes, source, column < inside ? 16 : 0);
  }
  cp_async_mbarrier_arrive(ring.full());
}

DEVICE void load_activations(const Problem& problem, int lane) {
  ActivationRing::open();
  ActivationRing ring;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    const u16* x = problem.x + tile.token * problem.x_stride;
    const int release_block = schedule.release_block(tile);
    griddepcontrol_wait();
#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; block += kParts) {
      const int columns = min(kParts, tile.end_block - block) * kBlockK;
      const int inside = min(columns, problem.k - block * kBlockK);
      ring.wait_empty();
      copy_rows(ring, x + block * kBlockK, problem.x_stride, tile.tokens, columns, inside, lane);
      ring.advance();
      Epilogue::prefetch<kParts * kBlockK>(problem, tile, (tile.end_block - block) * kBlockK);
      if (block >= release_block) griddepcontrol_launch_dependents();
    }
  }
  cp_async_wait_all();
}

// Moves a group's sums into `acc`, with their scales.
DEVICE void close_group(Accumulators& acc, Accumulators& sums,
                        const Decoder (&records)[kWarpStrips], int step) {
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) {
    const float scales[] = {records[s].scale(step, 0), records[s].scale(step, 1)};
#pragma unroll
    for (int i = 0; i < 4 * kTokenOctets; ++i) {
      acc[s][i] = fmaf(sums[s][i], scales[i % 4 / 2], acc[s][i]);
      sums[s][i] = 0;
    }
  }
}

// Adds one block of K to `acc`. `rows` is this lane's ldmatrix address for the first two steps.
//
// Scaling a step's weights costs four multiplies. Scaling a group's sums costs four for each octet
// of tokens, so with few tokens it is cheaper (kScaleSums). It also holds for any scale at all.
DEVICE void multiply_block(Accumulators& acc, Decoder (&records)[kWarpStrips], u32 rows) {
  constexpr int kOpenGroups = Decoder::kGroupSteps == 1 ? 2 : 1;
  Accumulators unscaled[kOpenGroups] = {};
#pragma unroll
  for (int step = 0; step < kBlockSteps; step += 2) {  // one ldmatrix feeds two steps
    u32 a[2][kWarpStrips][4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) records[s].decode(step + i, a[i][s]);

#pragma unroll
    for (int octet = 0; octet < kTokenOctets; ++octet) {
      u32 b[4];
      ldmatrix_x4(b, rows + 8 * octet * kRowBytes + 2 * step * kStepK);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Accumulators& sums = kScaleSums ? unscaled[i % kOpenGroups] : acc;
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) mma(sums[s] + 4 * octet, a[i][s], b + 2 * i);
      }
    }

    if (kScaleSums && (step + 2) % Decoder::kGroupSteps == 0) {
#pragma unroll
      for (int i = 0; i < kOpenGroups; ++i) close_group(acc, unscaled[i], records, step + i);
    }
  }
}

DEVICE void multiply(const Problem& problem, const Thread& me) {
  const u32 lane_offset = me.lane % 8 * kRowBytes + me.lane / 8 * 16 + me.part * 2 * kBlockK;
  wait_until_rings_open();
  WeightRing weights;
  ActivationRing activations;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    Finisher finisher(problem, tile, me);
    Accumulators acc = {};
#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; block += kParts) {
      Decoder records[kWarpStrips];
      weights.wait_full();
      if (kParts == 1 || block + me.part < tile.end_block) {
        read_records(records, weights, me);
        activations.wait_full();
        multiply_block(acc, records, activations.data() + lane_offset);
      } else {
        activations.wait_full();  // or this warp's release could count towards the previous lap
      }
      mbarrier_arrive(weights.empty());
      mbarrier_arrive(activations.empty());
      weights.advance();
      activations.advance();
    }
    finisher.finish(acc);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kOccupancy) CLUSTER_DIMS
    packmul_mma(const __grid_constant__ Problem problem) {
  static_assert(kThreads == kMathThreads + 2 * 32);
  const Thread me;
  if (me.warp < kMathWarps) multiply(problem, me);
  else if (me.warp == kMathWarps) load_weights(problem, me.lane);
  else load_activations(problem, me.lane);
}

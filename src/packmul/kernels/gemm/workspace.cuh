// Split-K without a cluster: the kSplit CTAs of a tile meet in global memory. reduce.cuh includes
// this for a config with "workspace".
//
// Each CTA writes its sums to a slot of its own, and counts itself in. All but the last then exit,
// so no CTA ever waits for another. The last adds the slots, in their order and not in that of
// arrival, and runs the epilogue on the whole tile.
//
// The workspace belongs to one call, and holds for each tile:
//
//   offset          contents
//   0               the counter (arrivals.cuh)
//   kCounterBytes   fp32 sums: [slot][token][channel]
#pragma once
#include "gemm/arrivals.cuh"
#include "ptx/global.cuh"

constexpr u32 kCounterBytes = 128;  // a line of the L2

// Leaves the tile's finished sums in shared memory, as part 0. A thread has about 16 loads in
// flight. If the epilogue asked for the slots itself, a large tile's would all be, and spill.
template <class Address>
DEVICE void add_slots(const Problem& problem, const Tile& tile, Address at) {
  constexpr int kRowVectors = kTileChannels / 4;
  constexpr int kRounds = ceil_div(kTileTokens * kRowVectors, kMathThreads);
  constexpr int kBatch = ceil_div(kRounds, ceil_div(kRounds * kSplit, 16));
#pragma unroll 1
  for (int first = threadIdx.x; first < tile.tokens * kRowVectors; first += kBatch * kMathThreads) {
    const auto token = [&](int i) { return (first + i * kMathThreads) / kRowVectors; };
    const auto channel = [&](int i) { return (first + i * kMathThreads) % kRowVectors * 4; };
    u32 terms[kBatch][kSplit][4] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool is_written =
          token(i) < tile.tokens && u32(tile.first_channel() + channel(i)) < problem.n;
#pragma unroll
      for (int slot = 0; slot < kSplit; ++slot)
        ld_global_if<16, true>(is_written, terms[i][slot], at(slot, token(i), channel(i)));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float sums[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[j] = F32::widen(terms[i][0][j]);
#pragma unroll
        for (int slot = 1; slot < kSplit; ++slot) sums[j] += F32::widen(terms[i][slot][j]);
      }
      if (token(i) < tile.tokens)
        st_shared_f32x4(partial_at(0, token(i), channel(i)), {sums[0], sums[1], sums[2], sums[3]});
    }
  }
}

template <class Epilogue, class Write>
DEVICE void store_via_shared(const Problem& problem, const Tile& tile, Epilogue& epilogue,
                             Write write_partials) {
  constexpr u32 kRowBytes = 4 * kTileChannels, kSlotBytes = kTileTokens * kRowBytes;
  constexpr u64 kTileBytes = kCounterBytes + kSplit * kSlotBytes;
  u8* const meeting = problem.workspace + blockIdx.x / kSplit * kTileBytes;
  const auto at = [&](int slot, int token, int channel) {
    return meeting + kCounterBytes + slot * kSlotBytes + token * kRowBytes + 4 * channel;
  };
  u64* const counter = reinterpret_cast<u64*>(meeting);
  Arrivals<kSplit> arrivals;
  arrivals.look_at(counter);

  sync_math_warps();  // nobody still reads the stages
  write_partials(0);
  sync_math_warps();
  const auto own_sums = [](int, int token, int channel) { return add_partials(token, channel); };
  for_each_vector(problem, tile, 0, own_sums, [&](int token, u32 channel, float4 sums) {
    *reinterpret_cast<float4*>(at(split_rank(), token, channel - tile.first_channel())) = sums;
  });
  if (!arrivals.is_last(counter)) return;

  epilogue.begin_stores();
  add_slots(problem, tile, at);
  sync_math_warps();
  epilogue.store(0, [](int, int token, int channel) {
    return ld_shared_f32x4(partial_at(0, token, channel));
  });
  epilogue.end_tile();
}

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
//   0               the counter
//   kCounterBytes   fp32 sums: [slot][token][channel]
#pragma once
#include "ptx/atomic.cuh"
#include "ptx/global.cuh"

constexpr u32 kCounterBytes = 128;  // a line of the L2

// Counts the CTAs of a tile, in memory that nobody has cleared: that would take a launch of its
// own, and counters that outlive a call could not serve two streams. So a word counts only if it
// carries a tag, which the first CTA puts there and the last takes away again.
//
// Read as fp16, bf16 or fp32, the tag is all NaNs, of a kind that no arithmetic makes. Random bits
// would match its 60 once in 10**18 times.
class Arrivals {
  static constexpr u64 kTag = 0x7fd5'7fe3'7fc9'7fb0, kCountMask = 15;
  static_assert(kSplit - 1 <= kCountMask);

  u64* const word;
  const u64 seen = threadIdx.x == 0 ? ld_relaxed_gpu(word) : 0;  // early, to hide its latency

 public:
  DEVICE explicit Arrivals(u8* counter) : word(reinterpret_cast<u64*>(counter)) {}

  // Publishes what the math warps have written. If it returns true, they can read what all have.
  DEVICE bool is_last() const {
    // This fails only if another CTA has tagged the word, which then stays so until we have come.
    if (threadIdx.x == 0 && (seen & ~kCountMask) != kTag) atom_cas_relaxed_gpu(word, seen, kTag);
    // One thread's release and acquire serve all, since a barrier comes before and after them.
    sync_math_warps();
    const bool last = threadIdx.x == 0 && atom_add_acq_rel_gpu(word, 1) == kTag + kSplit - 1;
    if (last) st_relaxed_gpu(word, 0);
    return bar_red_or<kMathThreads>(kMathBarrier, last);
  }
};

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
  const Arrivals arrivals(meeting);

  sync_math_warps();  // nobody still reads the stages
  write_partials(0);
  sync_math_warps();
  const auto own_sums = [](int, int token, int channel) { return add_partials(token, channel); };
  for_each_vector(problem, tile, 0, own_sums, [&](int token, u32 channel, float4 sums) {
    *reinterpret_cast<float4*>(at(split_rank(), token, channel - tile.first_channel())) = sums;
  });
  if (!arrivals.is_last()) return;

  epilogue.begin_stores();
  add_slots(problem, tile, at);
  sync_math_warps();
  epilogue.store(0, [](int, int token, int channel) {
    return ld_shared_f32x4(partial_at(0, token, channel));
  });
  epilogue.end_tile();
}

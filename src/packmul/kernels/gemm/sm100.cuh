// The matmul for sm100 and sm103: the `tcgen05` pipeline. params.cuh explains the terms and every
// kParameter. No Blackwell card has run it: see docs/blackwell.md.
//
// A tile's 128 channels are the lanes of tensor memory. A decoded weight tile is operand A of
// mma.sync, and tcgen05.st takes that as it is; tcgen05.ld returns the sums as mma.sync would. So
// the layout, the decoders and the epilogues are those of the other pipelines.
//
// Warp roles
//
//   warps             role                                                             file
//   4                 math: read sums from tensor memory, reduce, run the epilogue     reduce.cuh
//   8                 decoders: each turns one m16 tile of weights into operand A      this one
//   1                 MMA warp: owns the tensor memory; one thread issues every MMA    this one
//   1                 loads weights by TMA                                             loaders.cuh
//   kActivationWarps  load x by TMA, or gather it by cp.async; carry PDL               loaders.cuh
//   any other         idle: setmaxnreg works only on whole warpgroups
//
// Shared memory, and tensor memory
//
//   0 .. kBarriersOffset    as in sm90.cuh: stages of x and of packed weights, sums, and so on
//   kTensorBarriersOffset   the address of the tensor memory; the mbarriers of operands and sums
//   kSharedOperandsOffset   with kViaShared, the stages of operand A
//   column 0                stages of sums: a column for each token
//   column kOperandsColumn  stages of operand A: a k-tile each, then any block scales
//
// Barriers
//
//   barrier         who arrives                                            who waits
//   setup           each loader, once its mbarriers exist                  all other warps
//   allocated       the MMA warp, once it has its tensor memory            the x loader
//   weights full    TMA's bytes                                            decoders; math (*)
//   weights empty   a lane of each decoder; of each math warp (*)          the weight loader
//   x full          TMA's bytes; each loader lane, for any cp.async        the MMA warp; math (*)
//   x empty         a commit of the MMAs; a lane of each math warp (*)     the x loader
//   operands full   a lane of each decoder                                 the MMA warp
//   operands empty  a commit of the MMAs                                   the decoders
//   sums full       a commit, after a tile's last MMA or a group's         the math warps
//   sums empty      a lane of each math warp                               the MMA warp
//   math, cluster   as in sm90.cuh                       (*) if they read scales from that stage
//
// With two stages of sums, a tile is stored while the next is multiplied. Past 192 tokens they
// leave no room for operand A, so with kViaShared that goes to shared memory, at the price of its
// bandwidth. The MMAs and their order are the same either way.
//
// In a 2-CTA MMA (kCtaGroup == 2), two CTAs take adjacent channels of the same tokens. Each loads
// half of those, and one MMA reads both halves. That halves what x costs the L2 and shared memory,
// neither of which could otherwise keep up with the tensor cores. The even CTA issues the MMAs:
// both arrive at its "operands full" and "sums empty", and its commits arrive in both.
#include "gemm/loaders.cuh"
#include "gemm/reduce.cuh"
#include "ptx/bits.cuh"
#include "ptx/tcgen05.cuh"
#ifndef GENERATED
#include "epilogue/plain.cuh"
#endif

constexpr int kDecoderWarps = kM16Tiles, kMmaWarp = kMathWarps + kDecoderWarps;
constexpr int kStageSteps = kStageBoxes * kBoxSteps;  // in a stage of x
constexpr int kStepColumns = kStepBytes / 4;
constexpr int kTokenStep = 16 * kCtaGroup;  // of an MMA's N, if operand A lies in tensor memory

static_assert(kTileChannels == 128 && kMathWarps == 4 && kParts == 1 && !kDirectStores);
static_assert(kCtaGroup == 1 || kSplit == 1);
static_assert(kTileTokens % kTokenStep == 0 && kChunkTokens % 16 == 0);
static_assert(kStageSteps == kTileSteps || (kCtaGroup == 1 && kInputBits == 16));
static_assert(!kBlockScaled || !kViaShared, "block scales must lie in tensor memory");

// An MMA's N is a run-time value, so a short tile costs no more than its tokens.
DEVICE int mma_tokens(const Tile& tile) {
  return ceil_div(max(tile.tokens, 1), kTokenStep) * kTokenStep;
}

// How x must lie in shared memory, for `load_activations`.
struct TokenLayout {
  template <class Whole>
  static DEVICE decltype(auto) loaded_part(const Whole& tile) {
    if constexpr (kCtaGroup == 1) {
      return tile;
    } else {
      const int share = mma_tokens(tile) / kCtaGroup, before = share * group_rank();
      Tile part = tile;
      part.first_token += before, part.tokens = max(0, min(share, tile.tokens - before));
      return part;
    }
  }

  // tcgen05.cp takes the scales of 128 tokens at a time, as 32 rows of every 32nd.
  static DEVICE int scale_position(int token) {
    return kBlockScaled ? token / 128 * 128 + token % 32 * 4 + token / 32 % 4 : token;
  }
};

// The descriptor of one step, in a row of boxes as loaders.cuh lays them out.
template <int kRows>
DEVICE u64 step_descriptor(u32 boxes, int step) {
  constexpr auto kSwizzle =
      kBoxRowBytes == 128 ? MatrixDescriptor::k128Bytes : MatrixDescriptor::k64Bytes;
  const MatrixDescriptor first{
      .address = boxes, .stride_bytes = 8 * kBoxRowBytes, .swizzle = kSwizzle};
  const u32 offset = step / kBoxSteps * kRows * kBoxRowBytes + step % kBoxSteps * kStepBytes;
  return first.bits() + offset / 16;
}

// ---- The stages of operand A and of sums --------------------------------------------------------

// Where tcgen05.alloc writes the first of the CTA's columns.
DEVICE u32 allocation_address() { return shared_base() + kTensorBarriersOffset; }

// A warp that has finished its loads or stores tells the MMA warp so.
DEVICE void arrive_at_mma_warp(u32 barrier) {
  tcgen05_fence_before_sync();
  __syncwarp();
  if (!elect_sync()) return;
  if constexpr (kCtaGroup == 1) mbarrier_arrive(barrier);
  else mbarrier_arrive_cluster(mapa(barrier, 0));
}

// Stages in tensor memory, as seen from the first lane of an m16 tile.
template <u32 kColumn, int kStages, u32 kStageColumns, u32 kBarriers, int kArrivals, int kReleases>
class TensorStages : public Stages<0, kStages, 0, kBarriers, kArrivals, kReleases> {
  u32 first;

 public:
  DEVICE explicit TensorStages(int m16 = 0) {
    ld_shared_b32(&first, allocation_address());
    first += m16 * kMmaChannels * kTensorLane + kColumn;
  }

  DEVICE u32 data() const { return first + this->index() * kStageColumns; }
};

constexpr u32 kOperandBarriers = kTensorBarriersOffset + 16;
// The odd CTA's MMA warp adds one arrival, for its half of x.
constexpr int kOperandArrivals = kCtaGroup * kDecoderWarps + kCtaGroup - 1;

// A decoder calls `store` with its fragments, and `complete_stores` before it arrives. `weights`
// is operand A of one step.
template <bool kInSharedMemory>
struct Operands : TensorStages<kOperandsColumn, kOperandStages, kOperandStageColumns,
                               kOperandBarriers, kOperandArrivals, 1> {
  using TensorStages::TensorStages;

  DEVICE void store(const u32 (&a)[kTileSteps][4]) const {
    tcgen05_fence_after_sync();
#pragma unroll
    for (int step = 0; step < kTileSteps; step += 2)
      tcgen05_st_16x128b_x4(weights(step), a[step], a[step + 1]);
  }
  DEVICE void complete_stores() const { tcgen05_wait_st(); }
  DEVICE u32 weights(int step) const { return data() + step * kStepColumns; }
};

// In shared memory, a stage is a row of boxes like one of x, with channels for its rows.
constexpr u32 kOperandBoxBytes = kTileChannels * kBoxRowBytes;
static_assert(kSharedOperandsOffset % 1024 == 0, "the swizzle repeats every 1024 bytes");

template <>
class Operands<true> : public Stages<kSharedOperandsOffset, kOperandStages,
                                     kKTileBoxes * kOperandBoxBytes, kOperandBarriers,
                                     kOperandArrivals, 1> {
  const u32 corner;  // of this lane's 16 bytes in the first step

 public:
  DEVICE explicit Operands(int m16 = 0)
      : corner(swizzled_offset(m16 * kMmaChannels + threadIdx.x % 16, threadIdx.x / 16 % 2)) {}

  // The swizzle is an xor, so a step's place can join it afterwards.
  DEVICE void store(const u32 (&a)[kTileSteps][4]) const {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      const u32 box = data() + step / kBoxSteps * kOperandBoxBytes;
      stmatrix_x4(box + (corner ^ step % kBoxSteps * kStepBytes), a[step]);
    }
  }
  DEVICE void complete_stores() const { fence_proxy_async(); }
  DEVICE u64 weights(int step) const { return step_descriptor<kTileChannels>(data(), step); }
};

using OperandStages = Operands<kViaShared>;
using SumStages = TensorStages<0, kSumStages, kSumStageColumns,
                               kOperandBarriers + 16 * kOperandStages, 1, kCtaGroup * kMathWarps>;

// ---- Block scales -------------------------------------------------------------------------------
//
// Block-scaled weights take the same way as others, though their decoder may only pass them on. A
// stage of operands then holds the codes, the weights' scales, and the tokens' scales. A word is
// four scales of a row. Row r has its words in lane r % 32 of every quarter, as [word][r / 32].

constexpr u32 kWeightScalesColumn = kTileSteps * kStepColumns, kWeightWordColumns = 4;
constexpr u32 kTokenScalesColumn = kWeightScalesColumn + kScaleWords * kWeightWordColumns;
constexpr u32 kTokenWordColumns = kScaleTokens / 32;

// The decoders move the weights' scales. Four of them reach all quarters, so eight serve two words.
class WeightScales {
  u32 pairs[kWeightWordColumns][2];  // a word of two channels, whose bytes alternate
  const int word, lane;

 public:
  DEVICE WeightScales(int warp, int lane) : word(warp / 4), lane(lane) {}

  DEVICE void load(u32 weight_tiles) {
    if (!kBlockScaled || word >= kScaleWords) return;
    const u32 first = weight_tiles + lane / 16 * kWeightTileBytes + kWeightScalesOffset +
                      (lane % 8 * kScaleWords + word) * 8;
#pragma unroll
    for (int i = 0; i < kWeightWordColumns; ++i)
      ld_shared_b64(pairs[i], first + 2 * i * kWeightTileBytes);
  }

  // `operands` is the warp's own m16 tile in a stage of operands.
  DEVICE void store(u32 operands) const {
    if (!kBlockScaled || word >= kScaleWords) return;
    u32 words[kWeightWordColumns];
#pragma unroll
    for (int i = 0; i < kWeightWordColumns; ++i)
      words[i] = prmt(pairs[i][0], pairs[i][1], lane & 8 ? 0x7531 : 0x6420);
    const u32 quarter = operands - word * kMmaChannels * kTensorLane;
    tcgen05_st_32x32b_x4(quarter + kWeightScalesColumn + word * kWeightWordColumns, words);
  }
};

// The thread that issues the MMAs moves the tokens' scales, so the MMAs stay behind these copies.
DEVICE void copy_token_scales(u32 operands, const ActivationStages& activations) {
  if constexpr (!kBlockScaled) return;
  const u64 source = MatrixDescriptor{.address = scales_of(activations, 0),
                                      .stride_bytes = 8 * 16,
                                      .swizzle = MatrixDescriptor::kNone}.bits();
#pragma unroll
  for (int i = 0; i < kScaleWords * kScaleTokens / 128; ++i)
    tcgen05_cp_32x128b_warpx4<kCtaGroup>(operands + kTokenScalesColumn + 4 * i, source + 32 * i);
}

// ---- The decoders -------------------------------------------------------------------------------

DEVICE void run_decoder_warp(const Problem& problem, int warp, int lane) {
  Decoder::prepare(32 * warp + lane, 32 * kDecoderWarps);
  wait_for_setup();
  tcgen05_fence_after_sync();
  const int m16 = warp % 4 * 2 + warp / 4;  // in the quarter of the lanes that this warp reaches
  WeightStages weights;
  OperandStages operands(m16);
  Decoder decoder;
  WeightScales scales(warp, lane);
  auto read_stage = [&] {
    weights.wait_full();
    decoder.load(weights.data() + m16 * kWeightTileBytes, lane);
    scales.load(weights.data());
  };

  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    int k_tiles = tile.k_end - tile.k_begin;
    if (k_tiles > 0) read_stage();
#pragma unroll 1
    while (k_tiles-- > 0) {
      // A k-tile is decoded before its stage of operands is free, which is then refilled at once.
      u32 a[kTileSteps][4];
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) decoder.decode(step, a[step]);
      operands.wait_empty();
      operands.store(a);
      scales.store(operands.data());

      // HAZARD: an mbarrier arrival can overtake a load from shared memory whose value is not yet
      // used. Only now has everything that was read from the stage of weights been used.
      __syncwarp();
      if (elect_sync()) mbarrier_arrive(weights.empty());
      weights.advance();
      if (k_tiles > 0) read_stage();  // under cover of the stores
      operands.complete_stores();
      arrive_at_mma_warp(operands.full());
      operands.advance();
    }
  }
}

// ---- The MMA warp -------------------------------------------------------------------------------

DEVICE void wait_for_tokens(const ActivationStages& activations) {
  activations.wait_full();
  if constexpr (kLanesCopy) fence_proxy_async();  // cp.async writes like an ordinary store
}

DEVICE void issue_step(u32 sums, const OperandStages& operands, u64 tokens,
                       const InstructionDescriptor& form, int step, bool adds) {
  const auto weights = operands.weights(step);
  if constexpr (kBlockScaled) {
    constexpr bool kUe8m0 = kScaleWords == 1;  // NVFP4's scales are e4m3, and twice as many
    const int scale = step * (4 * kScaleWords / kTileSteps), word = scale / 4;
    tcgen05_mma<kCtaGroup, MmaKind>(
        sums, weights, tokens, form.scaled_bits(kUe8m0, scale % 4),
        operands.data() + kWeightScalesColumn + word * kWeightWordColumns,
        operands.data() + kTokenScalesColumn + word * kTokenWordColumns, adds);
  } else {
    tcgen05_mma<kCtaGroup, MmaKind>(sums, weights, tokens, form.bits(), adds);
  }
}

// The main loop, which one thread runs. It returns once the last sums have been read.
DEVICE void issue_mmas(const Problem& problem) {
  ActivationStages activations;
  OperandStages operands;
  SumStages sums;
  // The CTA may exit once its last sums are read, so no other commit may follow theirs.
  auto hand_over_sums = [&] {
    tcgen05_commit<kCtaGroup>(sums.full());
    sums.advance();
  };

  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    if (tile.expert == kNoExpert) continue;
    const InstructionDescriptor instruction{.m = kCtaGroup * kTileChannels,
                                            .n = u32(mma_tokens(tile)),
                                            .a_type = kWeightType,
                                            .b_type = kInputType};
    if constexpr (!kScaleSums) sums.wait_empty();
#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile) {
      operands.wait_full();
#pragma unroll
      for (int first = 0; first < kTileSteps; first += kStageSteps) {
        wait_for_tokens(activations);
        tcgen05_fence_after_sync();
        copy_token_scales(operands.data(), activations);
#pragma unroll
        for (int i = 0; i < kStageSteps; ++i) {
          const int step = first + i;
          const u64 b = step_descriptor<kBoxTokens>(activations.data(), i);
          const bool opens_group = kScaleSums && step % Decoder::kGroupSteps == 0;
          if (opens_group) {
            if (step > 0) hand_over_sums();
            sums.wait_empty();
            tcgen05_fence_after_sync();
          }
          const bool adds = !opens_group && (step > 0 || k_tile > tile.k_begin);
          issue_step(sums.data(), operands, b, instruction, step, adds);
        }
        tcgen05_commit<kCtaGroup>(activations.empty());
        activations.advance();
      }
      tcgen05_commit<kCtaGroup>(operands.empty());
      operands.advance();
      if constexpr (kScaleSums) hand_over_sums();
    }
    if constexpr (!kScaleSums) hand_over_sums();
  }
  for (int stage = 0; stage < kSumStages; ++stage, sums.advance()) sums.wait_empty();
}

// Nobody can wait at another CTA's mbarrier, so the odd CTA reports that its tokens are there.
DEVICE void report_tokens(const Problem& problem) {
  ActivationStages activations;
  OperandStages operands;
  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile) {
      wait_for_tokens(activations);
      operands.wait_empty();  // or this arrival could count towards the last phase
      mbarrier_arrive_cluster(mapa(operands.full(), 0));
      activations.advance();
      operands.advance();
    }
  }
}

// Under PDL, the next kernel may take this SM's tensor memory and then wait for us. So the warp
// that lets it start first waits here, until we have ours.
constexpr int kAllocatedBarrier = kMathBarrier + 1;

DEVICE void run_mma_warp(const Problem& problem) {
  tcgen05_alloc<kCtaGroup, kColumns>(allocation_address());
  tcgen05_relinquish_alloc_permit<kCtaGroup>();
  tcgen05_fence_before_sync();
  bar_arrive<64>(kAllocatedBarrier);
  wait_for_setup();
  if (elect_sync()) {
    if (group_rank() == 0) issue_mmas(problem);
    else report_tokens(problem);
  }
  __syncwarp();
  if constexpr (kCtaGroup == 2) barrier_cluster_sync();  // the other warps count as they exit
  tcgen05_fence_after_sync();
  u32 address;
  ld_shared_b32(&address, allocation_address());
  tcgen05_dealloc<kCtaGroup, kColumns>(address);
}

// ---- The math warps -----------------------------------------------------------------------------
//
// Most sums stay in tensor memory for all of K, and are read as they are stored. Those of plain FP8
// (kScaleSums) leave it after each group of K, and are promoted into accumulators in registers
// while the next groups are multiplied.

// The address of a token's sums, in one of the warp's m16 tiles.
DEVICE u32 sums_at(const SumStages& sums, int m16, int token) {
  return sums.data() + m16 * kMmaChannels * kTensorLane + token;
}

DEVICE void store_from_tensor_memory(Reducer<Epilogue>& reducer, const Tile& tile,
                                     SumStages& sums) {
  constexpr int kBatchTokens = 64;  // of an m16 tile, that are requested together
  const int tokens = tile.expert == kNoExpert ? 0 : mma_tokens(tile);
  if (tokens > 0) sums.wait_full();
  tcgen05_fence_after_sync();

  // Each batch takes registers only from here until it is in shared memory.
  Accumulators acc = {};
  reducer.reduce_and_store(acc, [&](int m16, int first) {
    const int in_chunk = first % kChunkTokens;
    if (in_chunk % kBatchTokens) return;
    const int end = first + min(kBatchTokens, kChunkTokens - in_chunk);
#pragma unroll
    for (int token = first; token < first + kBatchTokens; token += 16)
      if (token < end && token < tokens)
        tcgen05_ld_16x256b_x2(acc[m16] + token / 2, sums_at(sums, m16, token));
    tcgen05_wait_ld();
    const int last = max(tile.tokens - 1, 0);
    if (m16 == kWarpM16Tiles - 1 && tokens > 0 && first <= last && last < end)
      arrive_at_mma_warp(sums.empty());
  });
  if (tokens > 0) sums.advance();
}

// Promotes the group that begins with `step`, from the current stage of sums.
DEVICE void promote_group(Accumulators& acc, const Tile& tile, SumStages& sums,
                          const Decoder (&decoders)[kWarpM16Tiles], int step, u32 x_scales) {
  float batches[2][kWarpM16Tiles][8];  // of 16 tokens: one is loaded while the other is added
  // A short tile loads its last batch twice. With a branch, the additions would move ahead of it.
  const int last = mma_tokens(tile) - 16;
  const auto request = [&](int token) {
#pragma unroll
    for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
      tcgen05_ld_16x256b_x2(batches[token / 16 % 2][m16], sums_at(sums, m16, min(token, last)));
  };

  sums.wait_full();
  tcgen05_fence_after_sync();
  request(0);
#pragma unroll
  for (int token = 0; token < kTileTokens; token += 16) {
    if (token > 0 && token >= tile.tokens) break;
    tcgen05_wait_ld();
    if (token + 16 < kTileTokens) request(token + 16);
#pragma unroll
    for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
      promote<16>(acc[m16] + token / 2, batches[token / 16 % 2][m16], decoders[m16], step,
                  x_scales + 4 * token);
  }
  tcgen05_wait_ld();
  arrive_at_mma_warp(sums.empty());
  sums.advance();
}

// Both operands' scales are read from the loaders' stages. HAZARD: an arrival can overtake a load
// from shared memory whose value is not yet used, so the releases come after the loop's branch.
DEVICE void promote_tile(Accumulators& acc, const Tile& tile, const Thread& me, SumStages& sums,
                         WeightStages& weights, ActivationStages& activations) {
  const auto release = [&] {
    __syncwarp();
    if (elect_sync()) {
      mbarrier_arrive(weights.empty());
      if constexpr (kInputScales) mbarrier_arrive(activations.empty());
    }
    weights.advance();
    activations.advance();
  };
#pragma unroll 1
  for (int k_tile = tile.k_begin; k_tile < tile.k_end; ++k_tile) {
    if (k_tile > tile.k_begin) release();
    Decoder decoders[kWarpM16Tiles];  // ptxas drops the loads of their codes
    weights.wait_full();
    read_weights(decoders, weights, me);
    if constexpr (kInputScales) activations.wait_full();
#pragma unroll
    for (int step = 0; step < kTileSteps; step += Decoder::kGroupSteps)
      promote_group(acc, tile, sums, decoders, step, scales_of(activations, 0));
  }
  if (tile.k_begin < tile.k_end) release();
}

DEVICE void run_math_warp(const Problem& problem, const Thread& me) {
  wait_for_setup();
  SumStages sums(me.first_m16);
  WeightStages weights;
  ActivationStages activations;
  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    Reducer<Epilogue> reducer(problem, tile, me);
    if constexpr (kScaleSums) {
      Accumulators acc = {};
      promote_tile(acc, tile, me, sums, weights, activations);
      reducer.reduce_and_store(acc);
    } else {
      store_from_tensor_memory(reducer, tile, sums);
    }
  }
}

// ---- The kernel ---------------------------------------------------------------------------------

extern "C" __global__ void __launch_bounds__(kThreads, 1) CLUSTER_DIMS
    packmul_tcgen05(const __grid_constant__ Parameters parameters) {
  const Problem& problem = parameters.problem;
  const Thread me;
  if (me.warp == kMmaWarp && elect_sync()) {
    OperandStages::init();
    SumStages::init();
    if constexpr (kCtaGroup == 2) fence_mbarrier_init();
  }
  __syncwarp();
  if constexpr (kCtaGroup == 2) barrier_cluster_sync();  // the other CTA now has its barriers

  if (me.warp < kMathWarps) {
    if constexpr (kMathRegisters) setmaxnreg_inc<kMathRegisters>();
    run_math_warp(problem, me);
    return;
  }
  if constexpr (kMathRegisters) setmaxnreg_dec<kOtherRegisters>();
  if (me.warp < kMmaWarp) {
    run_decoder_warp(problem, me.warp - kMathWarps, me.lane);
  } else if (me.warp == kMmaWarp) {
    run_mma_warp(problem);
  } else if (me.warp == kMmaWarp + 1) {
    load_weights(problem, me.lane);
  } else if (!kMathRegisters || me.warp < kMmaWarp + 2 + kActivationWarps) {
    const int warp = (me.warp - kMmaWarp - 2) % kActivationWarps;
    if (warp == 0) bar_sync<64>(kAllocatedBarrier);
    load_activations<Epilogue, TokenLayout>(parameters, warp, me.lane);
  }
}

// The parameters of the matmul kernels: what Python decides for each, and what a launch passes.
//
// Every kernel computes y = epilogue(x[m, k] @ w[n, k].T + bias[n]). The rows of x are tokens and
// those of w are channels. The MMA takes them the other way round: weights are its operand A and
// tokens its operand B, so that a tile can have as few as 8 tokens.
//
//   tile          the tokens by channels of y that a CTA computes at once
//   M-tile        the tokens of a tile; in a grouped matmul they all have the same expert
//   k-tile        128 of K, the unit of the main loop
//   step          the K of one MMA: 32 bytes of either operand
//   m16, n8 tile  16 channels, 8 tokens: the rows and the columns of an accumulator fragment
//   weight tile   the packed codes and scales of one m16 tile by one k-tile (layouts/tiles.py)
//
// The backward pass runs the same kernels, with dy for x and the transpose of W for w: see
// decoder/slabs.cuh.
//
// `Kernel.program` in base.py writes a short source file for each kernel, which `packmul explain
// --source` prints. It defines GENERATED and the names below, in their order, and then includes one
// of the entry files: sm80.cuh, sm90.cuh, sm90_transposed.cuh, sm100.cuh or sm120.cuh.
#pragma once
#include "ptx/copy.cuh"
#include "ptx/sync.cuh"

// These values count only when a header is parsed alone, as by an editor. They are an H100's, for
// int4 by bf16 with the config `wgmma tokens=128 channels=128 strips=2 persistent`.
#ifndef GENERATED

// The operands.
constexpr int kInputBits = 16;        // of an element of x: 16, 8 or 4
constexpr bool kE5M2Weights = false;  // weights are decoded to e5m2, and not to x's type
constexpr bool kTokenScales = false;  // x has a float32 scale for each token
constexpr int kScaleWords = 0;        // 32-bit words of scales that a token has for each k-tile
constexpr bool kScaleSums = false;    // group scales multiply sums, and not decoded weights
constexpr bool kGathers = false;      // the routing says which row of x each token reads
#define GROUPED 0                     // each M-tile has an expert, which the routing names
#define BACKWARD 0                    // w is the transpose of the packed weight
#define WIDENS_OPERANDS 0             // the GPU has no MMA for them, so 16-bit MMAs stand in
using MmaSum = float;                 // what the MMA sums in: float or int
using Bias = BF16;                    // a type of ptx/types.cuh

// The tile and the division of work. The names in quotes are the words of a config.
constexpr int kTileTokens = 128;    // "tokens"
constexpr int kTileChannels = 128;  // "channels"
constexpr int kWarpM16Tiles = 2;    // "strips": the m16 tiles of one math warp
constexpr int kParts = 1;           // "parts": split-K within a CTA, between sets of math warps
constexpr int kSplit = 1;           // "split": split-K across CTAs
#define WORKSPACE 0                 // "workspace": they meet in global memory, and are no cluster
constexpr int kCtaGroup = 1;        // 2 if "paired": CTAs with adjacent channels of one M-tile
constexpr bool kPersistent = true;  // "persistent": a CTA takes many tiles
constexpr int kOccupancy = 1;       // "occupancy": the CTAs that fit an SM
constexpr bool kTransposed = false; // "transposed": a math warp has 16 tokens and all channels
#define TILE_LENGTHS 128            // in tokens, rising: one main loop is compiled for each
#define CLUSTER_DIMS                // the attribute `__cluster_dims__`, if there is a cluster

// The threads and their registers.
constexpr int kThreads = 192;         // with idle warps, which fill a warpgroup for setmaxnreg
constexpr int kWorkingThreads = 192;  // without those
constexpr int kActivationWarps = 1;   // the warps that load activations
constexpr int kMathRegisters = 0;     // of a math thread after setmaxnreg, or 0 to do without it
constexpr int kOtherRegisters = 0;    // of every other thread, likewise
#define BOUNDED_WAITS 0               // for the self-check: a wait of seconds traps (ptx/sync.cuh)

// The loads (loaders.cuh).
constexpr bool kTmaWeights = true;        // weights come by TMA, and not by cp.async
constexpr bool kTmaActivations = true;    // the same for x
constexpr int kBoxTokens = 128;           // the rows of x in a stage
constexpr int kTmaTokens = 128;           // the rows of x in one TMA copy
constexpr int kScaleTokens = 128;         // the tokens whose scales a stage has room for
constexpr int kWeightReleases = 128;      // the arrivals that free a stage of weights
constexpr int kActivationReleases = 128;  // and a stage of activations
constexpr int kGridStagesInFlight = 516;  // of weights, to cover the latency of the GPU's memory
constexpr int kResidentCtas = 132;        // the CTAs that the GPU runs at once

// The stores (reduce.cuh).
constexpr bool kDirectStores = false;  // sums go from registers to y, and not via shared memory
constexpr bool kTmaStores = false;     // they are rounded into shared memory, and leave by TMA
constexpr int kChunkTokens = 32;       // the tokens that are stored at a time

// Shared memory, in bytes (shared_memory.py). The entry files draw its map.
constexpr int kActivationStages = 10;         // they begin at offset 0
constexpr int kActivationStageBytes = 16384;  // of one stage
constexpr int kStagingOffset = 163840;        // with kTmaStores, a tile of y
constexpr int kWeightsOffset = 163840;        // the stages of weights
constexpr int kWeightStages = 6;              // their number
constexpr int kWeightStageBytes = 8448;       // of one stage
constexpr int kSumsOffset = 214528;           // a chunk of sums, on its way to the epilogue
constexpr int kSumsRowBytes = 528;            // of one token's sums
constexpr int kEpilogueOffset = 231424;       // the epilogue's own, if it needs any
constexpr int kTableOffset = 231424;          // the decoder's table, if the format has one
constexpr int kInputScalesOffset = 231424;    // the scales that belong to each stage of x
constexpr int kBarriersOffset = 231424;       // the mbarriers of all stages

// Only sm90.cuh has these.
constexpr int kBatchSteps = 4;              // the steps that are decoded and committed together
constexpr bool kWaitsEachKTile = false;     // no wgmma is in flight from one k-tile to the next
constexpr int kSliceTokens = 128;           // with kScaleSums, the tokens of one wgmma
constexpr bool kReadsAhead = false;         // with kScaleSums, weights are read one k-tile early
constexpr bool kCodesAreFragments = false;  // the codes are operand A as they lie

// Only sm100.cuh has these. Columns are those of tensor memory (sm100.py).
constexpr bool kBlockScaled = false;           // the MMA applies the scales of both operands
constexpr bool kViaShared = false;             // "via_shared": operand A lies in shared memory
constexpr int kSharedOperandsOffset = 232448;  // where it does so
constexpr int kTensorBarriersOffset = 231600;  // the allocation's address, and more mbarriers
constexpr int kWeightScalesOffset = 1024;      // within a weight tile
constexpr int kColumns = 512;                  // to allocate
constexpr int kSumStages = 2;                  // they begin at column 0
constexpr int kSumStageColumns = 128;          // of one stage
constexpr int kOperandsColumn = 256;           // the stages of operand A
constexpr int kOperandStages = 4;              // their number
constexpr int kOperandStageColumns = 64;       // of one stage
using MmaKind = struct KindF16;                // a kind of ptx/tcgen05.cuh
constexpr int kWeightType = 1;                 // that kind's code for the type of operand A
constexpr int kInputType = 1;                  // and for that of operand B

// The packed layout and its decoder, which decoder/ generates for the weight's format.
constexpr int kMmaChannels = 16;        // of an m16 tile
constexpr int kTileK = 128;             // of a k-tile
constexpr int kTileSteps = 8;           // in a k-tile
constexpr int kStepK = 16;              // of a step
constexpr u32 kWeightTileBytes = 1056;  // with its scales and zeros

// One lane's share of a weight tile. `step` and `channel` (0 or 1) must be constants once unrolled,
// and the whole warp decodes the steps in order.
struct Decoder {
  static constexpr int kGroupSteps = 8;      // the steps that share a scale
  static constexpr float kRebias = 0x1p17f;  // weights come out too small by this power of two
  u32 scales[1];                             // as the block-scaled mma.sync takes them

  static __device__ void prepare(int thread, int threads);  // once each, and then a barrier
  __device__ void load(u32 weight_tile, int lane);          // from shared memory
  __device__ void load_scales(u32 weight_tile, int lane);   // the same without the codes
  __device__ void decode(int step, u32 (&a)[4]);            // operand A of one step
  __device__ float scale(int step, int channel) const;      // what `decode` leaves to the sums
};

// The MMA instruction of the entry file. It is generated because its types and operands vary.
__device__ void mma_sync(MmaSum* d, const u32* a, const u32* b);
template <int kTokens, bool kAdds>
__device__ void wgmma(MmaSum* d, const u32* a, u64 b);
template <int kTokens, bool kAdds>
__device__ void wgmma(MmaSum* d, u64 a, u64 b);  // with kTransposed
__device__ void mma_block_scale(float* d, const u32* a, const u32* b, u32 a_scales, u16 a_byte,
                                u32 b_scales, u16 b_byte, u16 b_lane);

// The epilogue. The source defines these two and `Arguments`, and includes the header of the class:
// epilogue/plain.cuh, epilogue/traced.cuh, all_reduce/send.cuh or moe/combining_epilogue.cuh. The
// first explains the members.
using Output = BF16;                   // a type of ptx/types.cuh; only plain.cuh has it
constexpr bool kAlignedOutput = true;  // only plain.cuh: each vector of y is whole and aligned
constexpr int kVectorChannels = 4;     // only traced.cuh: the channels that a thread takes at once
constexpr int kOperandRows = 0;        // only traced.cuh: its reductions over rows of operands
constexpr bool kReleasesEarly = false;  // only traced.cuh: PDL lets the next kernel in at once
struct Arguments { Output::Bits* y; i64 y_stride; };
#endif

#if GROUPED
#include "moe/routing.cuh"
#else
// A dense matmul has one matrix of weights. Its arguments lie where those of a grouped one do.
struct Routing {
  u64 unused[7];
  static constexpr i64 expert_bytes = 0;
  DEVICE int source(int row) const { return row; }
};
#endif

// The scales of a quantized x. A token has a float if kTokenScales, and then kScaleWords words for
// each k-tile: a float, or four one-byte scales for a block-scaled MMA.
struct InputScales {
  const u8* data;
  i64 word_pitch;   // in bytes
  u32 token_pitch;  // likewise

  DEVICE const u8* words(int index) const { return data + index * word_pitch; }
  DEVICE const float* at(u32 token, const u8* words) const {
    return reinterpret_cast<const float*>(words + u64(token) * token_pitch);
  }
};

// The arguments of a launch. `PROBLEM` in base.py packs them.
struct Problem {
  const u8* weights;        // the weight tiles, as [k-tile][m16 tile]
  const float* row_scales;  // one for each channel
  const u8* x;              // its rows are 16-byte aligned
  const Bias::Bits* bias;   // or null
  u32 x_pitch;              // in bytes
  int m, n, k;
  InputScales x_scales;
  Routing routing;
  Arguments arguments;  // the epilogue's
  u8* workspace;        // with WORKSPACE: see workspace.cuh
};

struct Parameters {
  TensorMap x_map;  // if kTmaActivations
  TensorMap y_map;  // if kTmaStores
  Problem problem;
};

// What follows from the parameters.
constexpr bool kGrouped = GROUPED;
constexpr int kClusterSplit = WORKSPACE ? 1 : kSplit;
constexpr int kStepBytes = 32;
constexpr int kM16Tiles = kTileChannels / kMmaChannels, kN8Tiles = kTileTokens / 8;
constexpr int kPartWarps = kTransposed ? kTileTokens / 16 : kM16Tiles / kWarpM16Tiles;
constexpr int kMathWarps = kPartWarps * kParts, kMathThreads = 32 * kMathWarps;
static_assert(kM16Tiles % kWarpM16Tiles == 0 && kM16Tiles * kMmaChannels == kTileChannels);

// Math warps come first in a CTA. Each has kWarpM16Tiles m16 tiles, all of the tile's tokens, and
// every kParts-th k-tile, starting from its `part`. sm90_transposed.cuh divides a tile otherwise.
struct Thread {
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells ptxas that it is uniform
  int lane = threadIdx.x % 32;
  int part = kParts == 1 ? 0 : warp / kPartWarps;
  int first_m16 = (warp - part * kPartWarps) * kWarpM16Tiles;  // within the tile
};

// Element [m16][4 * n8 + i] is channel 2 * (lane / 4) + i / 2 of that m16 tile, and token
// 2 * (lane % 4) + i % 2 of that n8 tile. mma.sync, wgmma and tcgen05.ld agree on this.
using Accumulators = float[kWarpM16Tiles][4 * kN8Tiles];

// The named barriers. The entry files say who arrives at them.
constexpr int kSetupBarrier = 1, kMathBarrier = 2, kFirstWarpgroupBarrier = 3;
DEVICE void wait_for_setup() { bar_sync<kWorkingThreads>(kSetupBarrier); }
DEVICE void sync_math_warps() { bar_sync<kMathThreads>(kMathBarrier); }
DEVICE void sync_warpgroup() { bar_sync<128>(kFirstWarpgroupBarrier + threadIdx.x / 128); }

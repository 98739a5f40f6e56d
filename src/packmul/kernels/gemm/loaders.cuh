// The loaders: the stages of both operands in shared memory, and the warps that fill them.
//
// Weights and activations each have their own stages and loader. They become available at
// different times (under PDL, weights before the previous kernel ends and activations after it),
// and they need different depths.
#pragma once
#include "gemm/scheduler.cuh"
#include "ptx/memory.cuh"

// ---- Stages -------------------------------------------------------------------------------------

// One warp's position in a circular buffer. Each stage has two mbarriers: "full", which its
// consumers wait for, and "empty", which its producer waits for.
template <u32 kOffset, int kStages, u32 kStageBytes, u32 kBarriers, int kArrivals, int kReleases>
class Stages {
  int stage = 0;
  u32 phase = 0;

  static DEVICE u32 full_barrier(int stage) { return shared_base() + kBarriers + 16 * stage; }
  static DEVICE u32 empty_barrier(int stage) { return full_barrier(stage) + 8; }

 public:
  static DEVICE void init() {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier_init(full_barrier(stage), kArrivals);
      mbarrier_init(empty_barrier(stage), kReleases);
    }
  }

  // A loader warp sets up its own barriers, and so starts without waiting for anybody. Every other
  // warp calls `wait_for_setup` before it touches one.
  static DEVICE void set_up() {
    if (elect_sync()) {
      init();
      fence_proxy_async();
    }
    __syncwarp();
    bar_arrive<kWorkingThreads>(kSetupBarrier);
  }

  DEVICE int index() const { return stage; }
  DEVICE u32 data() const { return shared_base() + kOffset + stage * kStageBytes; }
  DEVICE u32 full() const { return full_barrier(stage); }
  DEVICE u32 empty() const { return empty_barrier(stage); }

  DEVICE void wait_full() const { mbarrier_wait(full(), phase); }
  // A new barrier counts the phase before its first as complete, so the first pass does not wait.
  DEVICE void wait_empty() const { mbarrier_wait(empty(), phase ^ 1); }

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

// One lane announces a stage's TMA bytes, but each lane reports its own cp.async.
constexpr bool kInputScales = kScaleWords > 0;
constexpr bool kLanesCopy = !kTmaActivations || kInputScales;
constexpr int kWeightArrivals = kTmaWeights ? 1 : 32;
constexpr int kActivationArrivals = kTmaActivations + kLanesCopy * 32 * kActivationWarps;

using WeightStages = Stages<kWeightsOffset, kWeightStages, kWeightStageBytes, kBarriersOffset,
                            kWeightArrivals, kWeightReleases>;
using ActivationStages =
    Stages<0, kActivationStages, kActivationStageBytes, kBarriersOffset + 16 * kWeightStages,
           kActivationArrivals, kActivationReleases>;

// ---- Weights ------------------------------------------------------------------------------------
//
// A stage holds the weight tiles of kParts consecutive k-tiles, as [part][m16 tile]. Those of one
// k-tile are adjacent in global memory too, so a part is one linear copy. Weight tiles past the
// edge of w are not loaded. Whatever lies in their place reaches only channels that are not stored.

// Bounds the stages that are requested but have not landed. The grid as a whole needs only enough
// of them to cover the memory's latency. More would just queue, with the first activations behind
// them: asking for all stages at once costs up to 3 us on an H100. CTAs with the same channels ask
// for the same stages, and so count as one.
class Throttle {
  WeightStages oldest;
  int credit;

 public:
  DEVICE explicit Throttle(const Problem& problem) {
    const int sharing = kGrouped ? 1 : min(count_m_tiles(problem), kWeightStages);
    const int stages = ceil_div(kGridStagesInFlight * sharing, min(gridDim.x, kResidentCtas));
    credit = min(kWeightStages, max(2, stages));
  }

  DEVICE void wait() {
    if (credit > 0) {
      --credit;
    } else {
      oldest.wait_full();
      oldest.advance();
    }
  }
};

// Weights that no other CTA wants should not push the activations out of the L2.
DEVICE u64 tile_policy(const Tile& tile) {
  return tile.reads_weights_once ? createpolicy_evict_first() : createpolicy_evict_normal();
}

// One lane asks TMA for up to kMost bytes, or else the whole warp copies them.
template <u32 kMost>
DEVICE void copy_weights(const WeightStages& stages, u32 to, const u8* from, u32 bytes, u64 policy,
                         int lane) {
  if constexpr (kTmaWeights) {
    if (kCtaGroup == 1 || bytes) cp_async_bulk(to, from, bytes, stages.full(), policy);
  } else {
#pragma unroll
    for (u32 at = 0; at < kMost; at += 16 * 32)
      if (at + 16 * lane < bytes) cp_async(to + 16 * lane + at, from + 16 * lane + at);
  }
}

#if BACKWARD
#include "gemm/backward_loader.cuh"
#else
constexpr u32 kPartBytes = kM16Tiles * kWeightTileBytes;
static_assert(kWeightStageBytes == kParts * kPartBytes);

// The weight loader's warp. Unless it needs a new routing, it never waits for the previous kernel,
// so its stages are already full when that kernel ends.
DEVICE void load_weights(const Problem& problem, int lane) {
  WeightStages::set_up();
  if (kTmaWeights && !elect_sync()) return;
  WeightStages stages;
  Throttle throttle(problem);
  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    const u32 bytes = tile.m16_tiles * kWeightTileBytes;
    const i64 pitch = scheduler.k_tile_pitch();
    const u8* source = tile.of_expert(problem, problem.weights) + tile.k_begin * pitch +
                       i64(tile.first_m16) * kWeightTileBytes;
    const u64 policy = tile_policy(tile);

#pragma unroll 1
    for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile += kParts) {
      const int parts = min(kParts, tile.k_end - k_tile);
      throttle.wait();
      stages.wait_empty();
      if constexpr (kTmaWeights) mbarrier_arrive_expect_tx(stages.full(), parts * bytes);
#pragma unroll
      for (int part = 0; part < kParts; ++part, source += pitch) {
        if (part > 0 && part >= parts) break;
        const u32 destination = stages.data() + part * kPartBytes;
        copy_weights<kPartBytes>(stages, destination, source, bytes, policy, lane);
      }
      if constexpr (!kTmaWeights) cp_async_mbarrier_arrive(stages.full());
      stages.advance();
    }
  }
  if constexpr (!kTmaWeights) cp_async_wait_all();
}

// Reads a math warp's weight tiles from the current stage into its decoders.
DEVICE void read_weights(Decoder (&decoders)[kWarpM16Tiles], const WeightStages& stages,
                         const Thread& me) {
  const u32 first = stages.data() + me.part * kPartBytes + me.first_m16 * kWeightTileBytes;
#pragma unroll
  for (int m16 = 0; m16 < kWarpM16Tiles; ++m16)
    decoders[m16].load(first + m16 * kWeightTileBytes, me.lane);
}
#endif

// ---- Activations --------------------------------------------------------------------------------
//
// A stage is a row of TMA boxes, each [token][128 bytes of K] with the 128-byte swizzle, which
// wgmma reads as it lies and ldmatrix reads without bank conflicts. A k-tile of FP4 has only 64
// bytes, and so have its rows and their swizzle. If each k-tile has scales of its own, they lie
// apart, as [stage][part][word][token].
//
// TMA cannot gather rows, so cp.async writes the same layout for kGathers, and for the kernels
// without TMA. Either way, columns past the edge of x are zeroed, since they reach real sums. Rows
// past the tile's last may hold anything: they reach only tokens that are not stored.

constexpr u32 kBoxRowBytes = kInputBits == 4 ? 64 : 128, kBoxBytes = kBoxTokens * kBoxRowBytes;
constexpr int kBoxSteps = kBoxRowBytes / kStepBytes, kBoxK = kBoxSteps * kStepK;
constexpr int kKTileBoxes = kTileK / kBoxK, kStageBoxes = kActivationStageBytes / kBoxBytes;
static_assert(kStageBoxes == kParts * kKTileBoxes || (kStageBoxes == 1 && kParts == 1));

// An element of x is what its tensor map counts: one value, or a byte with two of FP4.
constexpr int kElementK = kInputBits == 4 ? 2 : 1;
constexpr u64 kElementBytes = kElementK * kInputBits / 8;

// Where the 16 bytes lie that are number `chunk` in a row of a box. It repeats every 1024 bytes.
DEVICE u32 swizzled_offset(u32 row, u32 chunk) {
  return row * kBoxRowBytes + (chunk ^ row % 8 / (128 / kBoxRowBytes)) * 16;
}

// Where a part's boxes and scales begin in the current stage.
DEVICE u32 boxes_of(const ActivationStages& stages, int part) {
  return stages.data() + part * kKTileBoxes * kBoxBytes;
}
DEVICE u32 scales_of(const ActivationStages& stages, int part) {
  return shared_base() + kInputScalesOffset +
         (stages.index() * kParts + part) * 4 * kScaleWords * kScaleTokens;
}

// What an entry file may change about the loader. By default a CTA loads all of its tile's tokens,
// and keeps their scales in order.
struct WholeTile {
  static DEVICE const Tile& loaded_part(const Tile& tile) { return tile; }
  static DEVICE int scale_position(int token) { return token; }
};

// One warp's share of a tile's rows, for cp.async. In each pass it takes several rows, with a lane
// for each 16 bytes.
template <int kTokens>
class Rows {
  static constexpr int kRowLanes = kBoxRowBytes / 16, kWarpRows = 32 / kRowLanes;
  static constexpr int kPassRows = kWarpRows * kActivationWarps;
  static constexpr int kPasses = ceil_div(kTokens, kPassRows), kHeld = ceil_div(kPasses, kRowLanes);

  const Problem& problem;
  const Tile& tile;
  const int first_row, chunk;
  int sources[kHeld];  // the lanes of a row hold those of as many passes; -1 past the last row

  DEVICE int held_row(int i) const { return first_row + (kRowLanes * i + chunk) * kPassRows; }

 public:
  DEVICE Rows(const Problem& problem, const Tile& tile, int warp, int lane)
      : problem(problem), tile(tile), first_row(kWarpRows * warp + lane / kRowLanes),
        chunk(lane % kRowLanes) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      sources[i] = held_row(i) < tile.tokens ? tile.source(problem, held_row(i)) : -1;
  }

  // A CTA that loads only some tokens' values still needs the scales of all.
  DEVICE decltype(auto) of_whole(const Tile& whole_tile, int warp, int lane) const {
    if constexpr (kTokens == kTileTokens) return *this;
    else return Rows<kTileTokens>(problem, whole_tile, warp, lane);
  }

  DEVICE void copy_values(const ActivationStages& stages, int first_box, int boxes) const {
    const int column = first_box * kBoxK + chunk * (kBoxK / kRowLanes);
    const u8* x = problem.x + i64(column / kElementK) * kElementBytes;
    asm("" : "+l"(x));  // or its terms are added again for every row
    // The swizzle repeats after two passes.
    const u32 corners[] = {stages.data() + swizzled_offset(first_row, chunk),
                           stages.data() + swizzled_offset(first_row + kPassRows, chunk)};
    // Unrolled, since these few warps have to keep up with all the others.
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass % 4 == 0 && pass > 0 && pass * kPassRows >= tile.tokens) break;
      const int row = first_row + pass * kPassRows;
      const int held = sources[pass / kRowLanes];
      const int source =
          kGathers ? __shfl_sync(~0u, held, pass % kRowLanes, kRowLanes) : tile.first_token + row;
      const bool inside = kGathers ? source != -1 : row < tile.tokens;
      const u8* values = x + u64(u32(source)) * problem.x_pitch;
#pragma unroll
      for (int i = 0; i < kStageBoxes; ++i)
        cp_async_if(inside && (kParts == 1 || i < boxes),
                    corners[pass % 2] + pass / 2 * 2 * kPassRows * kBoxRowBytes + i * kBoxBytes,
                    values + i * kBoxRowBytes, column >= problem.k - i * kBoxK);
    }
  }

  // One instruction finds each token's address. The math warps leave this one so few issue slots
  // that, with more, it would set the pace of the whole kernel.
  template <class Layout>
  DEVICE void copy_scales(const ActivationStages& stages, int first_k_tile, int k_tiles) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part)
#pragma unroll
      for (int word = 0; word < kScaleWords; ++word) {
        const int index = kTokenScales + (first_k_tile + part) * kScaleWords + word;
        const u32 to = scales_of(stages, part) + 4 * word * kScaleTokens;
        const u8* words = problem.x_scales.words(index);
        asm("" : "+l"(words));
#pragma unroll
        for (int i = 0; i < kHeld; ++i)
          cp_async_b32_if(part < k_tiles && sources[i] != -1,
                          to + 4 * Layout::scale_position(held_row(i)),
                          problem.x_scales.at(sources[i], words));
      }
  }
};

// One TMA copy takes kTmaTokens rows: the whole box, unless M-tiles may be much shorter than that.
DEVICE void copy_boxes(const ActivationStages& stages, const TensorMap& x_map, const Tile& tile,
                       int first_box, int boxes) {
  const int tokens = kGrouped ? ceil_div(tile.tokens, kTmaTokens) * kTmaTokens : kBoxTokens;
  mbarrier_arrive_expect_tx(stages.full(), boxes * tokens * kBoxRowBytes);
#pragma unroll
  for (int token = 0; token < kBoxTokens; token += kTmaTokens)
#pragma unroll
    for (int i = 0; i < kStageBoxes; ++i)
      if (token < tokens && i < boxes)
        cp_async_bulk_tensor(stages.data() + i * kBoxBytes + token * kBoxRowBytes, x_map,
                             (first_box + i) * (kBoxK / kElementK), tile.first_token + token,
                             stages.full());
}

// The activation loader's warps, which `warp` counts. They carry both ends of PDL: they wait for
// the previous kernel before they read x, and near the end of K they let the next one start.
template <class Epilogue, class Layout = WholeTile>
DEVICE void load_activations(const Parameters& parameters, int warp, int lane) {
  const Problem& problem = parameters.problem;
  if (warp == 0) ActivationStages::set_up();
  else wait_for_setup();
  const bool elected = kTmaActivations && elect_sync(), copies = elected || kLanesCopy;
  if (!copies && !Epilogue::kPrefetches) return;
  if constexpr (kTmaActivations) prefetch_tensormap(parameters.x_map);

  ActivationStages stages;
  for (Scheduler scheduler(problem); scheduler.has_tile(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
    const Tile& loaded = Layout::loaded_part(tile);
    const Rows<kBoxTokens> rows(problem, loaded, warp, lane);
    const auto& scaled_rows = rows.of_whole(tile, warp, lane);
    const int end_box = tile.k_end * kKTileBoxes;
    const int trigger_box = scheduler.pdl_trigger(tile) * kKTileBoxes;
    griddepcontrol_wait();
#pragma unroll 1
    for (int box = tile.k_begin * kKTileBoxes; box < end_box; box += kStageBoxes) {
      const int boxes = kParts == 1 ? kStageBoxes : min(kStageBoxes, end_box - box);
      if (copies) stages.wait_empty();
      if constexpr (!kTmaActivations) rows.copy_values(stages, box, boxes);
      else if (elected) copy_boxes(stages, parameters.x_map, loaded, box, boxes);
      // With scales x has at most 8 bits, so a box is a k-tile.
      if constexpr (kInputScales) scaled_rows.template copy_scales<Layout>(stages, box, boxes);
      if constexpr (kLanesCopy) cp_async_mbarrier_arrive(stages.full());
      stages.advance();
      if (warp == 0)
        Epilogue::prefetch(problem, tile, kStageBoxes * kBoxK, (end_box - box) * kBoxK);
      if (box >= trigger_box) griddepcontrol_launch_dependents();
    }
  }
  if constexpr (kLanesCopy) cp_async_wait_all();
  if constexpr (kGrouped) griddepcontrol_wait();  // even if no CTA has a tile
}

// Rings of shared-memory slots, which loader warps fill and math warps drain.
//
// Weights and activations have a ring each. They become available at different times (weights
// before the previous kernel ends, activations after it), and they need different depths.
//
//   barrier   completes when                                 waited for by
//   full      the slot's copies have landed                  the math warps
//   empty     every math thread has finished with the slot   the loader
#pragma once
#include "gemm/problem.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

constexpr int kOpeningBarrier = 1;

// Called by every warp that opens no ring, before it touches one.
DEVICE void sync_opening() { bar_sync<kOpeningThreads>(kOpeningBarrier); }

DEVICE void sync_math_warps() { bar_sync<kMathThreads>(kOpeningBarrier + 1); }

// One warp's position in a ring.
template <u32 kOffset, int kSlots, u32 kSlotBytes, u32 kBarriers, int kArrivals, int kReleases>
class Ring {
  int slot = 0;
  u32 lap = 0;  // modulo 2

  static DEVICE u32 full_barrier(int slot) { return shared_base() + kBarriers + 16 * slot; }
  static DEVICE u32 empty_barrier(int slot) { return full_barrier(slot) + 8; }

 public:
  static DEVICE void init() {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      mbarrier_init(full_barrier(slot), kArrivals);
      mbarrier_init(empty_barrier(slot), kReleases);
    }
  }

  // Called by the ring's loader warp, which then starts without waiting for anybody.
  static DEVICE void open() {
    if (elect_sync()) {
      init();
      fence_proxy_async();
    }
    __syncwarp();
    bar_arrive<kOpeningThreads>(kOpeningBarrier);
  }

  DEVICE int index() const { return slot; }
  DEVICE u32 data() const { return shared_base() + kOffset + slot * kSlotBytes; }
  DEVICE u32 full() const { return full_barrier(slot); }
  DEVICE u32 empty() const { return empty_barrier(slot); }

  DEVICE void wait_full() const { mbarrier_wait(full(), lap); }
  // A new barrier counts the phase before its first as complete, so the first lap does not wait.
  DEVICE void wait_empty() const { mbarrier_wait(empty(), lap ^ 1); }

  DEVICE void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }
};

// One lane announces a slot's bulk copies; each lane reports its own cp.async.
constexpr bool kLanesCopy = !kBulkActivations || kBlockScales;
constexpr int kActivationArrivals = kBulkActivations + kLanesCopy * 32 * kCopyWarps;

using WeightRing = Ring<kWeightsOffset, kWeightSlots, kWeightSlotBytes, kBarriersOffset,
                        kBulkWeights ? 1 : 32, kWeightReleases>;
using ActivationRing = Ring<kActivationsOffset, kActivationSlots, kActivationSlotBytes,
                            kBarriersOffset + 16 * kWeightSlots, kActivationArrivals,
                            kActivationReleases>;

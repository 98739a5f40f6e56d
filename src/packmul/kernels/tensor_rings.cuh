// The two rings of the tcgen05 pipeline whose slots lie in tensor memory. columns.py places them.
//
//   barrier          completes when                                  waited for by
//   operands full    a block of K is decoded                         the MMA warp
//   operands empty   the MMAs that read the slot are done            the decoders
//   sums full        a tile's last MMA is done                       the math warps
//   sums empty       every math warp has read its lanes              the MMA warp
//
// In a pair, both blocks arrive at the even one's "operands full" and "sums empty", and its commits
// arrive in both.
#pragma once
#include "ptx/tcgen05.cuh"
#include "ring.cuh"

constexpr int kDecoderWarps = kTileStrips;

// The first of the block's columns.
DEVICE u32 allocation_address() { return shared_base() + kTensorBarriersOffset; }

// A warp that has finished its loads or stores tells the MMA warp so.
DEVICE void arrive_at_mma_warp(u32 barrier) {
  tcgen05_fence_before_sync();
  __syncwarp();
  if (!elect_sync()) return;
  if constexpr (kPair == 1) mbarrier_arrive(barrier);
  else mbarrier_arrive_cluster(mapa(barrier, 0));
}

template <u32 kColumn, int kSlots, u32 kSlotColumns, u32 kBarriers, int kArrivals, int kReleases>
class TensorRing : public Ring<0, kSlots, 0, kBarriers, kArrivals, kReleases> {
  u32 first;

 public:
  // Sees the lanes from `lane` on.
  DEVICE explicit TensorRing(u32 lane = 0) {
    ld_shared_b32(&first, allocation_address());
    first += lane * kTensorLane + kColumn;
  }

  DEVICE u32 data() const { return first + this->index() * kSlotColumns; }
};

// The odd block's MMA warp adds one arrival, for its half of the activations.
using OperandRing = TensorRing<kOperandsColumn, kOperandSlots, kOperandSlotColumns,
                               kTensorBarriersOffset + 16, kPair * kDecoderWarps + kPair - 1, 1>;
using SumRing = TensorRing<0, kSumSlots, kSumSlotColumns,
                           kTensorBarriersOffset + 16 + 16 * kOperandSlots, 1, kPair * kMathWarps>;

// The two rings that only the tcgen05 pipeline has. columns.py places their slots in tensor memory,
// except that with kViaShared those of operands lie in shared memory.
//
//   barrier          completes when                                  waited for by
//   operands full    a block of K is decoded                         the MMA warp
//   operands empty   the MMAs that read the slot are done            the decoders
//   sums full        the last MMA of a tile, or of a group, is done  the math warps
//   sums empty       every math warp has read its lanes              the MMA warp
//
// In a pair, both blocks arrive at the even one's "operands full" and "sums empty", and its commits
// arrive in both.
#pragma once
#include "gemm/activations.cuh"
#include "ptx/tcgen05.cuh"
#include "gemm/ring.cuh"

constexpr int kDecoderWarps = kTileStrips;
constexpr int kStepColumns = kStepBytes / 4;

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

// The descriptor of one step, in a row of boxes as activations.cuh lays them out.
template <int kRows>
DEVICE u64 step_descriptor(u32 boxes, int step) {
  constexpr auto kSwizzle =
      kBoxRowBytes == 128 ? MatrixDescriptor::k128Bytes : MatrixDescriptor::k64Bytes;
  const MatrixDescriptor first{
      .address = boxes, .stride_bytes = 8 * kBoxRowBytes, .swizzle = kSwizzle};
  const u32 offset = step / kBoxSteps * kRows * kBoxRowBytes + step % kBoxSteps * kStepBytes;
  return first.bits() + offset / 16;
}

template <u32 kColumn, int kSlots, u32 kSlotColumns, u32 kBarriers, int kArrivals, int kReleases>
class TensorRing : public Ring<0, kSlots, 0, kBarriers, kArrivals, kReleases> {
  u32 first;

 public:
  // Sees the lanes from this strip's on.
  DEVICE explicit TensorRing(int strip = 0) {
    ld_shared_b32(&first, allocation_address());
    first += strip * kMmaChannels * kTensorLane + kColumn;
  }

  DEVICE u32 data() const { return first + this->index() * kSlotColumns; }
};

constexpr u32 kOperandBarriers = kTensorBarriersOffset + 16;
// The odd block's MMA warp adds one arrival, for its half of the activations.
constexpr int kOperandArrivals = kPair * kDecoderWarps + kPair - 1;

// A decoder calls `store` with its strip's fragments, and `complete_stores` before it arrives.
// `weights` is operand A of one step.
template <bool kInSharedMemory>
struct Operands : TensorRing<kOperandsColumn, kOperandSlots, kOperandSlotColumns, kOperandBarriers,
                             kOperandArrivals, 1> {
  using TensorRing::TensorRing;

  DEVICE void store(const u32 (&a)[kTileSteps][4]) const {
    tcgen05_fence_after_sync();
#pragma unroll
    for (int step = 0; step < kTileSteps; step += 2)
      tcgen05_st_16x128b_x4(weights(step), a[step], a[step + 1]);
  }
  DEVICE void complete_stores() const { tcgen05_wait_st(); }
  DEVICE u32 weights(int step) const { return data() + step * kStepColumns; }
};

// A slot is a row of boxes like one of activations, with the lanes of tensor memory for its rows.
constexpr u32 kOperandBoxBytes = kTileChannels * kBoxRowBytes;
static_assert(kSharedOperandsOffset % 1024 == 0, "the swizzle repeats every 1024 bytes");

template <>
class Operands<true> : public Ring<kSharedOperandsOffset, kOperandSlots,
                                   kBlockBoxes * kOperandBoxBytes, kOperandBarriers,
                                   kOperandArrivals, 1> {
  const u32 corner;  // of this lane's 16 bytes in the first step

 public:
  DEVICE explicit Operands(int strip = 0)
      : corner(swizzled_offset(strip * kMmaChannels + threadIdx.x % 16, threadIdx.x / 16 % 2)) {}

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

using OperandRing = Operands<kViaShared>;
using SumRing = TensorRing<0, kSumSlots, kSumSlotColumns, kOperandBarriers + 16 * kOperandSlots, 1,
                           kPair * kMathWarps>;

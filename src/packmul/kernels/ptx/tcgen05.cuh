// The tensor cores of sm100, and their tensor memory: 128 lanes by 512 columns of 32 bits.
//
// kGroup is 1 for a CTA alone, or 2 for a 2-CTA MMA. One kernel cannot mix them.
#pragma once
#include "ptx/types.cuh"

// An address has the lane in its upper half, and the column in its lower.
constexpr u32 kTensorLane = 1 << 16;

// These three take one whole warp of each CTA. The address is written to shared memory.

template <int kGroup, int kColumns>
DEVICE void tcgen05_alloc(u32 destination) {
  static_assert(kColumns >= 32 && kColumns <= 512 && (kColumns & (kColumns - 1)) == 0);
  asm volatile("tcgen05.alloc.cta_group::%1.sync.aligned.shared::cta.b32 [%0], %2;"
               ::"r"(destination), "n"(kGroup), "n"(kColumns) : "memory");
}
template <int kGroup>
DEVICE void tcgen05_relinquish_alloc_permit() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kGroup));
}
template <int kGroup, int kColumns>
DEVICE void tcgen05_dealloc(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::%1.sync.aligned.b32 %0, %2;"
               ::"r"(address), "n"(kGroup), "n"(kColumns) : "memory");
}

// A barrier orders tensor memory only with one of these on each side of it.
DEVICE void tcgen05_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
DEVICE void tcgen05_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}
DEVICE void tcgen05_wait_ld() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
DEVICE void tcgen05_wait_st() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Arrives once this thread's earlier MMAs and copies are done: with kGroup 2, in both CTAs.
template <int kGroup>
DEVICE void tcgen05_commit(u32 barrier) {
  if constexpr (kGroup == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 ::"r"(barrier) : "memory");
  } else {
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster"
                 ".multicast::cluster.b64 [%0], %1;" ::"r"(barrier), "h"(u16(0b11)) : "memory");
  }
}

// Loads and stores. Warp w reaches only the 32 lanes from 32 * (w % 4) on.

// Two of mma.sync's A fragments, side by side: 16 lanes by 16 columns.
DEVICE void tcgen05_st_16x128b_x4(u32 address, const u32 (&a)[4], const u32 (&b)[4]) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x4.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};"
               ::"r"(address), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                 "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]) : "memory");
}
// A thread to a lane.
DEVICE void tcgen05_st_32x32b_x4(u32 address, const u32 (&a)[4]) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]) : "memory");
}
// Two of mma.sync's accumulator fragments: 16 lanes by 16 columns.
DEVICE void tcgen05_ld_16x256b_x2(float* d, u32 address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]),
                 "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]) : "r"(address) : "memory");
}

// mma.sync's A fragment, for an MMA that reads it from shared memory. Lane i gives the address of
// row i % 8 of register i / 8.
DEVICE void stmatrix_x4(u32 address, const u32 (&a)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]) : "memory");
}

// A K-major matrix in shared memory. Adding 1 to its bits moves it on by 16 bytes.
struct MatrixDescriptor {
  enum Swizzle : u64 { kNone = 0, k128Bytes = 2, k64Bytes = 4, k32Bytes = 6 };

  u32 address;
  u32 leading_bytes = 16;  // to the next 16 bytes of K; unused with a swizzle
  u32 stride_bytes;        // to the next eight rows
  Swizzle swizzle;

  DEVICE u64 bits() const {
    constexpr u64 kVersion = 1;
    return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | u64(stride_bytes >> 4) << 32 |
           kVersion << 46 | u64(swizzle) << 61;
  }
};

// Copies 32 rows of 16 bytes into four columns, once for each quarter of the lanes.
template <int kGroup>
DEVICE void tcgen05_cp_32x128b_warpx4(u32 address, u64 source) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;"
               ::"r"(address), "l"(source), "n"(kGroup) : "memory");
}

// The kinds of MMA. All take 32 bytes of K.
struct KindF16 { static constexpr char kName[] = "kind::f16"; };
struct KindF8 { static constexpr char kName[] = "kind::f8f6f4"; };
struct KindMxf8 { static constexpr char kName[] = "kind::mxf8f6f4.block_scale.block32"; };
struct KindMxf4 { static constexpr char kName[] = "kind::mxf4.block_scale.block32"; };
struct KindNvf4 { static constexpr char kName[] = "kind::mxf4nvf4.block_scale.block16"; };

// The shape and types of an MMA with K-major operands and fp32 sums. M counts both CTAs of a group.
struct InstructionDescriptor {
  u32 m, n, a_type, b_type;

  DEVICE u32 bits() const {
    constexpr u32 kF32Sums = 1;
    return common() | kF32Sums << 4;
  }

  // With block scales. Both operands' begin at the byte `first_scale` of their columns.
  DEVICE u32 scaled_bits(bool ue8m0, u32 first_scale) const {
    return common() | first_scale << 4 | ue8m0 << 23 | first_scale << 29;
  }

  DEVICE u32 common() const { return a_type << 7 | b_type << 10 | n / 8 << 17 | m / 16 << 24; }
};

// One thread issues an MMA, with kGroup 2 in the even CTA. `d` lies in tensor memory, and `b` in
// shared memory. A `u32` for `a` is an address in tensor memory, and a `u64` a matrix descriptor.

#define TCGEN05_MMA(operands)                       \
  "{\n.reg .pred adds;\nsetp.ne.u32 adds, %0, 0;\n" \
  "tcgen05.mma.cta_group::%1.%2 " operands ", adds;\n}"

template <int kGroup, class Kind>
DEVICE void tcgen05_mma(u32 d, u32 a, u64 b, u32 instruction, u32 adds) {
  asm volatile(TCGEN05_MMA("[%3], [%4], %5, %6")
               ::"r"(adds), "n"(kGroup), "C"(Kind::kName), "r"(d), "r"(a), "l"(b), "r"(instruction)
               : "memory");
}
template <int kGroup, class Kind>
DEVICE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, u32 adds) {
  asm volatile(TCGEN05_MMA("[%3], %4, %5, %6")
               ::"r"(adds), "n"(kGroup), "C"(Kind::kName), "r"(d), "l"(a), "l"(b), "r"(instruction)
               : "memory");
}

// Row r of an operand has its scales in lane r % 32 of every quarter, in column r / 32.
template <int kGroup, class Kind>
DEVICE void tcgen05_mma(u32 d, u32 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales,
                        u32 adds) {
  asm volatile(TCGEN05_MMA("[%3], [%4], %5, %6, [%7], [%8]")
               ::"r"(adds), "n"(kGroup), "C"(Kind::kName), "r"(d), "r"(a), "l"(b), "r"(instruction),
                 "r"(a_scales), "r"(b_scales) : "memory");
}

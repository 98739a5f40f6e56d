// What surrounds a wgmma. The instruction itself is generated, since its operand list varies.
#pragma once
#include "ptx/types.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kInFlight>
DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

// Keeps the compiler from moving a register's definition or use across this point. If one slipped
// inside a wgmma's lifetime, ptxas would serialise every wgmma in the kernel.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int kCount, class Value>
DEVICE void pin(Value* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// Describes rows of 128 bytes along K, as TMA with the 128-byte swizzle leaves them.
// Offsets count 16 bytes, and adding one to the descriptor moves it along K.
DEVICE u64 swizzled_descriptor(u32 address) {
  const u64 start = (address & 0x3ffff) >> 4;
  constexpr u64 kLeadingOffset = 1;           // unused when a step's K lies within one row
  constexpr u64 kStrideOffset = 8 * 128 / 16;  // from one group of eight rows to the next
  constexpr u64 kSwizzle128 = 1;
  return start | kLeadingOffset << 16 | kStrideOffset << 32 | kSwizzle128 << 62;
}

// Describes core matrices, of 8 rows by 16 bytes, that lie so many bytes apart along K and along N.
DEVICE u64 core_matrix_descriptor(u32 address, u32 k_pitch, u32 n_pitch) {
  return (address & 0x3ffff) >> 4 | u64(k_pitch / 16) << 16 | u64(n_pitch / 16) << 32;
}

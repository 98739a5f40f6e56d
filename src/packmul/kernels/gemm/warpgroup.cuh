// What the two main loops of the wgmma pipeline share: activation slots as operand B.
#pragma once
#include "gemm/activations.cuh"
#include "ptx/wgmma.cuh"
#include "gemm/weights.cuh"

static_assert(kPartWarps % 4 == 0 && kTileTokens % 8 == 0);
static_assert(kParts == 1 || !kPersistent, "a part with no block in the last slot never frees it");

// Returns the descriptor of this warpgroup's part of the ring's current slot, once that is full.
DEVICE u64 await_slot(const ActivationRing& activations, const Thread& me) {
  activations.wait_full();
  if constexpr (!kBulkActivations) fence_proxy_async();  // cp.async writes like an ordinary store
  return swizzled_descriptor(boxes_of(activations, me.part));
}

// What moves a descriptor on by so many tokens and steps.
DEVICE constexpr u32 descriptor_offset(int token, int step) {
  return (step / kBoxSteps * kBoxBytes + token * kBoxRowBytes + step % kBoxSteps * kStepBytes) / 16;
}

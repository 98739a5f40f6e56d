// How CTAs that are no cluster meet without a wait: each publishes its work and counts itself in,
// and the last to arrive goes on with the work of all.
#pragma once
#include "gemm/params.cuh"
#include "ptx/atomic.cuh"

// Counts kCtas CTAs, in memory that nobody has cleared: that would take a launch of its own, and
// counters that outlive a call could not serve two streams. So a word counts only if it carries a
// tag, which the first CTA puts there and the last takes away again.
//
// Read as fp16, bf16 or fp32, the tag is all NaNs, of a kind that no arithmetic makes. Random bits
// would match its 60 once in 10**18 times.
template <int kCtas>
class Arrivals {
  static constexpr u64 kTag = 0x7fd5'7fe3'7fc9'7fb0, kCountMask = 15;
  static_assert(kCtas - 1 <= kCountMask);

  u64 seen;

 public:
  // Comes first, and early enough to hide its latency.
  DEVICE void look_at(const u64* word) { seen = threadIdx.x == 0 ? ld_relaxed_gpu(word) : 0; }

  // Publishes what the math warps have written. If it returns true, they can read what all have.
  DEVICE bool is_last(u64* word) const {
    // This fails only if another CTA has tagged the word, which then stays so until we have come.
    if (threadIdx.x == 0 && (seen & ~kCountMask) != kTag) atom_cas_relaxed_gpu(word, seen, kTag);
    // One thread's release and acquire serve all, since a barrier comes before and after them.
    sync_math_warps();
    const bool last = threadIdx.x == 0 && atom_add_acq_rel_gpu(word, 1) == kTag + kCtas - 1;
    if (last) st_relaxed_gpu(word, 0);
    return bar_red_or<kMathThreads>(kMathBarrier, last);
  }
};

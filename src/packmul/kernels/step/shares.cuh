// A share of an attention's result: what some of the keys give to four channels of one head.
//
// Warps, CTAs and clusters each make shares, and they are merged in that order, so bits repeat. In
// memory, a head's shares are a row: kWidth sums, and then `top` and `total`.
#pragma once
#include "ptx/math.cuh"
#include "step/vectors.cuh"

constexpr int kRowVectors = kWidth / 4, kShareFloats = kWidth + 4;
constexpr float kNoScore = -1e30f;  // finite, so that the difference of two is no NaN

struct Share {
  float4 sums = {};      // of the values, each times 2 ** (score - top)
  float top = kNoScore;  // the largest score
  float total = 0;       // of those factors

  // `load(i)` gives the row's `i`-th four floats.
  template <class Load>
  static DEVICE Share of_row(int vector, Load load) {
    const float4 sums = load(vector), last = load(kRowVectors);
    return {sums, last.x, last.y};
  }

  template <class Store>
  DEVICE void to_row(int vector, Store store) const {
    store(vector, sums);
    if (vector == 0) store(kRowVectors, float4{top, total});
  }

  DEVICE Four result() const { return rounded(sums * splat(rcp_approx_ftz(total))); }
};

// Merges `share(0)` to `share(kCount - 1)`, which are all loaded before any is used.
template <int kCount, class Source>
DEVICE Share merged(Source share) {
  Share shares[kCount], whole;
#pragma unroll
  for (int i = 0; i < kCount; ++i) shares[i] = share(i);
#pragma unroll
  for (const Share& each : shares) whole.top = fmaxf(whole.top, each.top);
#pragma unroll
  for (const Share& each : shares) {
    const float factor = ex2_approx_ftz(each.top - whole.top);
    whole.sums = whole.sums + each.sums * splat(factor);
    whole.total += each.total * factor;
  }
  return whole;
}

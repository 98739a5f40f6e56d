// Reductions within a thread and within a warp. Both join neighbours first, so together they make
// one binary tree over adjacent channels, however those are dealt out to threads.
#pragma once
#include "epilogue/vectors.cuh"

struct Sum {
  static DEVICE float identity() { return 0; }
  static DEVICE float join(float a, float b) { return op::add(a, b); }
};
struct Amax {
  static DEVICE float identity() { return __uint_as_float(0xff800000); }  // minus infinity
  static DEVICE float join(float a, float b) { return op::maximum(a, b); }
};
struct Amin {
  static DEVICE float identity() { return -Amax::identity(); }
  static DEVICE float join(float a, float b) { return op::minimum(a, b); }
};

// Joins neighbours until kLeft elements remain.
template <class Op, int kLeft = 1, int kCount>
DEVICE auto fold(const Vector<kCount>& vector) {
  if constexpr (kCount <= kLeft) return vector;
  else return fold<Op, kLeft>(each<Op::join>(pick<2, 0>(vector), pick<2, 1>(vector)));
}

// Every lane gets the result for its aligned set of kLanes lanes.
template <class Op, int kLanes>
DEVICE float across_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = Op::join(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// A group never crosses the edge of a tile or of the result, so it needs no mask.
template <int kSpan, int kCount>
DEVICE auto group_amax(const Vector<kCount>& vector) {
  auto result = fold<Amax, vector_items(kSpan)>(vector);
  result.values[0] = across_lanes<Amax, kSpan / kVectorChannels>(result.values[0]);
  return result;
}

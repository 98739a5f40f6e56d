// What a generated epilogue computes with: a value of the graph over a few adjacent channels.
#pragma once
#include "epilogue/functions.cuh"

// The elements share the vector's channels evenly, so a gate has half as many as the sums, and a
// token's scale has one.
template <int kCount>
struct Vector {
  float values[kCount];

  // Element `i`, as seen from a vector of `count`.
  DEVICE float at(int i, int count) const { return values[i * kCount / count]; }
};

template <class... Others>
__host__ __device__ constexpr int gcd(int a, Others... others) {
  const int all[] = {a, int(others)...};
  for (int b : all)
    while (const int rest = b) b = a % rest, a = rest;
  return a;
}

// The elements in a vector of a value that changes every `span` channels, or never if that is 0.
__host__ __device__ constexpr int vector_items(int span) {
  return kVectorChannels / gcd(kVectorChannels, span);
}

// Where a vector lies in the result.
struct Place {
  int token;
  u32 channel, n;  // the first one, and how many there are in all
  bool wanted;  // its first element exists, and is this thread's
  int stride;  // in tokens, to the thread's next vector

  DEVICE u32 channel_of(int i, int count) const { return channel + i * (kVectorChannels / count); }
  DEVICE bool inside(int i, int count) const {
    return wanted && (i == 0 || channel_of(i, count) < n);
  }

  // An element that spans several vectors counts only in the first.
  template <int kSpan>
  DEVICE bool begins() const {
    if constexpr (kSpan == 0) return channel == 0;
    else return kSpan <= kVectorChannels || channel % kSpan == 0;
  }
};

// Takes counts, which are powers of two, joined by `|`.
__host__ __device__ constexpr int largest(int counts) {
  return counts >= 8 ? 8 : counts >= 4 ? 4 : counts >= 2 ? 2 : 1;
}

template <auto kFunction, int... kCounts>
DEVICE auto each(const Vector<kCounts>&... inputs) {
  constexpr int kCount = largest((kCounts | ...));
  Vector<kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result.values[i] = kFunction(inputs.at(i, kCount)...);
  return result;
}

// vector[kFirst::kStep]
template <int kStep, int kFirst, int kCount>
DEVICE Vector<kCount / kStep> pick(const Vector<kCount>& vector) {
  Vector<kCount / kStep> result;
#pragma unroll
  for (int i = 0; i < kCount / kStep; ++i) result.values[i] = vector.values[i * kStep + kFirst];
  return result;
}

// Both halves of each group of kSpan channels get the values of half kIndex.
template <int kSpan, int kIndex, int kCount>
DEVICE Vector<kCount> half(const Vector<kCount>& vector) {
  constexpr int kItems = kSpan / 2 * kCount / kVectorChannels, kLanes = kItems / kCount;  // of one
  const int lane = (threadIdx.x % 32 & ~kLanes) | kIndex * kLanes;
  Vector<kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kLanes == 0) result.values[i] = vector.values[(i & ~kItems) | kIndex * kItems];
    else result.values[i] = __shfl_sync(~0u, vector.values[i], lane);
  }
  return result;
}

// The pieces take turns, for kSpan channels each.
template <int kSpan, int... kCounts>
DEVICE auto merge(const Place& place, const Vector<kCounts>&... pieces) {
  constexpr int kCount = largest((vector_items(kSpan) | ... | kCounts));
  Vector<kCount> result = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    __builtin_assume(place.channel % kVectorChannels == 0);
    int turn = place.channel_of(i, kCount) / kSpan % sizeof...(pieces);
    ((result.values[i] = turn-- == 0 ? pieces.at(i, kCount) : result.values[i]), ...);
  }
  return result;
}

// Reductions within a thread and within a warp. Both join neighbours first, so together they make
// one binary tree over adjacent channels, however those are dealt out to threads.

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

// Every lane gets the result for its aligned set of kLanes lanes. So many of them, kCopies, begin
// with the same value, which counts once.
template <class Op, int kLanes, int kCopies = 1>
DEVICE float across_lanes(float value) {
#pragma unroll
  for (int distance = kCopies; distance < kLanes; distance *= 2)
    value = Op::join(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// A group never crosses the edge of a tile or of the result, so it needs no mask.
template <class Op, int kSpan, int kItemSpan = 1, int kCount>
DEVICE auto over_group(const Vector<kCount>& vector) {
  constexpr int kLanes = kSpan / kVectorChannels, kCopies = ceil_div(kItemSpan, kVectorChannels);
  auto result = fold<Op, vector_items(kSpan)>(vector);
  result.values[0] = across_lanes<Op, kLanes, kCopies>(result.values[0]);
  return result;
}

// What a generated epilogue computes with: a value of the graph over one run of adjacent channels.
#pragma once
#include "functions.cuh"
#include "ptx/global.cuh"

// The elements share the run's channels evenly, so a gate has half as many as the sums, and a
// token's scale has one.
template <int kCount>
struct Run {
  float values[kCount];

  // Element `i`, as seen from a run of `count`.
  DEVICE float at(int i, int count) const { return values[i * kCount / count]; }
};

// The elements in a run of a value that changes every `span` channels, or never if that is 0.
__host__ __device__ constexpr int run_count(int span) {
  return span % kRunChannels == 0 ? 1 : kRunChannels / (span & -span);
}

// Where a run lies in the result.
struct Place {
  int token;
  u32 channel, n;  // the first one, and how many there are in all
  bool wanted;  // the token exists, and is this thread's

  DEVICE u32 channel_of(int i, int count) const { return channel + i * (kRunChannels / count); }
  DEVICE bool inside(int i, int count) const { return wanted && channel_of(i, count) < n; }
};

template <auto kFunction, int... kCounts>
DEVICE auto each(const Run<kCounts>&... inputs) {
  constexpr int kAll = (kCounts | ...);  // powers of two, of which the largest is wanted
  constexpr int kCount = kAll >= 8 ? 8 : kAll >= 4 ? 4 : kAll >= 2 ? 2 : 1;
  Run<kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result.values[i] = kFunction(inputs.at(i, kCount)...);
  return result;
}

// run[kFirst::kStep]
template <int kStep, int kFirst, int kCount>
DEVICE Run<kCount / kStep> pick(const Run<kCount>& run) {
  Run<kCount / kStep> result;
#pragma unroll
  for (int i = 0; i < kCount / kStep; ++i) result.values[i] = run.values[i * kStep + kFirst];
  return result;
}

// A run of an operand or an output, as it lies in memory. A load only asks for the bits, so its
// latency is not paid until `values` is called. `address(channel)` points to an element.
//
// kPacked promises that every run is whole, dense and aligned. Others move element by element.
template <class Type, int kSpan, bool kPacked>
class Stored {
  static constexpr int kCount = run_count(kSpan), kItemBytes = sizeof(typename Type::Bits);
  // A piece is what one instruction moves.
  static constexpr int kPieceItems = !kPacked ? 1 : kCount * kItemBytes > 16 ? kCount / 2 : kCount;
  static constexpr int kPieceBytes = kPieceItems * kItemBytes;
  u32 pieces[kCount / kPieceItems][ceil_div(kPieceBytes, 4)];

 public:
  template <class Address>
  DEVICE void load(const Place& place, Address address) {
    *this = {};
#pragma unroll
    for (int i = 0; i < kCount; i += kPieceItems)
      ld_global_if<kPieceBytes>(place.inside(i, kCount), pieces[i / kPieceItems],
                                address(place.channel_of(i, kCount)));
  }

  DEVICE Run<kCount> values() const {
    Run<kCount> run;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int byte = i % kPieceItems * kItemBytes;
      run.values[i] = Type::widen(pieces[i / kPieceItems][byte / 4] >> byte % 4 * 8);
    }
    return run;
  }

  // An element that spans several runs is stored by the first.
  template <int kGiven, class Address>
  static DEVICE void store(const Place& place, const Run<kGiven>& run, Address address) {
    const bool first = kCount > 1 || (kSpan ? place.channel % kSpan : place.channel) == 0;
    constexpr bool kInPairs = kPieceItems > 1 && requires { Type::pack(0.f, 0.f); };
    Stored bits = {};
#pragma unroll
    for (int i = 0; i < kCount; i += kInPairs ? 2 : 1) {
      const int byte = i % kPieceItems * kItemBytes;
      u32 narrow;
      if constexpr (kInPairs) narrow = Type::pack(run.at(i, kCount), run.at(i + 1, kCount));
      else narrow = Type::narrow(run.at(i, kCount));
      bits.pieces[i / kPieceItems][byte / 4] |= narrow << byte % 4 * 8;
    }
#pragma unroll
    for (int i = 0; i < kCount; i += kPieceItems)
      st_global_if<kPieceBytes>(first && place.inside(i, kCount),
                                address(place.channel_of(i, kCount)), bits.pieces[i / kPieceItems]);
  }
};

// How ranks add up their matmuls. Each has an inbox that all of them can write to:
//
//   Header | half 0: a slot for each rank | half 1: the same
//
// A slot holds one rank's fp32 sums as [token][vector of four channels]. A call is two kernels:
//
//   send.cuh  the matmul's epilogue, stores each vector into its slot of every inbox
//   sum.cuh   waits for the vectors of all ranks, adds them, and empties their places
//
// A word is its own signal: it has arrived once it is not kEmpty. So nothing needs a fence, the
// ranks' tiles need not match, and a call leaves no trace that a later one's shape could disturb.
//
// Calls use the halves in turn, and two are enough. A rank sends call t + 2 only after it has
// summed t + 1. That took every peer's t + 1, which a peer sends only once its kernel that emptied
// t has ended, and so has its stores in the memory where they belong.
//
// A rank that gives up waiting would break that chain. So it marks every header as failed, for
// good, and a rank that finds the mark sends nothing more and returns NaN.
#pragma once
#include "ptx/system.cuh"

// A NaN. Senders turn it into the NaN below it.
constexpr u32 kEmpty = 0xffffffff;

struct Turn {
  u32 half;
  u32 failure;  // 0, or 1 more than a rank that did not arrive
};

// The turn lives on the device, so that a captured graph moves it on. The matmul reads `next` and
// copies it to `current`; the sum reads `current` and advances `next`. Thus no CTA has to know
// when the others of its kernel have read.
struct Header {
  Turn next, current;
};

// `INBOXES` in __init__.py packs it.
struct Inboxes {
  Header* headers[kRanks];  // this rank's first, so that ranks do not all write to one at once
  u32 rank, slot_vectors;

  DEVICE Header& own() const { return *headers[0]; }

  // Counts vectors from the start of any inbox.
  DEVICE u32 slot(u32 half, u32 sender) const {
    return kHeaderBytes / sizeof(uint4) + (half * kRanks + sender) * slot_vectors;
  }
  DEVICE uint4* run(int inbox, u32 index) const {
    return reinterpret_cast<uint4*>(headers[inbox]) + index;
  }
};

// A tile's share of the reductions that span tiles. totals.cuh finishes them.
//
// Each reduction has a matrix in the call's workspace, with one row for each element of its result:
//
//   over       rows          columns
//   channels   tokens        segments: the channels that adjacent lanes of one warp hold
//   tokens     channels      sets: the tokens that one CTA stores of one M-tile
//   both       one           segments by sets
//
// Every cell is written exactly once, so the workspace needs no clearing and no atomics.
#pragma once
#include "epilogue/matrix.cuh"
#include "gemm/reduce.cuh"

// A thread keeps its channels for the whole tile. In each round, the CTA covers kRows tokens.
using Round = Rounds<kVectorChannels>;
constexpr int kRowVectors = Round::kRowVectors, kRows = kMathThreads / kRowVectors;
static_assert(kRows * kRowVectors == kMathThreads);

constexpr int kSegmentLanes = gcd(kRowVectors, 32);

template <int kSpan>
DEVICE Matrix<F32, false, Term<kSpan>> as_matrix(const Partials& partials) {
  return {partials.data, {partials.steps[0], partials.steps[1]}};
}
DEVICE auto as_segments(const Partials& partials) {
  return as_matrix<kSegmentLanes * kVectorChannels>(partials);
}

// Drops what lies outside the result, and the copies of an element that spans several vectors.
template <class Op, int kSpan, int kCount>
DEVICE Vector<kCount> masked(const Place& place, Vector<kCount> vector) {
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    if (!place.inside(i, kCount) || !place.begins<kSpan>()) vector.values[i] = Op::identity();
  return vector;
}

template <class Op, int kCount>
DEVICE Vector<1> over_segment(const Vector<kCount>& vector) {
  return {across_lanes<Op, kSegmentLanes>(fold<Op>(vector).values[0])};
}

// A reduction over each token's row of an operand. The math threads share that work before the main
// loop, while the first activations are on their way, and leave the results in shared memory.
constexpr int kOperandRowBytes = 4 * kOperandRows * kTileTokens;

template <int kIndex>
class OperandRows {
  int first_token;

  static DEVICE u32 address(int token) {
    return shared_base() + kEpilogueOffset + 4 * (kIndex * kTileTokens + token);
  }

 public:
  template <class OverRow>
  DEVICE void reduce(const Tile& tile, OverRow over_row) {
    first_token = tile.first_token;
    if constexpr (kPersistent) sync_math_warps();  // the previous tile's have been read
    constexpr int kWarpRows = 32 / kTokenLanes;
#pragma unroll 1
    for (int row = threadIdx.x / 32 * kWarpRows; OwnTokens::at(row) < tile.tokens;
         row += kMathWarps * kWarpRows) {
      const int token = OwnTokens::at(row + threadIdx.x % 32 / kTokenLanes);
      const float result = over_row(first_token + min(token, tile.tokens - 1));
      if (token < tile.tokens && threadIdx.x % kTokenLanes == 0)
        st_shared_b32(address(token), F32::narrow(result));
    }
  }

  // The math warps have met since `reduce`, to add up their sums.
  DEVICE Vector<1> at(const Place& place) const {
    u32 bits = 0;
    if (place.wanted) ld_shared_b32(&bits, address(place.token - first_token));
    return {F32::widen(bits)};
  }
};

template <class Op, int kSpan>
class OverChannels {
  Cursor cursor;

 public:
  DEVICE void open(const Partials& partials, const Place& place) {
    cursor = as_segments(partials).seek(place);
  }

  template <int kCount>
  DEVICE void add(const Partials& partials, const Place& place, const Vector<kCount>& vector) {
    const auto cells = as_segments(partials);
    cells.store(place, cells.next(cursor, place),
                over_segment<Op>(masked<Op, kSpan>(place, vector)));
  }

  DEVICE void close(const Partials&, const Place&) {}
};

template <class Op, int kSpan, bool kAndChannels>
class OverTokens {
  static constexpr int kCount = vector_items(kSpan);
  Vector<kCount> held;

 public:
  DEVICE void open(const Partials&, const Place&) {
#pragma unroll
    for (float& value : held.values) value = Op::identity();
  }

  DEVICE void add(const Partials&, const Place& place, const Vector<kCount>& vector) {
    held = each<Op::join>(held, masked<Op, kSpan>(place, vector));
  }

  // `place` has the index of the set for its token, and is wanted only in the first row of threads.
  DEVICE void close(const Partials& partials, const Place& place) {
    join_rows();
    if constexpr (kAndChannels) {
      const auto cells = as_segments(partials);
      cells.store(place, cells.seek(place), over_segment<Op>(held));
    } else {
      const auto cells = as_matrix<kSpan>(partials);
      cells.store(place, cells.seek(place), held);
    }
  }

 private:
  DEVICE void join_rows() {
    // Volatile accesses keep their place between the barriers.
    using Row = volatile float[kMathThreads];
    Row* table = reinterpret_cast<Row*>(dynamic_shared + kEpilogueOffset + kOperandRowBytes);
    const int column = threadIdx.x % kRowVectors;
    sync_math_warps();  // the previous reduction has been read
#pragma unroll
    for (int i = 0; i < kCount; ++i) table[i][threadIdx.x] = held.values[i];
    sync_math_warps();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      held.values[i] = Op::identity();
#pragma unroll 8
      for (int row = 0; row < kRows; ++row)
        held.values[i] = Op::join(held.values[i], table[i][row * kRowVectors + column]);
    }
  }
};

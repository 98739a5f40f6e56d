// The operands and outputs of a generated epilogue, as functions of a token and a channel.
#pragma once
#include "ptx/global.cuh"
#include "epilogue/vectors.cuh"

// One digit of the channel's number. A size of 0 never wraps.
template <int kTermSpan, int kSize = 0>
struct Term {
  static constexpr int kSpan = kTermSpan;
  static DEVICE u32 of(u32 channel) { return kSize ? channel / kSpan % kSize : channel / kSpan; }
};

// The address of a thread's next vector. Stepping it costs two instructions and two registers. Left
// to itself, the compiler works out every address of a tile in advance, and spills.
using Cursor = u64;

constexpr int kTokenLanes = 8;  // that reduce a row together, in an order that no config changes

// kPacked promises that every vector is whole, dense and aligned. Others move element by element.
template <class Type, bool kPacked, class... Terms>
struct Matrix {
  using Bits = typename Type::Bits;
  Bits* data;
  i64 steps[1 + sizeof...(Terms)];  // in elements: for a token, then for each term

  static constexpr int kSpan = gcd(0, Terms::kSpan...), kCount = vector_items(kSpan);
  // An access is what one instruction moves.
  static constexpr int kAccessItems = kPacked ? gcd(kCount, 16 / sizeof(Bits)) : 1;
  static constexpr int kAccessBytes = kAccessItems * sizeof(Bits);

  // A vector as it lies in memory. A load's latency is not paid until `values` is called.
  struct Raw {
    u32 accesses[kCount / kAccessItems][ceil_div(kAccessBytes, 4)];

    DEVICE Vector<kCount> values() const {
      Vector<kCount> vector;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int byte = i % kAccessItems * sizeof(Bits);
        vector.values[i] = Type::widen(accesses[i / kAccessItems][byte / 4] >> byte % 4 * 8);
      }
      return vector;
    }
  };

  DEVICE Cursor seek(const Place& place) const {
    return Cursor(data + place.token * steps[0] + offset(place.channel));
  }

  // Returns the cursor as it was, and moves it on to the thread's next vector.
  DEVICE Cursor next(Cursor& cursor, const Place& place) const {
    const Cursor present = cursor;
    cursor += place.stride * steps[0] * sizeof(Bits);
    asm("" : "+l"(cursor));  // hides that it could be had by a multiplication
    return present;
  }

  template <bool kOnce = false>  // no other thread reads these elements
  DEVICE Raw load(const Place& place, Cursor at) const {
    Raw raw = {};
#pragma unroll
    for (int i = 0; i < kCount; i += kAccessItems)
      ld_global_if<kAccessBytes, kOnce>(place.inside(i, kCount), raw.accesses[i / kAccessItems],
                                       element(place, at, i));
    return raw;
  }

  template <int kGiven>
  DEVICE void store(const Place& place, Cursor at, const Vector<kGiven>& vector) const {
    constexpr bool kInPairs = kAccessItems > 1 && requires { Type::pack(0.f, 0.f); };
    Raw raw = {};
#pragma unroll
    for (int i = 0; i < kCount; i += kInPairs ? 2 : 1) {
      u32 bits;
      if constexpr (kInPairs) bits = Type::pack(vector.at(i, kCount), vector.at(i + 1, kCount));
      else bits = Type::narrow(vector.at(i, kCount));
      const int byte = i % kAccessItems * sizeof(Bits);
      raw.accesses[i / kAccessItems][byte / 4] |= bits << byte % 4 * 8;
    }
#pragma unroll
    for (int i = 0; i < kCount; i += kAccessItems)
      st_global_if<kAccessBytes>(place.inside(i, kCount) && place.begins<kSpan>(),
                                element(place, at, i), raw.accesses[i / kAccessItems]);
  }

  // Reduces the kLength elements that a token has along the only term. The whole warp calls it.
  template <class Op, int kLength>
  DEVICE float over_row(int token) const {
    constexpr int kBatch = 8;  // loads in flight
    float result = Op::identity();
#pragma unroll 1
    for (int first = 0; first < kLength; first += kBatch * kTokenLanes) {
      u32 bits[kBatch] = {};
      const int own = first + threadIdx.x % kTokenLanes;
#pragma unroll
      for (int i = 0, at = own; i < kBatch; ++i, at += kTokenLanes)
        ld_global_if<sizeof(Bits), false>(at < kLength, bits + i,
                                          data + token * steps[0] + at * steps[1]);
#pragma unroll
      for (int i = 0, at = own; i < kBatch; ++i, at += kTokenLanes)
        if (at < kLength) result = Op::join(result, Type::widen(bits[i]));
    }
    return across_lanes<Op, kTokenLanes>(result);
  }

 private:
  DEVICE i64 offset(u32 channel) const {
    i64 sum = 0;
    int term = 0;
    ((sum += Terms::of(channel) * steps[++term]), ...);
    return sum;
  }

  DEVICE Bits* element(const Place& place, Cursor at, int i) const {
    const i64 distance = offset(place.channel_of(i, kCount)) - offset(place.channel);
    return reinterpret_cast<Bits*>(at) + (kPacked ? i : distance);
  }
};

// One reduction's part of the workspace. partials.cuh writes it, and totals.cuh reads it.
struct Partials {
  F32::Bits* data;
  i64 steps[2];  // for a token or a set of them; for a channel or a segment
  i64 row_cells, unit;
};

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

// The address of a thread's next run. Stepping it costs two instructions and two registers. Left to
// itself, the compiler works out every address of a tile in advance, and spills.
using Cursor = u64;

// kPacked promises that every run is whole, dense and aligned. Others move element by element.
template <class Type, bool kPacked, class... Terms>
struct Matrix {
  using Bits = typename Type::Bits;
  Bits* data;
  i64 steps[1 + sizeof...(Terms)];  // in elements: for a token, then for each term

  static constexpr int kSpan = gcd(0, Terms::kSpan...), kCount = run_count(kSpan);
  // A piece is what one instruction moves.
  static constexpr int kPieceItems = kPacked ? gcd(kCount, 16 / sizeof(Bits)) : 1;
  static constexpr int kPieceBytes = kPieceItems * sizeof(Bits);

  // A run as it lies in memory. A load's latency is not paid until `values` is called.
  struct Raw {
    u32 pieces[kCount / kPieceItems][ceil_div(kPieceBytes, 4)];

    DEVICE Vector<kCount> values() const {
      Vector<kCount> run;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int byte = i % kPieceItems * sizeof(Bits);
        run.values[i] = Type::widen(pieces[i / kPieceItems][byte / 4] >> byte % 4 * 8);
      }
      return run;
    }
  };

  DEVICE Cursor seek(const Place& place) const {
    return Cursor(data + place.token * steps[0] + offset(place.channel));
  }

  // Returns the cursor as it was, and moves it on to the thread's next run.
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
    for (int i = 0; i < kCount; i += kPieceItems)
      ld_global_if<kPieceBytes, kOnce>(place.inside(i, kCount), raw.pieces[i / kPieceItems],
                                       element(place, at, i));
    return raw;
  }

  template <int kGiven>
  DEVICE void store(const Place& place, Cursor at, const Vector<kGiven>& run) const {
    constexpr bool kInPairs = kPieceItems > 1 && requires { Type::pack(0.f, 0.f); };
    Raw raw = {};
#pragma unroll
    for (int i = 0; i < kCount; i += kInPairs ? 2 : 1) {
      u32 bits;
      if constexpr (kInPairs) bits = Type::pack(run.at(i, kCount), run.at(i + 1, kCount));
      else bits = Type::narrow(run.at(i, kCount));
      const int byte = i % kPieceItems * sizeof(Bits);
      raw.pieces[i / kPieceItems][byte / 4] |= bits << byte % 4 * 8;
    }
#pragma unroll
    for (int i = 0; i < kCount; i += kPieceItems)
      st_global_if<kPieceBytes>(place.inside(i, kCount) && place.begins<kSpan>(),
                                element(place, at, i), raw.pieces[i / kPieceItems]);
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
  i64 steps[2];  // for a token or a slot; for a channel or a segment
  i64 row_cells, unit;
};

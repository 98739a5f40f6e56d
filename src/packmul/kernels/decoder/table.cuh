// Formats that are a table of values: one load looks up two codes.
//
// Shared memory holds an entry for every pair of codes, once for each lane, as [pair][lane]. So no
// two lanes meet in a bank.
#pragma once
#include "ptx/bits.cuh"
#include "ptx/memory.cuh"

constexpr u32 kEntryBytes = 4 * 32;

// The format's values in x's type, four to a word.
struct Values {
  u64 a, b, c, d;

  DEVICE u16 operator[](int code) const {
    return (code & 8 ? (code & 4 ? d : c) : (code & 4 ? b : a)) >> 16 * (code & 3);
  }
};

template <int kBits>
DEVICE void fill_table(u32 table, Values values, int thread, int threads) {
  for (int pair = thread; pair < 1 << 2 * kBits; pair += threads) {
    const u32 entry = values[pair % (1 << kBits)] | values[pair >> kBits] << 16;
#pragma unroll
    for (int i = 0; i < 8; ++i)  // neighbours start in different banks
      st_shared_splat_b128(table + pair * kEntryBytes + (pair + i) % 8 * 16, entry);
  }
}

// `column` is the address of the lane's first entry. A dot product picks the byte and scales it.
DEVICE u32 look_up(u32 column, u32 pairs, int byte) {
  u32 entry;
  ld_shared_b32(&entry, dp4a(pairs, kEntryBytes << 8 * byte, column));
  return entry;
}

DEVICE u32 exchange(u32& held, u32 next) {
  const u32 value = held;
  held = next;
  return value;
}

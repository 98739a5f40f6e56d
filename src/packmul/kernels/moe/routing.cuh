// Which expert each row of a grouped matmul belongs to. sort.cuh works that out on the device.
#pragma once
#include "ptx/types.cuh"

// Expert ids or offsets, as the user gave them. They may hold anything.
struct Indices {
  const void* data;
  i64 bytes;  // of each: 4 or 8

  DEVICE i64 operator[](u32 i) const {
    return bytes == 8 ? static_cast<const i64*>(data)[i] : static_cast<const int*>(data)[i];
  }
};

constexpr int kNoExpert = -1;

DEVICE int expert_of(i64 id, int experts) { return u64(id) < experts ? id : kNoExpert; }

// Adjacent rows of one expert, no more than a tile holds.
struct alignas(16) MTile {
  int row, rows, expert;
  int is_whole;  // the expert has no other
};

struct MTiles {
  int count;
  MTile list[1];  // the longest first
};

// `ROUTING` in routing.py packs it, and gemm/scheduler.cuh reads it.
struct Routing {
  const MTiles* m_tiles;  // or null: then each row is an M-tile of its own, and goes by its id
  const int* sources;     // for each row, the one of x that it reads; or null for `row / top_k`
  Indices ids;
  i64 expert_bytes;  // from one expert's weights and row scales to the next one's
  int experts, top_k;
  int is_settled;  // it may be read before `griddepcontrol.wait`: see gemm/scheduler.cuh

  DEVICE int count_m_tiles(int m) const { return m_tiles ? m_tiles->count : m; }

  DEVICE MTile m_tile(int index) const {
    if (m_tiles) return m_tiles->list[index];
    const int expert = expert_of(ids[index], experts);
    return {.row = index, .rows = expert != kNoExpert, .expert = expert, .is_whole = false};
  }

  DEVICE int source(int row) const { return sources ? sources[row] : u32(row) / top_k; }
};

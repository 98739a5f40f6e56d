// The tile scheduler: which tiles of y a CTA computes, and over which range of K.
//
// Tiles form a grid of M-tiles by ranges of channels. A dense matmul cuts its rows evenly. A
// grouped one finds its M-tiles on the device, each with an expert and a length of its own.
//
// A persistent CTA takes every gridDim-th tile, and any other takes one, if there are enough. Each
// kSplit CTAs take the same tile and divide K. The kCtaGroup CTAs of a group take adjacent channels
// of the same M-tile. Each warp role walks the same sequence on its own, so no tile is ever passed
// between warps.
#pragma once
#include "gemm/params.cuh"

static_assert(!kPersistent || kSplit == 1);

DEVICE int split_rank() { return blockIdx.x % kSplit; }
DEVICE int group_rank() { return blockIdx.x % kCtaGroup; }

#if GROUPED
// An earlier kernel writes the routing. A layer's second matmul need not wait for it, and so can
// load weights early: each CTA of the first matmul has waited before it let any later kernel start.
DEVICE u32 count_m_tiles(const Problem& problem) {
  if (!problem.routing.is_settled) griddepcontrol_wait();
  return problem.routing.count_m_tiles(problem.m);
}
DEVICE MTile find_m_tile(const Problem& problem, int index, u32 count) {
  return problem.routing.m_tile(index);
}
#else
struct MTile { int row, rows, expert, is_whole; };  // as in moe/routing.cuh
constexpr int kNoExpert = -1;

DEVICE u32 count_m_tiles(const Problem& problem) { return (problem.m - 1) / kTileTokens + 1; }
DEVICE MTile find_m_tile(const Problem& problem, int index, u32 count) {
  const int row = index * kTileTokens;
  return {row, min(kTileTokens, problem.m - row), 0, count == 1};
}
#endif

// One CTA's share of the work on a tile.
struct Tile {
  int m_tile;
  int first_token, tokens;   // rows of y
  int first_m16, m16_tiles;  // as far as they lie inside w: none, for some second CTAs of a group
  int k_begin, k_end;        // in k-tiles; equal if there is no expert
  int expert;
  bool reads_weights_once;  // no other tile has the same weights

  DEVICE int first_channel() const { return first_m16 * kMmaChannels; }

  // The row of x behind one of the tile's tokens.
  DEVICE int source(const Problem& problem, int token) const {
    return kGathers ? problem.routing.source(first_token + token) : first_token + token;
  }

  // This expert's copy of something in the packed weights, given the first expert's.
  template <class Type>
  DEVICE const Type* of_expert(const Problem& problem, const Type* first) const {
    return first + expert * (problem.routing.expert_bytes / sizeof(Type));
  }
};

class Scheduler {
  // Tiles go down a band of M-tiles before they move to the next channels. A token's activations
  // weigh four times a channel's 4-bit weights, so a wave that covers about 1024 tokens by 4096
  // channels asks the least of the L2.
  static constexpr u32 kBandMTiles = ceil_div(1024, kTileTokens);

  const Problem& problem;
  const u32 m16_tiles = (problem.n - 1) / kMmaChannels + 1;
  const u32 channel_tiles = (m16_tiles - 1) / (kCtaGroup * kM16Tiles) + 1;
  const u32 m_tiles = count_m_tiles(problem);
  u32 index = blockIdx.x / (kSplit * kCtaGroup);
  bool more = !kGrouped || index < m_tiles * channel_tiles;  // a grouped grid is an upper bound

 public:
  DEVICE explicit Scheduler(const Problem& problem) : problem(problem) {}

  DEVICE bool has_tile() const { return more; }

  DEVICE bool has_next() const {
    return kPersistent && index + gridDim.x / kCtaGroup < m_tiles * channel_tiles;
  }

  DEVICE void advance() {
    more = has_next();
    index += gridDim.x / kCtaGroup;
  }

  DEVICE Tile tile() const {
    u32 m_tile = 0, channel_tile = index;
    if (m_tiles > 1) {  // spares a short call the divisions
      const u32 band_start = index / channel_tiles / kBandMTiles * kBandMTiles;
      const u32 band_m_tiles = min(kBandMTiles, m_tiles - band_start);
      const u32 within = index - band_start * channel_tiles;
      m_tile = band_start + within % band_m_tiles;
      channel_tile = within / band_m_tiles;
    }
    const MTile rows = find_m_tile(problem, m_tile, m_tiles);
    const int m16 = (channel_tile * kCtaGroup + group_rank()) * kM16Tiles;
    const int k_tiles = rows.expert == kNoExpert ? 0 : (problem.k - 1) / kTileK + 1;
    const bool is_outside = kCtaGroup > 1 && m16 > m16_tiles;
    return {.m_tile = int(m_tile),
            .first_token = rows.row,
            .tokens = rows.rows,
            .first_m16 = m16,
            .m16_tiles = min(kM16Tiles, is_outside ? 0 : int(m16_tiles) - m16),
            .k_begin = k_tiles * split_rank() / kSplit,
            .k_end = k_tiles * (split_rank() + 1) / kSplit,
            .expert = rows.expert,
            .reads_weights_once = bool(rows.is_whole)};
  }

  // PDL: once it has asked for this k-tile, the activation loader lets the next kernel start. That
  // kernel's first weights should keep the memory busy during our tail, so not much earlier. But if
  // a fast CTA of ours has left by then, two of the next kernel's share its SM and lag. On an H100,
  // triggering at the start or at the very end each cost some shapes 20% at 16 tokens.
  DEVICE int pdl_trigger(const Tile& tile) const {
    if (has_next()) return tile.k_end;
    return tile.k_end - max(kParts, (tile.k_end - tile.k_begin) / 12);
  }

  // The bytes from a weight tile to the one for the next k-tile.
  DEVICE i64 k_tile_pitch() const { return i64(m16_tiles) * kWeightTileBytes; }
};

// The number of tokens is part of a wgmma, and of an unrolled loop of mma.sync. So a grouped kernel
// has a main loop for each of TILE_LENGTHS, and this runs the shortest that covers the tile.
template <template <int> class MainLoop, int kTokens, int... kLonger, class... State>
DEVICE void run_shortest(auto& acc, const Tile& tile, State&... state) {
  if constexpr (sizeof...(kLonger) > 0)
    if (tile.tokens > kTokens) return run_shortest<MainLoop, kLonger...>(acc, tile, state...);
  MainLoop<kTokens>::run(acc, tile, state...);
}

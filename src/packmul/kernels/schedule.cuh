// The dense schedule: which tiles of y a block computes, and over which range of K.
//
// The kSplit blocks of a cluster share a tile and divide K. A persistent block takes every
// gridDim-th tile; any other takes one. Each warp role walks the same sequence on its own.
#pragma once
#include "problem.cuh"

struct Tile {
  int token, tokens;  // the first, and how many lie inside x
  int strip, strips;  // the first, and how many lie inside w
  int first_block, end_block;
};

DEVICE int split_rank() { return blockIdx.x % kSplit; }

class Schedule {
  // Tiles go down a band of tokens before they move to the next channels. A token's activations
  // weigh four times a channel's 4-bit weights, so a wave that covers about 1024 tokens by 4096
  // channels asks the least of the L2.
  static constexpr u32 kBandTiles = ceil_div(1024, kTileTokens);

  const Problem& problem;
  const u32 strips = (problem.n - 1) / kStripChannels + 1;
  const u32 token_tiles = (problem.m - 1) / kTileTokens + 1;
  const u32 channel_tiles = (strips - 1) / kTileStrips + 1;
  u32 index = blockIdx.x / kSplit;
  bool more = true;

 public:
  DEVICE explicit Schedule(const Problem& problem) : problem(problem) {}

  DEVICE bool has_tile() const { return more; }

  DEVICE bool has_next() const {
    return kPersistent && index + gridDim.x < token_tiles * channel_tiles;
  }

  DEVICE void advance() {
    more = has_next();
    index += gridDim.x;
  }

  DEVICE Tile tile() const {
    u32 token_tile = 0, channel_tile = index;
    if (token_tiles > 1) {  // spares a short call the divisions
      const u32 band_start = index / channel_tiles / kBandTiles * kBandTiles;
      const u32 band_tiles = min(kBandTiles, token_tiles - band_start);
      const u32 within = index - band_start * channel_tiles;
      token_tile = band_start + within % band_tiles;
      channel_tile = within / band_tiles;
    }
    const int token = token_tile * kTileTokens, strip = channel_tile * kTileStrips;
    const int blocks = (problem.k - 1) / kBlockK + 1;
    return {.token = token,
            .tokens = min(kTileTokens, problem.m - token),
            .strip = strip,
            .strips = min(kTileStrips, int(strips) - strip),
            .first_block = blocks * split_rank() / kSplit,
            .end_block = blocks * (split_rank() + 1) / kSplit};
  }

  // Once it has asked for this block of K, the activation loader lets the next kernel start. That
  // kernel's first weights should keep the memory busy during our tail, so not much earlier. But if
  // a fast block of ours has left by then, two of the next kernel's share its SM and lag. On an
  // H100, releasing at the start or at the very end each cost some shapes 20% at 16 tokens.
  DEVICE int release_block(const Tile& tile) const {
    if (has_next()) return tile.end_block;
    return tile.end_block - max(kParts, (tile.end_block - tile.first_block) / 12);
  }

  // Bytes from a record to the one for the next block of K.
  DEVICE i64 block_pitch() const { return i64(strips) * Decoder::kRecordBytes; }

  DEVICE bool reads_weights_once() const { return token_tiles == 1; }
};

static_assert(!kPersistent || kSplit == 1);

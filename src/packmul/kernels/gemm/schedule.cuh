// The schedule: which tiles of y a block computes, and over which range of K.
//
// Tiles form a grid of pieces of rows by runs of channels. A dense matmul cuts its rows evenly. A
// grouped one finds its pieces on the device, each with an expert and a length of its own.
//
// The kSplit blocks of a cluster share a tile and divide K. A persistent block takes every
// gridDim-th tile; any other takes one, if there are enough. Each warp role walks the same sequence
// on its own. The kPair blocks behind one tcgen05 MMA take adjacent tiles of the same piece.
#pragma once
#include "gemm/problem.cuh"
#include "ptx/sync.cuh"

DEVICE int pair_rank() { return blockIdx.x % kPair; }

struct Tile {
  int piece;
  int token, tokens;  // the first row of y, and how many there are
  int strip, strips;  // the first, and how many lie inside w: none, for some odd blocks
  int first_block, end_block;  // equal if there is no expert
  int expert;
  bool reads_weights_once;

  // The row of x behind one of the tile's tokens.
  DEVICE int source(const Problem& problem, int i) const {
    return kGathers ? problem.routing.source(token + i) : token + i;
  }

  DEVICE int mma_tokens() const { return ceil_div(max(tokens, 1), kMmaTokenStep) * kMmaTokenStep; }

  // With just the tokens that this block loads.
  DEVICE decltype(auto) loaded_part() const {
    if constexpr (kPair == 1) {
      return *this;
    } else {
      const int share = mma_tokens() / kPair, before = share * pair_rank();
      Tile part = *this;
      part.token += before, part.tokens = max(0, min(share, tokens - before));
      return part;
    }
  }

  // This expert's copy of something in the packed weights.
  template <class Type>
  DEVICE const Type* own(const Problem& problem, const Type* first) const {
    return first + expert * (problem.routing.expert_bytes / sizeof(Type));
  }
};

DEVICE int split_rank() { return blockIdx.x % kSplit; }

class Schedule {
  // Tiles go down a band of pieces before they move to the next channels. A token's activations
  // weigh four times a channel's 4-bit weights, so a wave that covers about 1024 tokens by 4096
  // channels asks the least of the L2.
  static constexpr u32 kBandPieces = ceil_div(1024, kTileTokens);

  const Problem& problem;
  const u32 strips = (problem.n - 1) / kMmaChannels + 1;
  const u32 channel_tiles = (strips - 1) / (kPair * kTileStrips) + 1;
  const u32 pieces = count_pieces();
  u32 index = blockIdx.x / (kSplit * kPair);
  bool more = !kGrouped || index < pieces * channel_tiles;

 public:
  DEVICE explicit Schedule(const Problem& problem) : problem(problem) {}

  DEVICE bool has_tile() const { return more; }

  DEVICE bool has_next() const {
    return kPersistent && index + gridDim.x / kPair < pieces * channel_tiles;
  }

  DEVICE void advance() {
    more = has_next();
    index += gridDim.x / kPair;
  }

  DEVICE Tile tile() const {
    u32 piece_index = 0, channel_tile = index;
    if (pieces > 1) {  // spares a short call the divisions
      const u32 band_start = index / channel_tiles / kBandPieces * kBandPieces;
      const u32 band_pieces = min(kBandPieces, pieces - band_start);
      const u32 within = index - band_start * channel_tiles;
      piece_index = band_start + within % band_pieces;
      channel_tile = within / band_pieces;
    }
    const MTile piece = find_piece(piece_index);
    const int strip = (channel_tile * kPair + pair_rank()) * kTileStrips;
    const int blocks = piece.expert == kNoExpert ? 0 : (problem.k - 1) / kTileK + 1;
    return {.piece = int(piece_index),
            .token = piece.row,
            .tokens = piece.rows,
            .strip = strip,
            .strips = min(kTileStrips, kPair > 1 && strip > strips ? 0 : int(strips) - strip),
            .first_block = blocks * split_rank() / kSplit,
            .end_block = blocks * (split_rank() + 1) / kSplit,
            .expert = piece.expert,
            .reads_weights_once = bool(piece.is_whole)};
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
  DEVICE i64 block_pitch() const { return i64(strips) * kWeightTileBytes; }

 private:
  DEVICE u32 count_pieces() const {
    if constexpr (!kGrouped) return (problem.m - 1) / kTileTokens + 1;
    griddepcontrol_wait();
    return problem.routing.count_pieces(problem.m);
  }

  DEVICE MTile find_piece(int i) const {
    if constexpr (kGrouped) return problem.routing.piece(i);
    const int row = i * kTileTokens;
    return {row, min(kTileTokens, problem.m - row), 0, pieces == 1};
  }
};

static_assert(!kPersistent || kSplit == 1);

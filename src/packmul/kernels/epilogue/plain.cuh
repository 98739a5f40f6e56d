// What happens to finished sums: they are rounded once and stored.
#pragma once
#include "gemm/drain.cuh"
#include "ptx/global.cuh"

// Every math thread makes one for each tile.
class Epilogue {
  const Problem& problem;
  const Tile& tile;

 public:
  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  // The warp that loads activations calls it after each slot, with the K that was left before it.
  static constexpr bool kPrefetches = false;
  template <int kSlotK>
  static DEVICE void prefetch(const Problem&, const Tile&, u32 k_left) {}

  // Comes before the main loop, once the previous kernel has ended.
  DEVICE void open() {}

  // Comes after the main loop, before the first chunk is staged.
  DEVICE void prepare() {}

  // Takes the kChunkTokens tokens of the tile from `first_token` on. `sums(round, token, channel)`
  // gives a run of channels, counting from the chunk's corner. The blocks of a cluster take tokens
  // in turn, and may ask only for their own.
  template <class Sums>
  DEVICE void drain(int first_token, Sums sums) {
    drain_runs(problem, tile, first_token, sums, [&](int token, u32 channel, float4 run) {
      const auto& [y, y_stride] = problem.arguments;
      st_global_rounded<Output, kAlignedOutput>(y + (tile.token + token) * y_stride + channel, run,
                                        problem.n - channel);
    });
  }

  // Follows the tile's last chunk.
  DEVICE void close() {}

  // With kDirect, what follows takes the place of the three above. A cursor walks down two adjacent
  // channels of an aligned y, from a token and a channel of the tile.
  static constexpr bool kStoresPairs = true;

  struct Cursor {
    u64 address;
    int tokens_left;
  };

  DEVICE Cursor seek(int token, int channel) const {
    const auto& [y, y_stride] = problem.arguments;
    const u32 column = tile.strip * kMmaChannels + channel;
    return {u64(y + (tile.token + token) * y_stride + column),
            column < problem.n ? tile.tokens - token : 0};
  }

  // Stores two adjacent tokens, and moves on by eight.
  template <class Type = Output>
  DEVICE void store_octet(Cursor& cursor, float2 first, float2 second) const {
    constexpr int kBytes = sizeof(typename Type::Bits);
    const i64 pitch = problem.arguments.y_stride * kBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [low, high] = i ? second : first;
      u32 words[] = {F32::narrow(low), F32::narrow(high)};
      if constexpr (kBytes == 2) words[0] = Type::pack(low, high);
      st_global_if<2 * kBytes>(i < cursor.tokens_left, (u8*)cursor.address + i * pitch, words);
    }
    cursor.address += 8 * pitch;
    cursor.tokens_left -= 8;
    asm("" : "+l"(cursor.address));  // or every address is worked out in advance, and spills
  }
};

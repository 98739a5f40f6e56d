// The plain epilogue, which rounds the finished sums once and stores them. Every other epilogue has
// the same members, and `Reducer` (gemm/reduce.cuh) calls them in this order.
#pragma once
#include "gemm/reduce.cuh"
#include "ptx/global.cuh"

// Each math thread makes one for each tile.
class Epilogue {
  const Problem& problem;
  const Tile& tile;

 public:
  // The activation loader calls this once it has asked for `stage_k` more of K, out of the `k_left`
  // that the tile had left. Its whole warp does so only with kPrefetches.
  static constexpr bool kPrefetches = false;
  static DEVICE void prefetch(const Problem&, const Tile&, int stage_k, u32 k_left) {}

  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  // Comes before the main loop, once the previous kernel has ended.
  DEVICE void begin_tile() {}

  // Comes after the main loop, before the first chunk.
  DEVICE void begin_stores() {}

  // Takes a chunk: the kChunkTokens tokens of the tile from `first_token` on. `sums(round, token,
  // channel)` gives four adjacent channels, counted from the chunk's corner. A thread may ask only
  // for those that `for_each_vector` or `Rounds` gives it.
  template <class Sums>
  DEVICE void store(int first_token, Sums sums) {
    for_each_vector(problem, tile, first_token, sums, [&](int token, u32 channel, float4 vector) {
      const auto& [y, y_stride] = problem.arguments;
      st_global_rounded<Output, kAlignedOutput>(y + (tile.first_token + token) * y_stride + channel,
                                                vector, problem.n - channel);
    });
  }

  // Comes after the last chunk.
  DEVICE void end_tile() {}

  // If so, what follows takes the place of the last three with kDirectStores. A cursor walks down
  // two adjacent channels of an aligned y, from a token and a channel of the tile.
  static constexpr bool kStoresFragments = true;

  struct Cursor {
    u64 address;
    int tokens_left;
  };

  DEVICE Cursor seek(int token, int channel) const {
    const auto& [y, y_stride] = problem.arguments;
    const u32 column = tile.first_channel() + channel;
    return {u64(y + (tile.first_token + token) * y_stride + column),
            column < problem.n ? tile.tokens - token : 0};
  }

  // Stores two adjacent tokens, and moves on to the next n8 tile.
  template <class Type = Output>
  DEVICE void store_fragment(Cursor& cursor, float2 first, float2 second) const {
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

  // With kTransposed, this does so instead. It takes one of the tile's tokens, of which
  // `sums(m16)` gives this thread's vector in each m16 tile.
  template <class Sums>
  DEVICE void store_token(int token, Sums sums) const {
    const auto& [y, y_stride] = problem.arguments;
    const u32 first = tile.first_channel() + threadIdx.x % 4 * 4;
    const int channels = token < tile.tokens ? problem.n - first : 0;
    auto* const row = y + (tile.first_token + token) * y_stride + first;
#pragma unroll
    for (int m16 = 0; m16 < kM16Tiles; ++m16)
      if (const int at = m16 * kMmaChannels; at < channels)
        st_global_rounded<Output, kAlignedOutput>(row + at, sums(m16), channels - at);
  }

  // With kTmaStores, this takes the place of all that. An SM writes only about 32 bytes a clock, so
  // TMA should do it while the next tile is multiplied. Each warpgroup makes one for each tile, and
  // fills kBoxes boxes of kTokens tokens by 64 channels, which have the 128-byte swizzle.
  template <int kTokens, int kBoxes, class Type = Output>
  class Staging {
    static constexpr u32 kBytes = 128 * kTokens;
    const u32 boxes = shared_base() + kStagingOffset + threadIdx.x / 128 * kBoxes * kBytes;
    const bool is_leader = threadIdx.x % 128 == 0;

   public:
    // Waits until the last tile has left, or until nobody reads the stages that the boxes lie over.
    DEVICE Staging() {
      static_assert(sizeof(typename Type::Bits) == 2 && kStagingOffset % 1024 == 0);
      if (kPersistent && is_leader) cp_async_bulk_wait_group_read();
      kPersistent ? sync_warpgroup() : sync_math_warps();
    }

    // The address of a channel of a box, for one of the eight tokens that `n8` numbers.
    DEVICE u32 at(int box, int n8, u32 token, u32 channel) const {
      return boxes + 128 * token + (2 * channel ^ 16 * token) + (box * kBytes + 1024 * n8);
    }
    static DEVICE void write(u32 address, float2 sums) {
      st_shared_b32(address, Type::pack(sums.x, sums.y));
    }
    static DEVICE void write(u32 address, float4 sums) {
      const u32 words[] = {Type::pack(sums.x, sums.y), Type::pack(sums.z, sums.w)};
      st_shared_b64(address, words);
    }

    // The kernel must end with `cp_async_bulk_wait_group`.
    DEVICE void store(const TensorMap& y_map, int first_token, int first_channel) const {
      fence_proxy_async();
      sync_warpgroup();
      if (!is_leader) return;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        cp_async_bulk_tensor(y_map, first_channel + 64 * box, first_token, boxes + box * kBytes);
      cp_async_bulk_commit_group();
    }
  };
};

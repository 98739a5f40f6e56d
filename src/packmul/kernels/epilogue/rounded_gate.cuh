// A gate whose result leaves in 8 bits, for a next matmul that has a scale for each 128 of K. The
// bits are those that quantize/rows.cuh would make of the gate's 16-bit result.
//
// Only sm90_transposed.cuh takes it, with a tile of 256 channels. Their 128 gates are one group,
// and four adjacent lanes hold all of it for a token. plain.cuh explains the members.
#pragma once
#include "gemm/reduce.cuh"
#include "ptx/bits.cuh"
#include "ptx/global.cuh"
#include "quantize/scale.cuh"

static_assert(kTransposed && kDirectStores && kTileChannels == 2 * kTileK);

// Lane i of four gets item i of each lane's four, in their order. An item is half a word.
DEVICE void transpose_across_quad(u32 (&words)[2]) {
  const bool is_upper = threadIdx.x & 2, is_odd = threadIdx.x & 1;
  const u32 far = __shfl_xor_sync(~0u, is_upper ? words[0] : words[1], 2);
  const u32 low = is_upper ? far : words[0], high = is_upper ? words[1] : far;
  const u32 kept = prmt(low, high, is_odd ? 0x7632 : 0x5410);
  const u32 near = __shfl_xor_sync(~0u, prmt(low, high, is_odd ? 0x5410 : 0x7632), 1);
  words[0] = prmt(kept, near, is_odd ? 0x1054 : 0x5410);
  words[1] = prmt(kept, near, is_odd ? 0x3276 : 0x7632);
}

class Epilogue {
  const Problem& problem;
  const Tile& tile;

 public:
  static constexpr bool kPrefetches = false;
  static DEVICE void prefetch(const Problem&, const Tile&, int stage_k, u32 k_left) {}

  DEVICE Epilogue(const Problem& problem, const Tile& tile) : problem(problem), tile(tile) {}

  DEVICE void begin_tile() {}

  template <class Sums>
  DEVICE void store_token(int token, Sums sums) const {
    u32 pairs[kM16Tiles], sizes = 0;
#pragma unroll
    for (int m16 = 0; m16 < kM16Tiles; ++m16) {
      const float4 four = sums(m16);
      pairs[m16] = Input::pack(gate(four.x, four.y), gate(four.z, four.w));
      sizes = larger_sizes(sizes, pairs[m16]);
    }
    const Scale scale(largest_in_lanes<4>(larger_half(sizes)), nullptr);

    const auto& [codes, scales] = problem.arguments;
    const i64 row = tile.first_token + token, group = tile.first_channel() / kTileChannels;
    const int lane = threadIdx.x % 4;
    if (token < tile.tokens && lane == 0) scales[group * problem.m + row] = scale.value;

    // Each lane takes the eight codes of one m16 tile, so that the four write a whole sector.
    u8* const own = codes + row * (problem.n / 2) + group * kTileK + 8 * lane;
#pragma unroll
    for (int m16 = 0; m16 < kM16Tiles; m16 += 4) {
      u32 words[] = {scale.encode(pairs[m16], pairs[m16 + 1]),
                     scale.encode(pairs[m16 + 2], pairs[m16 + 3])};
      transpose_across_quad(words);
      st_global_if<8>(token < tile.tokens, own + 8 * m16, words);
    }
  }
};

// The combine of a mixture of experts, as the epilogue of its down matmul. It serves unsorted rows,
// where a tile has the one row of an id. epilogue/plain.cuh says when each member is called.
//
// The kTopK tiles with the same token and channels store their products and count themselves in,
// even those whose id has no expert. The last to arrive adds the products up, in the order of the
// ids and not in that of arrival. So no CTA waits for another.
//
// The layer ends with this, so whatever does not depend on the products is fetched beforehand.
#pragma once
#include "gemm/arrivals.cuh"
#include "gemm/reduce.cuh"
#include "moe/weighted_sum.cuh"

class Epilogue {
  static_assert(kGrouped && kTopK <= 32);

  const Combining& job;
  const Problem& problem;
  const Tile& tile;
  u32 has_expert;             // a bit for each of the token's ids
  RouterWeight::Bits weight;  // lane i holds that of the i-th
  Arrivals<kTopK> arrivals;

  DEVICE u32 token() const { return u32(tile.first_token) / kTopK; }
  DEVICE u32 lanes_id() const { return token() * kTopK + min(threadIdx.x % 32, kTopK - 1); }

  // One CTA of a cluster stores the row. The second CTA of a group may have no channels.
  DEVICE bool takes_part() const { return OwnTokens::at(0) == 0 && tile.m16_tiles > 0; }

  DEVICE u64* counter() const {
    return job.counters + i64(token()) * ((job.n - 1) / kMmaChannels + 1) + tile.first_m16;
  }

  // Rows are padded, so every vector is whole.
  DEVICE void store_product(u32 channel, float4 sums) const {
    st_global_rounded<Product, true>(product_at(job, tile.first_token, channel), sums, 4);
  }

 public:
  static constexpr bool kPrefetches = false, kStoresFragments = false;
  static DEVICE void prefetch(const Problem&, const Tile&, int stage_k, u32 k_left) {}

  // The ids are settled: the scheduler has just found this tile in them.
  DEVICE Epilogue(const Problem& problem, const Tile& tile)
      : job(problem.arguments), problem(problem), tile(tile) {
    has_expert = __ballot_sync(~0u, expert_of(job.ids[lanes_id()], job.experts) != kNoExpert);
  }

  DEVICE void begin_tile() {
    ld_global(weight, job.weights + lanes_id());
    if (takes_part()) arrivals.look_at(counter());
  }

  DEVICE void begin_stores() {}

  // With a single row, there is a single chunk.
  template <class Sums>
  DEVICE void store(int first_token, Sums sums) {
    if (first_token > 0 || !takes_part()) return;
    if constexpr (kDirectStores) {
      const float4 vector = sums(0, Rounds<4>::token(), Rounds<4>::channel());
      const u32 channel = tile.first_channel() + Rounds<4>::channel();
      if (Rounds<4>::token() < tile.tokens && channel < job.n) store_product(channel, vector);
    } else {
      for_each_vector(problem, tile, 0, sums,
                      [&](int, u32 channel, float4 vector) { store_product(channel, vector); });
    }
    if (!arrivals.is_last(counter())) return;

    if (threadIdx.x / 32 * 32 * kSumChannels >= kTileChannels) return;  // by whole warps
#pragma unroll 1
    for (u32 first = 0; first < kTileChannels; first += kMathThreads * kSumChannels) {
      const u32 within = first + threadIdx.x * kSumChannels;
      const u32 channel = tile.first_channel() + within;
      const bool is_inside = within < kTileChannels && channel < job.n;
      store_weighted_sum(job, token(), channel, is_inside, [&](int i) -> Term {
        return {bool(has_expert >> i & 1), token() * kTopK + i,
                RouterWeight::Bits(__shfl_sync(~0u, u32(weight), i))};
      });
    }
  }

  DEVICE void end_tile() {}
};

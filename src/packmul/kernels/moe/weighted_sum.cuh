// The arithmetic that ends a mixture of experts: weights each of a token's products, adds them in
// fp32 in the order of its ids, and rounds once. combine.cuh and combining_epilogue.cuh both run
// this, and so give the same bits. combine.py defines `Combining`, the types and the constants.
#pragma once
#include "moe/routing.cuh"
#include "ptx/global.cuh"

constexpr int kSumChannels = 16 / sizeof(Product::Bits);  // that a thread takes, with one load each

// What one of a token's ids adds.
struct Term {
  bool has_expert;  // or it adds nothing, even if its weight is NaN
  u32 row;          // of the products
  RouterWeight::Bits weight;
};

DEVICE Product::Bits* product_at(const Combining& job, u32 row, u32 channel) {
  return reinterpret_cast<Product::Bits*>(u64(job.products + channel) + u64(row) * job.pitch);
}

DEVICE float product_in(const u32 (&words)[4], int channel) {
  constexpr int kInWord = kSumChannels / 4;
  return Product::widen(words[channel / kInWord] >> channel % kInWord * 16);
}

template <class Type>
DEVICE void store_sums(typename Type::Bits* y, const float* sums, int count) {
  if constexpr (kAlignedOutput && kSumChannels == 8 && sizeof(*y) == 2) {
    const auto pair = [&](int i) { return Type::pack(sums[i], sums[i + 1]); };
    *reinterpret_cast<uint4*>(y) = {pair(0), pair(2), pair(4), pair(6)};
  } else {
#pragma unroll
    for (int i = 0; i < kSumChannels; i += 4)
      st_global_rounded<Type, kAlignedOutput>(
          y + i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}, max(count - i, 0));
  }
}

// Stores the kSumChannels channels of y from `channel` on, if they are `wanted`. `term_of(i)` gives
// the `Term` of the token's `i`-th id. It is called even if they are not, so it may shuffle.
template <class TermOf>
DEVICE void store_weighted_sum(const Combining& job, u32 token, u32 channel, bool wanted,
                               TermOf term_of) {
  constexpr int kBatch = ceil_div(kTopK, ceil_div(kTopK, 8));
  float sums[kSumChannels] = {};
#pragma unroll 1
  for (int first = 0; first < kTopK; first += kBatch) {
    // All loads of a batch go first, so that their latencies overlap.
    Term terms[kBatch];
    u32 products[kBatch][4] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) terms[i] = term_of(min(first + i, kTopK - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= kTopK) terms[i].has_expert = false;
      ld_global_if<16, true>(wanted && terms[i].has_expert, products[i],
                             product_at(job, terms[i].row, channel));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = terms[i].has_expert ? RouterWeight::widen(terms[i].weight) : 0;
#pragma unroll
      for (int j = 0; j < kSumChannels; ++j)
        sums[j] = fmaf(weight, product_in(products[i], j), sums[j]);
    }
  }
  if (wanted) store_sums<Output>(job.y + i64(token) * job.n + channel, sums, job.n - channel);
}

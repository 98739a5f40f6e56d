// The backward decoder for 4-bit integers with one scale in a k-tile. slabs.cuh has the terms.
//
// Lanes trade nothing here. A stored word holds two rows of W at two pairs of columns, and a lane
// wants one of those pairs, from two words. Each byte is one column, so a prmt joins what it wants
// into a word like a stored one. No code depends on the slab, so steps are decoded as they are used.
#pragma once
#include "decoder/slabs.cuh"

struct Decoder {
  static constexpr int kGroupSteps = kTileSteps;
  static constexpr float kRebias = stored::Decoder::kRebias;
  stored::Decoder halves[kTileSteps][2];  // of a step's rows, each with its own scales
  u32 row_scales;                         // the address of this lane's first two
  bool has_row_scales;                    // integers have 1, unless they are out of fp16's range

  static DEVICE void prepare(int thread, int threads) {}

  DEVICE void load(u32 block, u32 all_row_scales, int slab, int lane) {
    const int owner = lane % 4 * 4 + lane / 4 % 4;  // the lane that the forward pass gives the word
    const u32 first_word = block + slab / 4 * 512 + slab % 4 * 4 + 16 * owner;
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      u32 words[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ld_shared_b32(words + half, first_word + step * kWeightTileBytes + 16 * 16 * half);
        halves[step][half].load_scales(block + step * kWeightTileBytes, owner + 16 * half);
      }
      const u32 joined = prmt(words[0], words[1], lane < 16 ? 0x6240 : 0x7351);
      halves[step][0].codes[0] = halves[step][1].codes[0] = joined;
    }

    u32 powers[4];
    if constexpr (kRowScales) ld_shared_b128(powers, all_row_scales + 16 * lane);
    const auto is_one = [&](int i) { return powers[i] == F32::narrow(1); };
    has_row_scales = kRowScales && !__all_sync(~0u, is_one(0) & is_one(1) & is_one(2) & is_one(3));
    row_scales = all_row_scales + lane % 4 * 8;
  }

  DEVICE void decode(int step, u32 (&a)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 rows[4];
      halves[step][half].decode(0, rows);
      a[2 * half] = prmt(rows[2 * half], rows[2 * half + 1], 0x5410);
      a[2 * half + 1] = prmt(rows[2 * half], rows[2 * half + 1], 0x7632);
    }
    if (!has_row_scales) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 scales[2];
      ld_shared_b64(scales, row_scales + step * kStepRowScaleBytes + 32 * half);
#pragma unroll
      for (int i = 0; i < 2; ++i) a[2 * half + i] = BF16::mul(a[2 * half + i], as_pair(scales));
    }
  }

  DEVICE float scale(int step, int channel) const { return 1; }
};

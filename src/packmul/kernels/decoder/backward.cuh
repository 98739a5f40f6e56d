// The backward decoder for any format. slabs.cuh has the terms.
#pragma once
#include "decoder/slabs.cuh"

// Of a slab, a lane first holds two rows of W at two pairs of adjacent columns: `words[half][i]`
// has both rows at the `i`-th column of a pair. Operand A wants a lane to hold one pair of columns,
// at two pairs of rows. So lanes trade one of their halves with the other half of the warp.
struct Decoder {
  static constexpr int kGroupSteps = kTileSteps;
  static constexpr float kRebias = stored::kScales ? 1 : stored::Decoder::kRebias;
  u32 words[kTileSteps][2][2];

  static DEVICE void prepare(int thread, int threads) { stored::Decoder::prepare(thread, threads); }

  // The stored decoder needs its step at compile time, so each slab has its own branch. All lanes
  // of a warp take the same one, as that decoder may shuffle.
  template <int kFirst = 0, int kEnd = kSlabs>
  DEVICE void load(u32 block, u32 row_scales, int slab, int lane) {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    if constexpr (kFirst == kMiddle) {
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step)
        load_step<kFirst>(words[step], block + step * kWeightTileBytes,
                          row_scales + step * kStepRowScaleBytes, lane);
    } else if (slab < kMiddle) {
      load<kFirst, kMiddle>(block, row_scales, slab, lane);
    } else {
      load<kMiddle, kEnd>(block, row_scales, slab, lane);
    }
  }

  DEVICE void decode(int step, u32 (&a)[4]) const {
    const int lane = threadIdx.x % 32, columns = lane / 4, rows = lane % 4;  // pairs of each
    // A lane's two pairs of columns lie 8 apart if W is laid out for a 16-bit x, and else adjoin.
    const int holder = stored::kCells == 2 ? columns % 4 : columns / 2;
    const bool half = stored::kCells == 2 ? columns / 4 : columns % 2, is_upper = lane >= 16;
    const int source = 16 * half + 4 * rows + holder;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 first = words[step][0][i], second = words[step][1][i];
      const u32 near = __shfl_sync(~0u, is_upper ? second : first, source);
      const u32 far = __shfl_sync(~0u, is_upper ? first : second, source ^ 16);
      a[i] = half ? far : near;
      a[2 + i] = half ? near : far;
    }
  }

  DEVICE float scale(int step, int channel) const { return 1; }

 private:
  // Decodes the slab of one stored tile, with all its scales.
  template <int kSlab>
  static DEVICE void load_step(u32 (&words)[2][2], u32 tile, u32 row_scales, int lane) {
    using namespace stored;
    constexpr int kColumn = kSlab * ::kMmaChannels, kStep = kColumn / stored::kStepK;
    constexpr int kRegister = kColumn % stored::kStepK / (stored::kStepK / 2) * 2;
    // Laid out for a 4-bit x, a slab belongs to two lanes of four. So pairs of lanes read the same
    // codes, and each takes half.
    const int owner = kCells == 8 ? lane / 4 * 4 + kSlab % 2 * 2 + lane / 2 % 2 : lane;
    stored::Decoder decoder;
    u32 a[4], scales[2] = {F32::narrow(1), F32::narrow(1)};
    decoder.load(tile, owner);
    decoder.decode(kStep, a);
    if constexpr (kRowScales) ld_shared_b64(scales, row_scales + lane / 4 * 8);

    if constexpr (kScales) {
      float weights[2][4];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float scale =
            scale_of(decoder, tile, lane, kStep, row, kColumn) * F32::widen(scales[row]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 cells = a[kRegister + i / kCells * 2 + row] >> (kCells == 8) * (lane % 2 * 16);
          weights[row][i] = weight_in(cells, i % kCells) * scale;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i / 2][i % 2] = BF16::pack(weights[0][i], weights[1][i]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 rows = prmt(a[i / 2 * 2], a[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410);
        words[i / 2][i % 2] = kRowScales ? BF16::mul(rows, as_pair(scales)) : rows;
      }
    }
  }
};

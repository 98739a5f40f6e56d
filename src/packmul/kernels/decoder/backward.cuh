// The decoder of the backward pass, dx = dy @ W, which makes fragments of the transpose of W.
//
// To the pipelines, W's transpose is just another weight: its channels are W's columns, and its K
// runs over W's rows. The packed weight stays as it is. Eight stored weight tiles with the same
// columns make a *block* of 128 by 128, which is one k-tile of eight m16 tiles here:
//
//                       128 columns of W
//                   +------+------+-----+------+
//   stored tile 0   |      |      |     |      |   step 0
//   ...             | slab | slab | ... | slab |   ...
//   stored tile 7   |  0   |  1   |     |  7   |   step 7
//                   +------+------+-----+------+
//
// A warp's m16 tile is a *slab* of 16 columns. So it takes an eighth of each stored tile, with the
// format's own decoder (`stored::Decoder`), and every weight of the block is still decoded once.
//
// Sums run over W's rows here, so row scales cannot wait for them as they do in the forward pass:
//
//   kRowScales  stored::kScales
//   no          no               float16 lacks the range, so the host has put them into dy.
//   yes         no               They are powers of two, which multiply decoded pairs exactly.
//   yes         yes              All scales meet each weight in fp32, which is then rounded once.
#pragma once
#include "ptx/bits.cuh"
#include "ptx/memory.cuh"

constexpr int kMmaChannels = 16, kTileK = 128, kTileSteps = 8, kStepK = 16;
constexpr u32 kWeightTileBytes = stored::kWeightTileBytes;
constexpr u32 kStepRowScaleBytes = 4 * kStepK;
constexpr int kSlabs = kTileK / kMmaChannels;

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
      const u32 powers = prmt(scales[0], scales[1], 0x7632);  // upper halves: both, as bf16
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 rows = prmt(a[i / 2 * 2], a[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410);
        words[i / 2][i % 2] = kRowScales ? BF16::mul(rows, powers) : rows;
      }
    }
  }
};

// What the decoders of the backward pass, dx = dy @ W, share. They make fragments of W's transpose.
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

// Two powers of two in fp32, as bf16: their upper halves.
DEVICE u32 as_pair(const u32 (&powers)[2]) { return prmt(powers[0], powers[1], 0x7632); }

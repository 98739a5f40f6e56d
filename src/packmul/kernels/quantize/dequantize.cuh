// Decodes some strips and blocks of K of any weight, or of a list of experts, into 16-bit matrices.
//
// cuBLAS multiplies them. Gradients sum over channels, so scales and row factors cannot wait for
// the sums: with kScales and kFactors they meet each weight in fp32, which is then rounded once.
// A warp takes one record at a time, and turns its fragments into rows in shared memory.
#pragma once
#include "numbers/block_scaled.cuh"
#include "ptx/copy.cuh"

// Packed by `_DEQUANTIZING` in dequantize.py.
struct Dequantizing {
  const u8* weight;
  const int* experts;  // one for each matrix, or null; a negative one leaves its matrix unwritten
  u16* dense;          // [matrices][strips * kMmaChannels][blocks * kTileK]
  i64 expert_bytes, factors_offset;
  u32 weight_strips, first_strip, strips, first_block, blocks, matrices;
};

constexpr int kCells = 32 / kInputBits;  // weights in a register of a fragment
constexpr u32 kRowBytes = 2 * kTileK + 16;  // the padding spreads rows over the banks
static_assert(kWarpBytes == kWeightTileBytes + kMmaChannels * kRowBytes);

// Of the lane's `channel`, at column `k`, which lies in `step`.
DEVICE float scale_of(const Decoder& decoder, u32 record, int lane, int step, int channel, int k) {
  if constexpr (!kScales) return 1;  // the decoder has applied it
  if constexpr (kMicroGroups == 0) return decoder.scale(step, channel);
  u32 both;  // the decoder has dealt these scales out as the MMA wants them, so read them again
  const int group = k * kMicroGroups / kTileK;
  ld_shared_b16(&both, record + kCodeBytes + 2 * (lane / 4 * kMicroGroups + group));
  constexpr bool kE4M3 = kMicroGroups == kTileK / 16;  // NVFP4; MX has e8m0, for 32 columns
  return BF16::widen(scale_to_bf16<kE4M3>(both >> 8 * channel));
}

DEVICE float weight_in(u32 fragment, int cell) {
  const u32 bits = fragment >> kInputBits * cell;
  return Cell::widen(kCells == 8 ? SmallFloat<4, 1>::to_bf16(bits & 15) : bits) * Decoder::kRebias;
}

DEVICE void decode_rows(u32 record, u32 rows, const float (&factors)[2], int lane) {
  Decoder decoder;
  decoder.load(record, lane);
#pragma unroll
  for (int step = 0; step < kTileSteps; ++step) {
    u32 a[4];
    decoder.decode(step, a);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int channel = r % 2, k = kStepK * step + kStepK / 2 * (r / 2) + kCells * (lane % 4);
      const float scale = scale_of(decoder, record, lane, step, channel, k) * factors[channel];
      const u32 address = rows + (lane / 4 * 2 + channel) * kRowBytes + 2 * k;
#pragma unroll
      for (int cell = 0; cell < kCells; cell += 2) {
        const float low = weight_in(a[r], cell), high = weight_in(a[r], cell + 1);
        st_shared_b32(address + 2 * cell, Output::pack(low * scale, high * scale));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    packmul_dequantize(const __grid_constant__ Dequantizing job) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 record = shared_base() + warp * kWarpBytes, rows = record + kWeightTileBytes;
  const u32 records = job.matrices * job.strips * job.blocks;
  const i64 row_pitch = i64(job.blocks) * kTileK;
  Decoder::prepare(threadIdx.x, 32 * kWarps);
  __syncthreads();

  for (u32 index = blockIdx.x * kWarps + warp; index < records; index += gridDim.x * kWarps) {
    const u32 block = index % job.blocks, dense_strip = index / job.blocks;
    const u32 strip = job.first_strip + dense_strip % job.strips;
    const int expert = job.experts ? job.experts[dense_strip / job.strips] : 0;
    if (expert < 0) continue;

    const u8* matrix = job.weight + expert * job.expert_bytes;
    const i64 place = i64(job.first_block + block) * job.weight_strips + strip;
    for (u32 at = 16 * lane; at < kWeightTileBytes; at += 16 * 32)
      cp_async(record + at, matrix + place * kWeightTileBytes + at);
    float2 pair = {1, 1};
    if constexpr (kFactors)
      pair = reinterpret_cast<const float2*>(matrix + job.factors_offset)[8 * strip + lane / 4];
    cp_async_wait_all();
    __syncwarp();  // every lane has also read the rows of the record before
    decode_rows(record, rows, {pair.x, pair.y}, lane);
    __syncwarp();

    // Half a warp stores a row, 16 bytes a lane.
    u16* corner = job.dense + dense_strip * row_pitch * kMmaChannels + block * kTileK;
#pragma unroll
    for (int i = 0; i < kMmaChannels / 2; ++i) {
      const int row = 2 * i + lane / 16, k = lane % 16 * 8;
      *reinterpret_cast<float4*>(corner + row * row_pitch + k) =
          ld_shared_f32x4(rows + row * kRowBytes + 2 * k);
    }
  }
}

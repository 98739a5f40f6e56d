// Decodes some m16 tiles and k-tiles of any weight, or of a list of experts, into 16-bit matrices.
//
// cuBLAS multiplies them. Gradients sum over channels, so scales and row scales cannot wait for
// the sums: with kScales and kRowScales they meet each weight in fp32, which is then rounded once.
// A warp takes one weight tile at a time, and turns its fragments into rows in shared memory.
#pragma once
#include "ptx/copy.cuh"
#include "quantize/weights.cuh"

constexpr u32 kRowBytes = 2 * kTileK + 16;  // the padding spreads rows over the banks
static_assert(kWarpBytes == kWeightTileBytes + kMmaChannels * kRowBytes);

DEVICE void decode_rows(u32 tile, u32 rows, const float (&row_scales)[2], int lane) {
  Decoder decoder;
  decoder.load(tile, lane);
#pragma unroll
  for (int step = 0; step < kTileSteps; ++step) {
    u32 a[4];
    decoder.decode(step, a);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int channel = r % 2, k = column_of(lane, step, r);
      const float scale = scale_of(decoder, tile, lane, step, channel, k) * row_scales[channel];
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
  const u32 tile = shared_base() + warp * kWarpBytes, rows = tile + kWeightTileBytes;
  const u32 tiles = job.matrices * job.m16_tiles * job.k_tiles;
  const i64 row_pitch = i64(job.k_tiles) * kTileK;
  Decoder::prepare(threadIdx.x, 32 * kWarps);
  __syncthreads();

  for (u32 index = blockIdx.x * kWarps + warp; index < tiles; index += gridDim.x * kWarps) {
    const u32 k_tile = index % job.k_tiles, dense_m16_tile = index / job.k_tiles;
    const u32 m16_tile = job.first_m16_tile + dense_m16_tile % job.m16_tiles;
    const int expert = job.experts ? job.experts[dense_m16_tile / job.m16_tiles] : 0;
    if (expert < 0) continue;

    const u8* matrix = job.weight + expert * job.expert_bytes;
    const i64 place = i64(job.first_k_tile + k_tile) * job.weight_m16_tiles + m16_tile;
    for (u32 at = 16 * lane; at < kWeightTileBytes; at += 16 * 32)
      cp_async(tile + at, matrix + place * kWeightTileBytes + at);
    float2 pair = {1, 1};
    const auto* row_scales = reinterpret_cast<const float2*>(matrix + job.row_scales_offset);
    if constexpr (kRowScales) pair = row_scales[8 * m16_tile + lane / 4];
    cp_async_wait_all();
    __syncwarp();  // every lane has also read the rows of the tile before
    decode_rows(tile, rows, {pair.x, pair.y}, lane);
    __syncwarp();

    // Half a warp stores a row, 16 bytes a lane.
    u16* corner = job.dense + dense_m16_tile * row_pitch * kMmaChannels + k_tile * kTileK;
#pragma unroll
    for (int i = 0; i < kMmaChannels / 2; ++i) {
      const int row = 2 * i + lane / 16, k = lane % 16 * 8;
      *reinterpret_cast<float4*>(corner + row * row_pitch + k) =
          ld_shared_f32x4(rows + row * kRowBytes + 2 * k);
    }
  }
}

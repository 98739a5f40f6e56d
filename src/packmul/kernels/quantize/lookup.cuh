// An embedding's lookup: decodes the row that each id names.
//
// A warp takes one k-tile of one id. It decodes the whole weight tile around that row, as the
// decoders know no smaller unit, and the four lanes that own the row's channel store it. Scales and
// the row scale meet each weight in fp32, which is then rounded once.
#pragma once
#include "ptx/copy.cuh"
#include "ptx/sync.cuh"
#include "quantize/weights.cuh"

DEVICE void store_row(const Lookup& job, u32 tile, u32 token, u32 k_tile, u32 row, int lane) {
  const float row_scale = job.row_scales[row];
  const bool owns_row = lane / 4 == row % kMmaChannels / 2, is_odd = row % 2;
  Output::Bits* y = job.y + i64(token) * job.k;
  Decoder decoder;
  cp_async_wait_all();
  __syncwarp();
  decoder.load(tile, lane);
#pragma unroll
  for (int step = 0; step < kTileSteps; ++step) {
    u32 a[4];
    decoder.decode(step, a);
#pragma unroll
    for (int r = 0; r < 4; r += 2) {
      const int k = column_of(lane, step, r);
      const float scale = is_odd ? scale_of(decoder, tile, lane, step, 1, k)
                                 : scale_of(decoder, tile, lane, step, 0, k);
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        const float weight = weight_in(is_odd ? a[r + 1] : a[r], cell) * (scale * row_scale);
        u32 column = k_tile * kTileK + k + cell;
        if constexpr (kActOrder) column = column < job.stored_k ? job.columns[column] : job.k;
        if (owns_row && column < job.k) y[column] = Output::narrow(weight);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    packmul_lookup(const __grid_constant__ Lookup job) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 tile = shared_base() + warp * kWeightTileBytes;
  const u32 token_ctas = (job.k_tiles - 1) / kWarps + 1, token = blockIdx.x / token_ctas;
  const u32 k_tile = blockIdx.x % token_ctas * kWarps + warp;
  Decoder::prepare(threadIdx.x, 32 * kWarps);
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (k_tile >= job.k_tiles) return;

  const i64 id = job.ids[token];
  if (id < 0 || id >= job.n) __trap();  // as torch's own lookup asserts
  const i64 place = i64(k_tile) * job.m16_tiles + id / kMmaChannels;
  for (u32 at = 16 * lane; at < kWeightTileBytes; at += 16 * 32)
    cp_async(tile + at, job.weight + place * kWeightTileBytes + at);
  store_row(job, tile, token, k_tile, id, lane);
}

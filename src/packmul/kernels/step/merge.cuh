// Follows attention.cuh where a head's keys went to several clusters. A CTA merges their shares.
#pragma once
#include "ptx/sync.cuh"
#include "step/shares.cuh"

extern "C" __global__ void __launch_bounds__(kRowVectors)
    packmul_merge(const __grid_constant__ Merging job) {
  constexpr int kBatch = 8;  // loads in flight
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const float4* rows = job.shares + i64(blockIdx.x) * job.clusters * (kShareFloats / 4);
  Share whole;
  for (int first = 0; first < job.clusters; first += kBatch)
    whole = merged<kBatch + 1>([&](int i) {
      if (i == kBatch) return whole;
      const float4* row = rows + min(first + i, job.clusters - 1) * (kShareFloats / 4);
      const Share share = Share::of_row(threadIdx.x, [&](int at) { return row[at]; });
      return first + i < job.clusters ? share : Share();
    });
  whole.result().store_if(true, job.y + i64(blockIdx.x) * kWidth + 4 * threadIdx.x);
}

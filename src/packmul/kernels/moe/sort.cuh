// Turns expert ids, or offsets, into the routing of a grouped matmul (routing.cuh).
//
// With ids, every CTA counts all of them, and then gives rows to its own share. So no CTA waits
// for another. Within an expert, rows come in any order; a row's result does not depend on it.
//
// A list of M-tiles suits one length of tile, so CTAs 0 and 1 each write one, for the two matmuls
// of a layer. Long M-tiles come first: CTAs that take tiles in turn then get equal work.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "ptx/warp.cuh"
#include "moe/routing.cuh"

constexpr int kThreads = 32 * kWarps;

// For each group of rows: the experts, and then the rows that offsets leave over.
struct Group {
  int end;
  int earlier;  // ids in the shares of the CTAs before this one; then the next row to give out
  int m_tiles, m_tile_rows;
};

DEVICE Group* groups() { return reinterpret_cast<Group*>(dynamic_shared); }

DEVICE void count_ids(const Sorting& job) {
  constexpr int kBatch = 8;  // loads in flight
  const u32 first_own = blockIdx.x * job.share;
  for (u32 first = threadIdx.x; first < job.rows; first += kBatch * kThreads) {
    i64 ids[kBatch];
#pragma unroll
    for (u32 i = 0, at = first; i < kBatch; ++i, at += kThreads)
      ids[i] = at < job.rows ? job.indices[at] : kNoExpert;
#pragma unroll
    for (u32 i = 0, at = first; i < kBatch; ++i, at += kThreads)
      if (const int expert = expert_of(ids[i], job.experts); expert != kNoExpert)
        atomicAdd(at < first_own ? &groups()[expert].earlier : &groups()[expert].end, 1);
  }
}

// One warp turns the counts into the end of each group, and this CTA's first row in it.
DEVICE void add_up_counts(int experts, int lane) {
  int total = 0;
  for (int e = lane; e - lane <= experts; e += 32) {
    Group& group = groups()[min(e, experts)];  // the last one has no ids
    const int later = e < experts ? group.end : 0, count = e < experts ? later + group.earlier : 0;
    const int end = total + running_sum(count);
    if (e <= experts) group.end = end, group.earlier = end - later;
    total += redux_add(count);
  }
}

// One warp does the same for offsets. It keeps them within the rows, and from going backwards.
DEVICE void read_offsets(const Sorting& job, int lane) {
  int highest = 0;
  for (int e = lane; e - lane <= job.experts; e += 32) {
    const i64 offset = e < job.experts ? job.indices[e] : job.rows;
    const int end = running_max(max(highest, int(max(0ll, min(offset, i64(job.rows))))));
    if (e <= job.experts) groups()[e].end = end;
    highest = __shfl_sync(~0u, end, 31);
  }
}

DEVICE void give_out_rows(const Sorting& job) {
  const u32 first = blockIdx.x * job.share, end = min(first + job.share, job.rows);
  for (u32 at = first + threadIdx.x; at < end; at += kThreads) {
    const int expert = expert_of(job.indices[at], job.experts);
    const int row = expert == kNoExpert ? -1 : atomicAdd(&groups()[expert].earlier, 1);
    job.places[at] = row;
    if (row >= 0) job.sources[row] = at / job.top_k;
  }
}

DEVICE int start_of(int group) { return group ? groups()[group - 1].end : 0; }

// Cuts each group into as few M-tiles as will do, of nearly equal lengths.
DEVICE void cut_groups(int experts, u32 tile_rows) {
  for (int e = threadIdx.x; e <= experts; e += kThreads) {
    Group& group = groups()[e];
    const u32 rows = group.end - start_of(e), m_tiles = (rows + tile_rows - 1) / tile_rows;
    const u32 steps = m_tiles ? (rows - 1) / (m_tiles * kLengthStep) + 1 : 0;
    group.m_tiles = m_tiles;
    group.m_tile_rows = min(min(steps * kLengthStep, tile_rows), rows);
  }
}

// Lengths fall into as many classes as there are warps, and each warp lists one class.
DEVICE void list_m_tiles(const Listing& list, int experts, int warp, int lane) {
  const int longest = list.tile_rows * (kWarps - warp) / kWarps;
  const int too_short = list.tile_rows * (kWarps - warp - 1) / kWarps;
  int listed = 0;
  for (int e = lane; e <= experts; e += 32)
    if (groups()[e].m_tile_rows > longest) listed += groups()[e].m_tiles;
  listed = redux_add(listed);

  for (int e = lane; e - lane <= experts; e += 32) {
    const int group = min(e, experts), rows = groups()[group].m_tile_rows;
    const bool is_mine = e <= experts && too_short < rows && rows <= longest;
    if (!__any_sync(~0u, is_mine)) continue;
    const int count = is_mine ? groups()[group].m_tiles : 0, end = groups()[group].end;
    MTile* m_tiles = list.m_tiles->list + listed + running_sum(count) - count;
    for (int i = 0; i < count; ++i) {
      const int row = start_of(group) + i * rows;
      m_tiles[i] = {row, min(rows, end - row), e < experts ? e : kNoExpert, count == 1};
    }
    listed += redux_add(count);
  }

  if (warp < kWarps - 1) return;
  for (int i = listed + lane; i < list.least_count; i += 32)
    list.m_tiles->list[i] = {0, 0, kNoExpert, false};
  if (lane == 0) list.m_tiles->count = max(listed, list.least_count);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    packmul_sort(const __grid_constant__ Sorting job) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int e = threadIdx.x; e <= job.experts; e += kThreads) groups()[e] = {};
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  if (job.places) {
    count_ids(job);
    __syncthreads();
    if (warp == 0) add_up_counts(job.experts, lane);
  } else if (warp == 0) {
    read_offsets(job, lane);
  }
  __syncthreads();
  if (job.places) give_out_rows(job);

  if (blockIdx.x >= 2 || !job.listings[blockIdx.x].m_tiles) return;
  cut_groups(job.experts, job.listings[blockIdx.x].tile_rows);
  __syncthreads();
  list_m_tiles(job.listings[blockIdx.x], job.experts, warp, lane);
}

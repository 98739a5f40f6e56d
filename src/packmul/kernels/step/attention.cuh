// Attention for one new token of each sequence, with the norms of its heads, RoPE and the write to
// the cache. attention.py declares `Attending` and the parameters.
//
// A CTA serves one head of keys, and up to 8 of the query heads that share it. Tiles of 16 keys are
// dealt out to the warps of all CTAs that serve those heads. Each warp loads its own tiles, and
// keeps a running softmax of its own. As in the matmuls, the large operand is A:
//
//   scores [key][head]     = keys [key][channel]   x queries [channel][head]
//   sums   [channel][head] = values [channel][key] x softmax [key][head]
//
// Older tokens do not depend on the previous kernel, so their first tiles load before it ends.
// The new token is one more tile, whose 16 rows all have the same address.
//
// Shared memory
//
//   offset         contents
//   0              stages: [warp][stage][keys, values][key][channel]; at last, each warp's shares
//   kNewOffset     the new token's rows, rotated: its key, its value, and the queries
//   kSharesOffset  with a cluster, the CTA's shares
#pragma once
#include "ptx/copy.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "ptx/warp.cuh"
#include "step/shares.cuh"

constexpr int kThreads = 32 * kWarps, kTileKeys = 16, kSteps = kWidth / 16;
constexpr u32 kRowBytes = 2 * kWidth + 16;  // padded against bank conflicts
constexpr u32 kStageBytes = 2 * kTileKeys * kRowBytes, kWarpBytes = kStages * kStageBytes;
constexpr int kKeyRow = 0, kValueRow = 1, kQueryRows = 2, kNewRows = kQueryRows + kHeads;
constexpr u32 kNewOffset = kWarps * kWarpBytes, kSharesOffset = kNewOffset + kNewRows * kRowBytes;
constexpr float kLog2E = 1.44269504f;  // scores are kept as powers of two
static_assert(kWidth % 16 == 0 && kWidth <= 256 && kHeads <= 8);

// What this CTA serves.
struct Task {
  int split, splits;       // its place among the CTAs that divide the keys
  int sequence, key_head;  // of the cache
  int first_head, heads;   // of the queries
  bool writes_cache;
  int first_column, column, position;  // of the oldest key in sight; and twice, of the new token

  DEVICE explicit Task(const Attending& job) {
    const u32 head_sets = ceil_div(job.group, kHeads);
    splits = kClusterCtas * job.clusters, split = blockIdx.x % splits;
    const u32 set = blockIdx.x / splits % head_sets, pair = blockIdx.x / splits / head_sets;
    sequence = pair / job.key_heads, key_head = pair % job.key_heads;
    first_head = key_head * job.group + set * kHeads;
    heads = min(kHeads, job.group - int(set) * kHeads);
    writes_cache = split == 0 && set == 0;

    u32 length, padding;
    ld_global(length, job.length);
    ld_global(padding, job.padding + sequence);
    if (length > job.capacity || length <= padding) __trap();
    column = length - 1, position = column - padding;
    first_column = max(int(padding), column - (job.window - 1));
  }

  // Where this head begins in a column of the cache.
  DEVICE i64 in_cache(const Attending& job, int at) const {
    return ((i64(sequence) * job.capacity + at) * job.key_heads + key_head) * kWidth;
  }
};

// ---- The new token ------------------------------------------------------------------------------

// A thread takes four channels of a row, and the four in its other half that RoPE pairs them with.
class NewToken {
  static constexpr int kHalf = kWidth / 2;
  static constexpr int kLanes = kWidth > 128 ? 32 : kWidth > 64 ? 16 : 8;  // of a row
  static constexpr int kRounds = ceil_div(kNewRows * kLanes, kThreads);

  const Attending& job;
  const Task& task;
  const int channel = threadIdx.x % kLanes * 4;
  u32 cosines[4] = {}, sines[4] = {};
  Four gains[kRounds][2];
  const Input::Bits* sources[kRounds];

  static DEVICE int row_of(int round) { return (round * kThreads + threadIdx.x) / kLanes; }
  DEVICE bool has(int row) const { return channel < kHalf && row < kQueryRows + task.heads; }

  static DEVICE float4 floats(const u32 (&bits)[4]) {
    return {F32::widen(bits[0]), F32::widen(bits[1]), F32::widen(bits[2]), F32::widen(bits[3])};
  }

  DEVICE const Input::Bits* source(int row) const {
    const i64 own = task.key_head * kWidth, query = (task.first_head + row - kQueryRows) * kWidth;
    if (row == kKeyRow) return job.key + task.sequence * job.key_stride + own;
    if (row == kValueRow) return job.value + task.sequence * job.value_stride + own;
    return job.query + task.sequence * job.query_stride + query;
  }

 public:
  // Requests all that does not depend on the previous kernel.
  DEVICE NewToken(const Attending& job, const Task& task) : job(job), task(task) {
    const float* angles = job.rotations + i64(task.position) * kWidth + channel;
    ld_global_if<16, false>(job.rotations && has(0), cosines, angles);
    ld_global_if<16, false>(job.rotations && has(0), sines, angles + kHalf);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Input::Bits* gain = row_of(round) == kKeyRow ? job.key_gain : job.query_gain;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        gains[round][i].load_if(gain && has(row_of(round)), gain + channel + i * kHalf);
      sources[round] = source(row_of(round)) + channel;
      asm volatile("" : "+l"(sources[round]));  // or it would be worked out after the wait
    }
  }

  DEVICE void prepare() const {
    Four given[kRounds][2];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        given[round][i].load_if(has(row_of(round)), sources[round] + i * kHalf);

#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = row_of(round);
      float4 a = given[round][0].values(), b = given[round][1].values();
      if (job.key_gain) {
        const float squares = sum_of_lanes<1, kLanes>(dot(a, a) + dot(b, b));
        const float4 scale = splat(rsqrtf(squares * (1.f / kWidth) + job.epsilon));
        a = a * scale * (gains[round][0].values() + splat(job.gain_offset));
        b = b * scale * (gains[round][1].values() + splat(job.gain_offset));
      }
      const float4 cos = job.rotations ? floats(cosines) : splat(1), sin = floats(sines);
      const Four turned[] = {rounded(a * cos - b * sin), rounded(b * cos + a * sin)};
      auto* cache = (row == kKeyRow ? job.keys : job.values) + task.in_cache(job, task.column);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Four four = row == kValueRow ? given[round][i] : turned[i];
        const int at = channel + i * kHalf;
        if (has(row)) st_shared_b64(address(row) + 2 * at, four.words);
        four.store_if(has(row) && row < kQueryRows && task.writes_cache, cache + at);
      }
    }
  }

  static DEVICE u32 address(int row) { return shared_base() + kNewOffset + row * kRowBytes; }
};

// ---- A warp's keys ------------------------------------------------------------------------------

// Copies a tile, if it has any key. Rows after the last are zeroed, since they reach real sums.
DEVICE void load_tile(const Attending& job, const Task& task, int tile, u32 stage) {
  constexpr int kRowChunks = kWidth / 8;
  const int first = task.first_column + tile * kTileKeys, count = task.column - first;
  if (count > 0) {
    const i64 corner = task.in_cache(job, first);
#pragma unroll
    for (int i = 0; i < kTileKeys * kRowChunks; i += 32) {
      const int at = i + threadIdx.x % 32, row = at / kRowChunks, chunk = at % kRowChunks;
      const i64 from = corner + (min(row, count - 1) * job.key_heads * kWidth + 8 * chunk);
      const u32 to = stage + row * kRowBytes + 16 * chunk;
      cp_async_if(true, to, job.keys + from, row >= count);
      cp_async_if(true, to + kTileKeys * kRowBytes, job.values + from, row >= count);
    }
  }
  cp_async_commit_group();
}

// A lane holds heads 2 * (lane % 4) and the next, as the columns of an MMA's accumulators.
class Softmax {
  const Attending& job;
  const int lane = threadIdx.x % 32;
  u32 queries[kSteps][2];
  float sums[kSteps][4] = {}, tops[2] = {kNoScore, kNoScore}, totals[2] = {};

 public:
  // A sink is a key that has a given score and no value. One warp begins with it.
  DEVICE Softmax(const Attending& job, const Task& task, bool takes_sinks) : job(job) {
    if (!job.sinks || !takes_sinks) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      u16 sink;
      ld_global(sink, job.sinks + task.first_head + min(lane % 4 * 2 + i, task.heads - 1));
      tops[i] = fmaxf(Input::widen(sink) * kLog2E, kNoScore), totals[i] = lane < 4;
    }
  }

  // Columns that no head needs repeat the last one.
  DEVICE void read_queries(int heads) {
    const u32 row = NewToken::address(kQueryRows + min(lane / 4, heads - 1)) + lane % 4 * 4;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) ld_shared_b32(&queries[i / 2][i % 2], row + 16 * i);
  }

  // Takes the first `count` rows of a tile, which lie `pitch` bytes apart.
  DEVICE void add(u32 keys, u32 values, u32 pitch, int count) {
    float halves[2][4] = {};  // two chains of MMAs, each half as long
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      u32 a[4];
      ldmatrix_x4(a, keys + lane % 16 * pitch + lane / 16 * 16 + 32 * step);
      mma_sync(halves[step % 2], a, queries[step]);
    }

    float scores[4], shrinks[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float score = (halves[0][i] + halves[1][i]) * job.scale;
      if constexpr (kCapsScores) score = job.softcap * tanhf(score / job.softcap);
      scores[i] = lane / 4 + i / 2 * 8 < count ? score * kLog2E : kNoScore;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float top = fmaxf(tops[i], fmaxf(scores[i], scores[i + 2]));
#pragma unroll
      for (int bit = 4; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, bit));
      shrinks[i] = ex2_approx_ftz(tops[i] - top), tops[i] = top;
      scores[i] = ex2_approx_ftz(scores[i] - top);
      scores[i + 2] = ex2_approx_ftz(scores[i + 2] - top);
      totals[i] = totals[i] * shrinks[i] + (scores[i] + scores[i + 2]);
    }

    const u32 own_values = values + (lane % 8 + lane / 16 * 8) * pitch + lane / 8 % 2 * 16;
    const u32 b[] = {movmatrix_trans(Input::pack(scores[0], scores[1])),
                     movmatrix_trans(Input::pack(scores[2], scores[3]))};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      u32 a[4];
      ldmatrix_x4_trans(a, own_values + 32 * step);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[step][i] *= shrinks[i % 2];
      mma_sync(sums[step], a, b);
    }
  }

  DEVICE void write_shares(u32 rows) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = lane % 4 * 2 + i;
      const u32 row = rows + 4 * kShareFloats * head;
      const float total = sum_of_lanes<4, 32>(totals[i]);
      if (head >= kHeads) continue;
#pragma unroll
      for (int n = 0; n < 2 * kSteps; ++n)
        st_shared_b32(row + 4 * (8 * n + lane / 4), F32::narrow(sums[n / 2][n % 2 * 2 + i]));
      if (lane < 4) st_shared_f32x4(row + 4 * kWidth, {tops[i], total});
    }
  }
};

// ---- The kernel ---------------------------------------------------------------------------------

DEVICE void store(const Attending& job, const Task& task, int head, int vector, Share share) {
  const i64 row = i64(task.sequence) * job.key_heads * job.group + task.first_head + head;
  share.result().store_if(!job.shares, job.y + row * kWidth + 4 * vector);
  if (!job.shares) return;
  float4* to = job.shares + (row * job.clusters + task.split / kClusterCtas) * (kShareFloats / 4);
  share.to_row(vector, [&](int at, float4 four) { to[at] = four; });
}

DEVICE void merge_and_store(const Attending& job, const Task& task) {
  const auto row_at = [](u32 offset, int head) {
    return shared_base() + offset + 4 * kShareFloats * head;
  };
  const int vectors = task.heads * kRowVectors;
  __syncthreads();
  for (int i = threadIdx.x; i < vectors; i += kThreads) {
    const int head = i / kRowVectors, vector = i % kRowVectors;
    const Share share = merged<kWarps>([&](int warp) {
      const u32 row = row_at(warp * kWarpBytes, head);
      return Share::of_row(vector, [&](int at) { return ld_shared_f32x4(row + 16 * at); });
    });
    const u32 own = row_at(kSharesOffset, head);
    if constexpr (kClusterCtas == 1) store(job, task, head, vector, share);
    else share.to_row(vector, [&](int at, float4 four) { st_shared_f32x4(own + 16 * at, four); });
  }
  if constexpr (kClusterCtas > 1) {
    __syncwarp();
    fence_release_shared_to_cluster();
    barrier_cluster_arrive();
    barrier_cluster_wait();
    const int each = ceil_div(vectors, kClusterCtas), first = blockIdx.x % kClusterCtas * each;
    for (int i = first + threadIdx.x; i < min(first + each, vectors); i += kThreads) {
      const int head = i / kRowVectors, vector = i % kRowVectors;
      const Share share = merged<kClusterCtas>([&](int rank) {
        const u32 row = mapa(row_at(kSharesOffset, head), rank);
        const auto load = [&](int at) { return ld_shared_cluster_f32x4(row + 16 * at); };
        return Share::of_row(vector, load);
      });
      store(job, task, head, vector, share);
    }
    __syncwarp();
    barrier_cluster_arrive();  // a CTA must outlive the reads of its shared memory
    barrier_cluster_wait();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) CLUSTER_DIMS
    packmul_attention(const __grid_constant__ Attending job) {
  const Task task(job);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int first_tile = warp * task.splits + task.split, tile_step = kWarps * task.splits;
  const int old_keys = task.column - task.first_column, old_tiles = ceil_div(old_keys, kTileKeys);
  const u32 stages = shared_base() + warp * kWarpBytes;

  const NewToken token(job, task);
#pragma unroll 1
  for (int i = 0; i < kStages; ++i)
    load_tile(job, task, first_tile + i * tile_step, stages + i * kStageBytes);
  Softmax softmax(job, task, first_tile == 0);

  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  token.prepare();
  __syncthreads();
  softmax.read_queries(task.heads);

#pragma unroll 1
  for (int tile = first_tile, i = 0; tile <= old_tiles; tile += tile_step, i = (i + 1) % kStages) {
    const u32 stage = stages + i * kStageBytes;
    const bool is_old = tile < old_tiles;
    cp_async_wait_group<kStages - 1>();
    __syncwarp();
    softmax.add(is_old ? stage : NewToken::address(kKeyRow),
                is_old ? stage + kTileKeys * kRowBytes : NewToken::address(kValueRow),
                is_old ? kRowBytes : 0, is_old ? old_keys - tile * kTileKeys : 1);
    __syncwarp();
    load_tile(job, task, tile + kStages * tile_step, stage);
  }
  softmax.write_shares(stages);
  merge_and_store(job, task);
}

// The second kernel that chooses tokens: a CTA takes one row of scores, and picks its token.
//
// A token's *gap* is how far its score lies below the best. Top-k, top-p and min-p each keep the
// tokens up to some gap, so nothing is sorted: two rounds of a histogram find that *limit*, and
// tokens that tie there all stay. Among those kept, the one with the best ratio of probability
// to exponential noise is a sample of their distribution: the one that torch.multinomial takes.
// Greedy decoding is a limit of 0, without noise.
//
// Every pass skips the chunks whose best score lies beyond the limit so far. Histograms hold
// integers, and sums have a fixed order, so the result is repeatable.
#pragma once
#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "choice/chunks.cuh"

constexpr int kThreads = 32 * kWarps, kThreadBins = kBins / kThreads;
constexpr float kNoLimit = 0x1.fffffep127f;  // only a token with a score of -inf lies beyond it

struct Shared {
  u32 bins[kBins];
  float sums[32];
  u64 bests[32];
  u32 found;
  float before;
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(dynamic_shared); }

// A gap's key has 24 bits, 12 for each round: 5 of exponent, for 2^-20 to 2^12, and 19 of mantissa.
constexpr u32 kLeastBits = (127 - 20) << 23, kDroppedBits = 4, kLastKey = kBins * kBins - 1;

DEVICE u32 key_of(float gap) {
  return min((max(__float_as_uint(gap), kLeastBits) - kLeastBits) >> kDroppedBits, kLastKey);
}

DEVICE float least_gap(u32 key) {
  return key ? __uint_as_float(kLeastBits + (key << kDroppedBits)) : 0;
}

DEVICE float most_gap(u32 key) {
  return key == kLastKey ? kNoLimit : __uint_as_float(kLeastBits + (key + 1 << kDroppedBits) - 1);
}

struct Row {
  const float4* scores;
  const float* maxima;
  u32 chunks, vocabulary;
  float best;

  DEVICE float gap_of(float score) const { return score == best ? 0 : best - score; }

  // Calls `visit(gap, token, noise)` for each token within the limit, or for each chunk's best
  // alone. Without `noises`, all have a noise of 1.
  template <class Visit>
  DEVICE void each(float limit, bool only_maxima, const float* noises, Visit visit) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    for (u32 first = warp; first < chunks; first += kThreads) {
      const u32 own = first + lane * kWarps;
      const float own_gap = own < chunks ? gap_of(maxima[own]) : infinity();
      if (only_maxima) {
        if (own_gap <= limit) visit(own_gap, 0, 1);
        continue;
      }
      for (u32 left = __ballot_sync(~0u, own_gap <= limit); left; left &= left - 1) {
        const u32 chunk = first + (__ffs(left) - 1) * kWarps;
        const float4 a = scores[64 * chunk + lane], b = scores[64 * chunk + 32 + lane];
        const float values[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        float noise[kLaneTokens];  // all loads go first, so that their latencies overlap
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i)
          noise[i] = noises ? noises[min(token_of(chunk, lane, i), vocabulary - 1)] : 1;
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i)
          if (const float gap = gap_of(values[i]); gap <= limit)
            visit(gap, token_of(chunk, lane, i), noise[i]);
      }
    }
  }
};

// Returns the sum over the threads before this one, and sets that over all.
DEVICE float sum_before(float value, float& total) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  auto running = [&](float sum) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float earlier = __shfl_up_sync(~0u, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    return sum;
  };
  const float within = running(value), lanes_before = __shfl_up_sync(~0u, within, 1);
  if (lane == 31) shared().sums[warp] = within;
  __syncthreads();
  const float warps = running(lane < kWarps ? shared().sums[lane] : 0);
  const float warps_before = __shfl_sync(~0u, warps, max(warp - 1, 0));
  total = __shfl_sync(~0u, warps, kWarps - 1);
  return (warp ? warps_before : 0) + (lane ? lanes_before : 0);
}

// What a limit must take in: `amount` of weight, and `share` of all that lies within the limit so
// far. A token weighs 2^(-gap * rate), so a rate of 0 counts tokens.
struct Quota {
  float amount, share, rate;
  float unit;  // of a bin, which holds weights relative to its least gap and so loses no range
  bool only_maxima;
};

// Returns the least limit that meets the quota, or `limit` if none does.
DEVICE float tighten(const Row& row, float limit, Quota quota) {
  u32 prefix = 0;  // the key's bits that are known
#pragma unroll 1
  for (int shift = kBinBits; shift >= 0; shift -= kBinBits) {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) shared().bins[bin] = 0;
    __syncthreads();
    if (threadIdx.x == 0) shared().found = kBins;  // all have read the last round's by now
    row.each(limit, quota.only_maxima, nullptr, [&](float gap, u32, float) {
      const u32 key = key_of(gap);
      if (key < prefix) return;
      const float excess = fmaxf(gap - least_gap(key >> shift << shift), 0);
      const u32 weight = fmaf(ex2_approx_ftz(-excess * quota.rate), quota.unit, 0.5f);
      atomicAdd(&shared().bins[(key >> shift) % kBins], weight);
    });
    __syncthreads();

    float weights[kThreadBins], own = 0, total;
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) {
      const u32 bin = threadIdx.x * kThreadBins + i;
      const float edge = ex2_approx_ftz(-least_gap(prefix | bin << shift) * quota.rate);
      own += weights[i] = shared().bins[bin] * edge / quota.unit;
    }
    float before = sum_before(own, total);
    if (shift) quota.amount += quota.share * total;
    u32 found = kBins;
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) {
      const bool meets = weights[i] > 0 && before + weights[i] >= quota.amount;
      if (found == kBins && meets) found = threadIdx.x * kThreadBins + i;
      if (found == kBins) before += weights[i];
    }
    if (const u32 first = ~redux_max(~found); first < kBins && first == found)
      atomicMin(&shared().found, found);
    __syncthreads();
    const u32 bin = shared().found;
    if (bin < kBins && bin == found) shared().before = before;
    __syncthreads();
    if (bin == kBins) break;
    quota.amount -= shared().before;
    prefix |= bin << shift;
    limit = fminf(limit, most_gap(prefix | (1 << shift) - 1));
  }
  return limit;
}

// Returns the largest of all threads' values.
DEVICE u64 block_max(u64 value) {
  auto across_lanes = [](u64 own) {
    const u32 high = redux_max(own >> 32);
    return u64(high) << 32 | redux_max(own >> 32 == high ? u32(own) : 0);
  };
  const int lane = threadIdx.x % 32;
  value = across_lanes(value);
  __syncthreads();
  if (lane == 0) shared().bests[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane < kWarps ? shared().bests[lane] : 0);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    packmul_choose(const __grid_constant__ Choosing job) {
  const i64 first_chunk = i64(blockIdx.x) * job.chunks;
  const i64 first_token = i64(blockIdx.x) * job.vocabulary;
  Row row = {job.scores + 64 * first_chunk, job.maxima + first_chunk, job.chunks, job.vocabulary,
             -infinity()};
  griddepcontrol_wait();
  for (u32 chunk = threadIdx.x; chunk < row.chunks; chunk += kThreads)
    row.best = fmaxf(row.best, row.maxima[chunk]);
  row.best = from_ordered(block_max(ordered(row.best)));

  const bool is_finite = fabsf(row.best) < infinity(), samples = job.noise && is_finite;
  const float rate = job.rate;
  float limit = 0;
  if (samples) {
    limit = kNoLimit;
    const float top_k = job.top_k, top_p = job.top_p;
    // The best k of the chunks' maxima are k tokens, so top-k need not look beyond them.
    const Quota quotas[] = {
        {top_k, 0, 0, 1, true}, {top_k, 0, 0, 1, false}, {0, top_p, rate, float(job.unit), false}};
#pragma unroll 1
    for (int i = top_k == 0 ? 2 : top_k > row.chunks; i < (top_p < 1 ? 3 : 2); ++i)
      limit = tighten(row, limit, i == 0 ? quotas[0] : i == 1 ? quotas[1] : quotas[2]);
    limit = fminf(limit, job.most_gap);
  }

  u64 winner = 0;  // of equals, the first token wins
  const float* noises = samples ? job.noise + first_token : nullptr;
  row.each(limit, false, noises, [&](float gap, u32 token, float noise) {
    const float merit = samples ? fmaf(-gap, rate, -__log2f(noise)) : 0;
    winner = max(winner, u64(ordered(merit)) << 32 | ~token);
  });
  const u32 token = ~u32(block_max(winner));
  if (threadIdx.x) return;
  job.tokens[blockIdx.x] = token;
  job.report[blockIdx.x] = job.noise && !is_finite ? -1 : i64(token);
  if (job.seen) job.seen[first_token + token] = 1;
}

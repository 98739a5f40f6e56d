// The first kernel that chooses tokens: turns logits into fp32 scores, with the repetition penalty,
// and notes the best of each chunk. A warp takes one chunk of one row.
#pragma once
#include "ptx/sync.cuh"
#include "choice/chunks.cuh"

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    packmul_scores(const __grid_constant__ Scoring job) {
  const int lane = threadIdx.x % 32;
  const u32 row_ctas = (job.chunks - 1) / kWarps + 1, row = blockIdx.x / row_ctas;
  const u32 chunk = blockIdx.x % row_ctas * kWarps + threadIdx.x / 32;
  griddepcontrol_launch_dependents();
  if (chunk >= job.chunks) return;

  Logit::Bits logits[kLaneTokens];
  bool seen[kLaneTokens];
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const u32 token = min(token_of(chunk, lane, i), job.vocabulary - 1);
    logits[i] = job.logits[row * job.row_stride + token];
    seen[i] = job.seen && job.seen[i64(row) * job.vocabulary + token];
  }
  const float penalty = job.penalty;
  float scores[kLaneTokens], best = -infinity();
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    float score = Logit::widen(logits[i]);
    if (seen[i]) score = score < 0 ? score * penalty : score / penalty;
    if (score != score) score = infinity();  // torch's argmax takes NaN for the largest, too
    scores[i] = token_of(chunk, lane, i) < job.vocabulary ? score : -infinity();
    best = fmaxf(best, scores[i]);
  }
  const i64 place = i64(row) * job.chunks + chunk;
  job.scores[place * 64 + lane] = {scores[0], scores[1], scores[2], scores[3]};
  job.scores[place * 64 + 32 + lane] = {scores[4], scores[5], scores[6], scores[7]};
  best = from_ordered(redux_max(ordered(best)));
  if (lane == 0) job.maxima[place] = best;
}

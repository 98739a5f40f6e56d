"""Bugs planted in a `tcgen05` pipeline that decodes A into tensor memory, alone and in a pair."""

import re

import numpy as np
import pytest

import ptxsim
from tests.ptxsim.running import ptx_for, run

pytestmark = pytest.mark.sim

# A label becomes a comment in the PTX, by which a test can take that line out.
SOURCE = r"""
using u32 = unsigned;
#define PTX(label, text, ...) asm volatile("/*" #label "*/ {" text ";}" :: __VA_ARGS__ : "memory")
#define BEFORE(label) PTX(label, "tcgen05.fence::before_thread_sync")
#define AFTER(label) PTX(label, "tcgen05.fence::after_thread_sync")
#define WAIT(label, barrier, parity) PTX(label, ".reg .pred p; again: " \
  "mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again", "r"(barrier), "r"(parity))
#define ARRIVE(label, barrier) PTX(label, "mbarrier.arrive.shared::cluster.b64 _, [%0]", \
  "r"((barrier) & 0xFFFFFF))
#define COMMIT(label, barrier) PTX(label, "tcgen05.commit." GROUP ".mbarrier::arrive::one" \
  ".shared::cluster.multicast::cluster.b64 [%0], %1", "r"(barrier), "h"(short(2 * BLOCKS - 1)))
#define MEET(label) PTX(label, "barrier.cluster.arrive; barrier.cluster.wait")

// Warps 0 to 3 fill one slot of A and B, warp 8 multiplies, and warps 4 to 7 drain the sums.
// There are two tiles of two steps: a is [2][2][128 * BLOCKS][32], b [2][2][32][32].
extern "C" __global__ void kernel(const uint4* a, const uint4* b, int* c) {
  __shared__ __align__(1024) uint4 tile[64];
  __shared__ unsigned long long barriers[4];
  __shared__ u32 allocation;
  const u32 t = threadIdx.x, warp = t / 32, row = 128 * blockIdx.x + t % 128;
  const u32 full = __cvta_generic_to_shared(barriers), empty = full + 8;
  const u32 ready = full + 16, drained = full + 24;
  const u32 arrivals = t % 3 ? 1 : 128 * BLOCKS;
  if (t < 4) PTX(, "mbarrier.init.shared.b64 [%0], %1", "r"(full + 8 * t), "r"(arrivals));
  if (warp == 8) {
    PTX(, "tcgen05.alloc." GROUP ".sync.aligned.b32 [%0], 64", "l"(&allocation));
    PTX(, "tcgen05.relinquish_alloc_permit." GROUP ".sync.aligned");
  }
  MEET();
  const u32 sums = allocation, operand = sums + 32, lanes = warp % 4 * 32 << 16;

  if (warp < 4) {
    for (int step = 0; step < 4; ++step) {
      const int at = 2 * (128 * BLOCKS * step + row);
      const uint4 x = a[at], y = a[at + 1];
      WAIT(wait for the slot, empty, step & 1 ^ 1);
      AFTER(fence after empty);
      if (t < 64 / BLOCKS) tile[t % 2 * 32 + t / 2] = b[64 * step + 32 * blockIdx.x + t];
      PTX(proxy fence, "fence.proxy.async");
      PTX(store, "tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8}",
          "r"(operand + lanes), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w),
          "r"(y.x), "r"(y.y), "r"(y.z), "r"(y.w));
      PTX(wait for the store, "tcgen05.wait::st.sync.aligned");
      BEFORE(fence before full);
      ARRIVE(, full);
    }
  } else if (warp < 8) {
    for (int pass = 0; pass < 2; ++pass) {
      WAIT(wait for the sums, ready, pass);
      AFTER(fence after ready);
      for (int column = 0; column < 32; column += 2) {
        int2 pair;
        asm volatile("tcgen05.ld.sync.aligned.32x32b.x2.b32 {%0, %1}, [%2];"
                     : "=r"(pair.x), "=r"(pair.y) : "r"(sums + lanes + column) : "memory");
        *(int2*)(c + 32 * (128 * BLOCKS * pass + row) + column) = pair;
      }
      PTX(wait for the load, "tcgen05.wait::ld.sync.aligned");
      BEFORE(fence before drained);
      ARRIVE(, drained);
    }
  } else if (t == 256 && blockIdx.x == 0) {
    const u32 form = 2 << 4 | 1 << 7 | 1 << 10 | 32 / 8 << 17 | 128 * BLOCKS / 16 << 24;
    const auto matrix = __cvta_generic_to_shared(tile) / 16 | 32 << 16 | 8ull << 32 | 1ull << 46;
    for (int step = 0; step < 4; ++step) {
      if (step == 2) WAIT(wait for the drain, drained, 0);
      WAIT(wait for the operands, full, step & 1);
      AFTER(fence after full);
      PTX(, ".reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma." GROUP ".kind::i8 "
          "[%0], [%1], %2, %3, p", "r"(sums), "r"(operand), "l"(matrix), "r"(form),
          "r"(step & 1));
      COMMIT(commit the slot, empty);
      if (step & 1) COMMIT(commit the sums, ready);
    }
  }
  MEET(last barrier);
  if (warp == 8) PTX(free, "tcgen05.dealloc." GROUP ".sync.aligned.b32 %0, 64", "r"(sums));
}
"""

NO_AFTER, NO_BEFORE = "no tcgen05.fence::after", "no tcgen05.fence::before"
OMISSIONS = {
    "fence after empty": (ptxsim.Race, f"write of .* read by the tensor core work.*{NO_AFTER}"),
    "fence after full": (ptxsim.Race, f"read of .* written by a tcgen05.st.*{NO_AFTER}"),
    "fence after ready": (ptxsim.Race, f"read of .* written by the tensor core work.*{NO_AFTER}"),
    "fence before full": (ptxsim.Race, f"written by a tcgen05.st.*{NO_BEFORE}"),
    "fence before drained": (ptxsim.Race, f"read by a tcgen05.ld.*{NO_BEFORE}"),
    "proxy fence": (ptxsim.Race, "no fence.proxy.async"),
    "wait for the store": (ptxsim.Race, "a tcgen05.wait::st or a barrier is missing"),
    "wait for the load": (ptxsim.Race, "a tcgen05.wait::ld or a barrier is missing"),
    "wait for the slot": (
        ptxsim.Fault,
        "being read by the tensor core work|written|waits for|previous phase",
    ),
    "wait for the drain": (ptxsim.Race, "tcgen05.ld"),
    "wait for the operands": ((ptxsim.Race, ptxsim.TensorMemoryMisuse), "written"),
    "wait for the sums": ((ptxsim.Race, ptxsim.TensorMemoryMisuse), "no tcgen05.commit|never"),
    "commit the slot": (ptxsim.Deadlock, "warp 0 of CTA 0 waits for the mbarrier"),
    "commit the sums": (ptxsim.Deadlock, "warp 4 of CTA 0 waits for the mbarrier"),
    "store": (ptxsim.TensorMemoryMisuse, "column 480 .* has never been written"),
    "last barrier": (ptxsim.Fault, "release of|not allocated"),
    "free": (ptxsim.TensorMemoryMisuse, "exits without freeing 64 columns"),
}


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "pair"])
def pipeline(request):
    """Runs the kernel without the labelled statement, and checks its result."""
    blocks = request.param
    source = f'#define BLOCKS {blocks}\n#define GROUP "cta_group::{blocks}"\n{SOURCE}'
    ptx = ptx_for(source, "sm_100a")
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (2, 2, rows, 32), np.int8) for rows in (128 * blocks, 32))

    def launch(omitted, seed, **options):
        mutated, count = re.subn(rf"/\*{omitted}\*/.*", "", ptx)
        assert count or omitted is None
        c = np.zeros((2, 128 * blocks, 32), np.int32)
        shape = {"grid": blocks, "cluster": blocks, "block": 288}
        run(ptxsim.parse(mutated), a, b, c, seed=seed, **shape, **options)
        np.testing.assert_array_equal(c, np.einsum("tsmk,tsnk->tmn", a, b, dtype=np.int32))

    return launch


def test_the_pipeline_is_sound(pipeline, sim_seed):
    for seed in range(sim_seed, sim_seed + 4):
        pipeline(None, seed)


@pytest.mark.parametrize("omitted", OMISSIONS)
def test_every_statement_is_needed(pipeline, omitted, sim_seed):
    fault, report = OMISSIONS[omitted]
    with pytest.raises(fault, match=report):
        pipeline(omitted, sim_seed)


def test_the_fences_can_be_waived_but_not_the_waits(pipeline, sim_seed):
    pipeline("fence (before|after) [a-z]+", sim_seed, tcgen05_fences=False)
    with pytest.raises(ptxsim.Race, match="wait::st"):
        pipeline("wait for the store", sim_seed, tcgen05_fences=False)

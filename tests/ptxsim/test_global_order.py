"""Races in global memory, and the ways of avoiding them that ptxsim accepts."""

import numpy as np
import pytest

import ptxsim
from tests.ptxsim.running import from_cuda, run, run_body

pytestmark = pytest.mark.sim

BLOCKS, THREADS = 5, 64
LAST_ARRIVER = """
extern "C" __global__ void kernel(int* partials, unsigned* arrivals, int* sums) {
  __shared__ bool last;
  partials[blockIdx.x * blockDim.x + threadIdx.x] = blockIdx.x * threadIdx.x;
  BEFORE;
  if (threadIdx.x == 0) {
    unsigned before;
    ARRIVE;
    last = before == gridDim.x - 1;
  }
  __syncthreads();
  if (!last) return;
  int sum = 0;
  for (int i = 0; i < gridDim.x; ++i) sum += partials[i * blockDim.x + threadIdx.x];
  sums[threadIdx.x] = sum;
}
"""
RELAXED = "before = atomicAdd(arrivals, 1)"


def atom(order):
    return f'asm volatile("atom.{order}.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(arrivals))'


def last_arriver(before, arrive, seed):
    kernel = from_cuda(LAST_ARRIVER.replace("BEFORE", before).replace("ARRIVE", arrive))
    partials, arrivals, sums = (np.zeros(n, np.int32) for n in (BLOCKS * THREADS, 1, THREADS))
    run(kernel, partials, arrivals, sums, grid=BLOCKS, block=THREADS, seed=seed)
    return sums


@pytest.mark.parametrize(
    ("before", "arrive"),
    [
        ("__syncthreads()", f"__threadfence(); {RELAXED}; __threadfence()"),
        ("__threadfence(); __syncthreads()", f"__threadfence(); {atom('acquire.gpu')}"),
        ("__syncthreads()", atom("acq_rel.gpu")),
    ],
)
def test_the_last_block_may_read_what_was_released(before, arrive, sim_seed):
    expected = sum(range(BLOCKS)) * np.arange(THREADS)
    np.testing.assert_array_equal(last_arriver(before, arrive, sim_seed), expected)


@pytest.mark.parametrize(
    ("before", "arrive"),
    [
        pytest.param("__syncthreads()", f"{RELAXED}; __threadfence()", id="no release"),
        pytest.param("__syncthreads()", atom("release.gpu"), id="no acquire"),
        pytest.param("__syncthreads()", atom("acq_rel.cta"), id="too narrow a scope"),
        pytest.param("", atom("acq_rel.gpu"), id="another warp's writes"),
    ],
)
def test_the_last_block_may_not_read_what_was_not(before, arrive, sim_seed):
    report = r"read at offset \d+ of argument 0 .* the write by warp \d of CTA \d \(st.global"
    with pytest.raises(ptxsim.Race, match=report):
        last_arriver(before, arrive, sim_seed)


def test_a_release_passes_on_what_was_acquired():
    """Each CTA reads the first one's value, though it hears only from the CTA before it."""
    kernel = from_cuda("""
    extern "C" __global__ void kernel(int* tickets, volatile int* flags, int* values) {
      const int turn = atomicAdd(tickets, 1);
      while (turn > 0 && !flags[turn - 1]) {}
      asm volatile("membar.gl;" ::: "memory");
      values[turn] = values[0] + 1;
      __threadfence();
      flags[turn] = 1;
    }""")
    tickets, flags, values = np.zeros((3, 4), np.int32)
    run(kernel, tickets, flags, values, grid=4, block=1)
    assert values.tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("shape", [{"warps": 2}, {"grid": 2}], ids=str)
def test_two_writers_must_agree_or_keep_apart(shape):
    who = "mov.u32 %r0, %ctaid.x; selp.b32 %r1, 1, 0, %p7; add.u32 %r0, %r0, %r1;"
    assert run_body("st.global.b32 [%out], 7;", **shape)[0] == 7
    apart = "mad.wide.u32 %d0, %r0, 1, %out; st.global.b8 [%d0], %r0;"
    assert run_body(who + apart, **shape)[0] == 0x100
    with pytest.raises(ptxsim.Race, match="write at offset 0 of argument 1"):
        run_body(who + "st.global.b32 [%out], %r0;", **shape)


def test_a_barrier_orders_the_writes_of_a_block():
    body = "@%p6 st.global.b32 [%out], 1; bar.sync 0; @%p7 st.global.b32 [%out], 2;"
    assert run_body(body, warps=2)[0] == 2


def test_a_sleeping_warp_sees_time_pass_and_memory_change():
    kernel = from_cuda("""extern "C" __global__ void kernel(volatile int* flag, long long* slept) {
      long long start, end;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      while (*flag < 3) asm volatile("nanosleep.u32 50;");
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(end));
      *slept = end - start;
    }""")
    flag, slept = np.zeros(1, np.int32), np.zeros(1, np.int64)
    run(kernel, flag, slept, on_sleep=lambda: np.add(flag, 1, out=flag))
    assert slept.tolist() == [150]

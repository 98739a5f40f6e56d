"""Sound kernels that are hard on an interpreter: divergence, address spaces, order and poison."""

import random

import numpy as np
import pytest

import ptxsim
from tests.ptxsim.running import from_cuda, run, run_body

pytestmark = pytest.mark.sim

LANES = np.arange(32)
STORE = "mad.wide.u32 %d7, %t, 4, %out; st.global.b32 [%d7], %r0;"


def run_cuda(body, threads=32, prelude="", **options):
    """`body` leaves the result of thread `t` in `y[t]`."""
    kernel = from_cuda(
        f"""{prelude}
        extern "C" __global__ void kernel(int* y) {{ const int t = threadIdx.x; {body} }}"""
    )
    y = np.zeros(threads, np.int32)
    run(kernel, y, block=threads, **options)
    return y


def test_lanes_leave_a_loop_apart_and_meet_again():
    y = run_cuda("""
        int steps = 0;
        for (int n = t + 1; n != 1; n = n % 2 ? 3 * n + 1 : n / 2) ++steps;
        y[t] = __shfl_xor_sync(~0u, steps, 1);""")

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    assert y.tolist() == [steps((t ^ 1) + 1) for t in range(32)]


def test_lanes_meet_in_different_warp_barriers():
    body = f"""
        mad.lo.u32 %r1, %t, 4, %tile; xor.b32 %r2, %r1, 64; setp.lt.u32 %p0, %t, 16;
        @%p0 bra low;
        st.shared.b32 [%r1], 2; bar.warp.sync -1; ld.shared.b32 %r0, [%r2]; bra done;
    low:
        st.shared.b32 [%r1], 1; bar.warp.sync -1; ld.shared.b32 %r0, [%r2];
    done: {STORE}"""
    assert run_body(body)[:32].tolist() == [2] * 16 + [1] * 16


def test_an_indexed_branch():
    body = f"""
        rem.u32 %r1, %t, 3;
    cases: .branchtargets first, second, done;
        mov.b32 %r0, 0; brx.idx %r1, cases;
    first: add.u32 %r0, %r0, 10;
    second: activemask.b32 %r2; popc.b32 %r2, %r2; add.u32 %r0, %r0, %r2;
    done: {STORE}"""
    assert run_body(body)[:32].tolist() == ([32, 22, 0] * 11)[:32]


def test_threads_that_have_exited_are_not_waited_for():
    y = run_cuda("if (t >= 40) return; y[t] = __syncthreads_count(t % 2);", threads=100)
    assert y.tolist() == [20] * 40 + [0] * 60


def test_one_pointer_reaches_four_address_spaces():
    body = """
        __shared__ int shared[32];
        int local[4] = {t, 2 * t, 3 * t, 4 * t};
        shared[t] = -t;
        int* const places[] = {shared + t, local + t / 4 % 4, y + t};
        *places[t % 3] += 100;
        y[t] = *places[t % 3] + table[t % 4];"""
    y = run_cuda(body, prelude="__constant__ int table[] = {1000, 2000, 3000, 4000};")
    before = np.choose(LANES % 3, [-LANES, (LANES // 4 % 4 + 1) * LANES, 0])
    np.testing.assert_array_equal(y, before + 100 + 1000 * (LANES % 4 + 1))


def test_blocks_and_threads_in_three_dimensions():
    kernel = from_cuda("""extern "C" __global__ void kernel(int (*y)[2][3][4][3][5]) {
        y[blockIdx.z][blockIdx.y][blockIdx.x][threadIdx.z][threadIdx.y][threadIdx.x] += 1; }""")
    y = np.zeros((2, 2, 3, 4, 3, 5), np.int32)
    run(kernel, y, grid=(3, 2, 2), block=(5, 3, 4))
    assert (y == 1).all()


@pytest.mark.parametrize("source", ["ld.shared.b32 %r0, [%tile];", "mov.b32 %r0, %r1;"])
def test_what_was_never_written_is_a_nan(source):
    words = run_body(source + STORE)[:32]
    assert np.isnan(words.view(np.float32)).all()
    assert np.isnan(words.view(np.float16)).all()


def test_a_bulk_store_lands_only_when_it_is_waited_for():
    body = """
        st.shared.v4.b32 [%tile], {7, 7, 7, 7}; fence.proxy.async;
        @%first cp.async.bulk.global.shared::cta.bulk_group [%out], [%tile], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
        ld.global.b32 %r0, [%out]; cp.async.bulk.wait_group 0; ld.global.b32 %r1, [%out];
        st.global.v2.b32 [%out+16], {%r0, %r1};"""
    assert run_body(body)[:6].tolist() == [7, 7, 7, 7, 0, 7]


def test_the_seed_decides_the_order_of_warps():
    body = f"atom.global.add.u32 %r0, [%out+1020], 1; {STORE}"

    def order(seed):
        return tuple(run_body(body, warps=4, seed=seed)[:128:32])

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(20)}) > 8


@pytest.mark.parametrize("seed", range(10))
def test_merging_instructions_changes_no_register(seed):
    """Few registers make many repeats and hazards. `nanosleep` keeps instructions apart."""
    forms = [
        "add.f32 R, R, R;",
        "fma.rn.bf16x2 R, R, R, R;",
        "cvt.rn.f16x2.f32 R, R, R;",
        "lop3.b32 R, R, R, R, 0x96;",
        "lop3.b32 R, R, R, R, 0xe8;",
        "mov.b32 {%h0, %h1}, R; mov.b32 R, {%h1, %h0};",
        "setp.lt.s32 %p0, R, R; @!%p0 add.f32 R, R, R;",
        "mad.lo.u32 R, %t, 0x01234567, 0x3f803f80;",
    ]
    pick = random.Random(seed)
    statements = [f"mad.lo.u32 %r{i}, %t, {0x9E3779 + i}, 0x3e003e00;" for i in range(3)]
    for index in range(40):
        form = pick.choice(forms)
        while "R" in form:
            form = form.replace("R", f"%r{pick.randrange(3)}", 1)
        # Half come twice, and %r3 gathers every value, so that a later one cannot hide a slip.
        statements += [form] * pick.randint(1, 2)
        statements.append(f"mad.lo.u32 %r3, %r3, 31, %r{index % 3};")
    dump = "mad.wide.u32 %d7, %t, 16, %out; st.global.v4.b32 [%d7], {%r0, %r1, %r2, %r3};"
    merged = "".join(statements)
    apart = merged.replace(";", "; nanosleep.u32 0;")
    np.testing.assert_array_equal(run_body(merged + dump), run_body(apart + dump))


def test_an_entry_is_chosen_by_name():
    ptx = ".target sm_80 .entry first() { ret; } .entry second() { trap; }"
    run(ptxsim.parse(ptx, "first"))
    with pytest.raises(ptxsim.IllegalOperation):
        run(ptxsim.parse(ptx, "second"))
    with pytest.raises(ValueError, match=r"\['first', 'second'\]"):
        ptxsim.parse(ptx)
    with pytest.raises(ValueError, match=r"parameters of \[4\] bytes: first takes \[\]"):
        run(ptxsim.parse(ptx, "first"), bytes(4))

"""What ptxsim refuses, and how it says so."""

import numpy as np
import pytest

import ptxsim
from tests.ptxsim.probes.probe import kernel_around
from tests.ptxsim.running import from_cuda, run, run_body

pytestmark = pytest.mark.sim

BULK_STORE = "cp.async.bulk.global.shared::cta.bulk_group"
TENSOR_STORE = "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group"
TENSOR_PREFETCH = "cp.async.bulk.prefetch.tensor.2d.L2.global"
WAIT = "griddepcontrol.wait;"


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("ld.global.b32 %r0, [%in+1024];", "read of 4 bytes at offset 1024 of argument 0"),
        ("st.global.b32 [%out+-4], %t;", "write of 4 bytes at offset -4 of argument 1"),
        ("mad.wide.u32 %d0, %t, 4, %out; st.global.b32 [%d0+900], %t;", "offset 1024 of"),
        ("st.global.b32 [%in], %t;", "argument 0, which is read-only"),
        ("mov.u64 %d0, 0; ld.global.b32 %r0, [%d0];", "read of 4 bytes"),
        ("ld.shared.b32 %r0, [%tile+40000];", "bytes 40000 to 40004 of the shared memory"),
        ("st.shared.b32 [%tile+-4], %t;", "bytes -4 to 0 of the shared memory"),
        ("cp.async.cg.shared.global [%tile], [%in+1024], 16;", "offset 1024 of argument 0"),
        (f"{BULK_STORE} [%out+1008], [%tile], 32;", "write of 32 bytes at offset 1008"),
        ("mapa.shared::cluster.u32 %r0, %tile, 1; ld.shared::cluster.b32 %r0, [%r0];", "rank 1"),
        ("prefetch.global.L2 [%in+1024];", "offset 1024 of argument 0"),
        ("cp.async.bulk.prefetch.L2.global [%in], 1040;", "read of 1040 bytes"),
        ("ld.param.b32 %r0, [map+128];", "of param memory"),
    ],
)
def test_an_access_out_of_bounds(body, report):
    with pytest.raises(ptxsim.OutOfBounds, match=f"{report}.*\n  in warp 0 of CTA 0: "):
        run_body(body)


@pytest.mark.parametrize(
    "body",
    [
        "ld.global.b32 %r0, [%in+2];",
        "st.global.v4.b32 [%out+8], {%t, %t, %t, %t};",
        "ld.shared.v2.b32 {%r0, %r1}, [%tile+4];",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%tile+8];",
        "atom.global.add.u32 %r0, [%out+1], 1;",
        "cp.async.cg.shared.global [%tile+8], [%in], 16;",
        "cp.async.cg.shared.global [%tile], [%in+8], 16;",
        "cp.async.cg.shared.global [%tile], [%in+8], 16, 4;",
        f"{BULK_STORE} [%out+8], [%tile], 16;",
        f"{BULK_STORE} [%out], [%tile+8], 16;",
        f"{BULK_STORE} [%out], [%tile], 24;",
        "mbarrier.init.shared.b64 [%tile+4], 1;",
    ],
)
def test_a_misaligned_access(body):
    with pytest.raises(ptxsim.Misaligned, match="in warp 0 of CTA 0"):
        run_body(body)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("trap;", "trapped"),
        ("@%first bar.sync 0;", "lanes 0x00000001 execute it; 0xffffffff must"),
        ("@%first shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "0xffffffff must"),
        ("cp.async.ca.shared.global [%tile], [%in], 4, 5;", "a source size of 5"),
        ("prefetch.tensormap [%map];", "does not hold a tensor map"),
        ("wgmma.fence.sync.aligned;", "not part of a whole warpgroup"),
    ],
)
def test_an_illegal_operation(body, report):
    with pytest.raises(ptxsim.IllegalOperation, match=report):
        run_body(body)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("bar.sync 16;", "a CTA has 16"),
        ("bar.sync 1, 48;", "not whole warps"),
        ("bar.arrive 1, 64; bar.arrive 1, 64;", "second arrival of one warp on barrier 1"),
        ("mbarrier.arrive.shared.b64 _, [%barrier];", "is not initialised"),
        ("mbarrier.init.shared.b64 [%barrier], 0;", "a count of 0"),
        (
            "mbarrier.init.shared.b64 [%barrier], 1; mbarrier.arrive.shared.b64 _, [%barrier];",
            "32 arrivals on the mbarrier",
        ),
    ],
)
def test_a_misused_barrier(body, report):
    with pytest.raises(ptxsim.BarrierMisuse, match=report):
        run_body(body)


@pytest.mark.parametrize(
    ("copy", "fault", "report"),
    [
        (f"{TENSOR_STORE} [%map, {{-4}}], [%tile];", ptxsim.IllegalOperation, "negative"),
        (f"{TENSOR_STORE} [%map, {{2}}], [%tile];", ptxsim.Misaligned, "8 bytes into a row"),
        (f"{TENSOR_STORE} [%map, {{0}}], [%tile+64];", ptxsim.Misaligned, "multiple of 128"),
        (f"{TENSOR_STORE} [%map, {{24}}], [%tile];", ptxsim.OutOfBounds, "32 bytes at offset 96"),
        (f"{TENSOR_PREFETCH} [%map, {{0, 0}}];", ptxsim.IllegalOperation, "2 coordinates for 1"),
    ],
)
def test_a_bad_tensor_copy(copy, fault, report):
    words = np.zeros(30, np.int32)  # they end in the middle of 16 bytes
    tensor_map = ptxsim.encode_tensor_map(
        address=words.ctypes.data, element_bytes=4, shape=[30], strides=[], box=[16]
    )
    with pytest.raises(fault, match=report):
        run(ptxsim.parse(kernel_around(copy)), bytes(8), words, tensor_map, block=1)


def test_registers_that_nobody_gives_up():
    def run_with(count):
        body = f"""setp.lt.u32 %p0, %t, 256;
            @%p0 setmaxnreg.inc.sync.aligned.u32 {count};
            @!%p0 setmaxnreg.dec.sync.aligned.u32 40;"""
        ptx = kernel_around(body).replace("map[128])", "map[128]) .maxntid 384, 1, 1")
        run(ptxsim.parse(ptx), bytes(8), bytes(8), bytes(128), block=384)

    run_with(232)  # 384 threads start with 168 each, and 2 * 232 + 40 = 3 * 168
    with pytest.raises(ptxsim.Deadlock, match="waits for the spare registers of CTA 0"):
        run_with(240)
    with pytest.raises(ptxsim.IllegalOperation, match="holds 168 registers"):
        run_with(160)


def test_an_endless_loop():
    with pytest.raises(ptxsim.Deadlock, match="still running after 100 steps"):
        run_body("again: bra again;", max_steps=100)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (f"ld.global.b32 %r0, [%out]; {WAIT}", "read of argument 1 before griddepcontrol.wait"),
        (f"st.global.b32 [%out], %t; {WAIT}", "write to argument 1 before"),
        (f"red.global.add.u32 [%out], 1; {WAIT}", "write to argument 1 before"),
        (f"cp.async.cg.shared.global [%tile], [%out], 16; {WAIT}", "read of argument 1 before"),
        (f"@%first {BULK_STORE} [%out], [%tile], 16; {WAIT}", "write to argument 1 before"),
        (f"{WAIT} ld.global.nc.b32 %r0, [%out];", "ld.global.nc up to a read of argument 1"),
        (f"@%p6 {WAIT} ld.global.b32 %r0, [%out];", "in warp 1 of CTA 0"),
        ("ld.global.b32 %r0, [%in];", "never executes griddepcontrol.wait"),
    ],
)
def test_a_breach_of_dependent_launch(body, report):
    with pytest.raises(ptxsim.DependentLaunchViolation, match=report):
        run_body(body, warps=2, dependent=True)


def test_one_warp_may_wait_for_the_previous_kernel_on_behalf_of_others():
    body = f"ld.global.b32 %r0, [%in+28]; @%p6 {WAIT} bar.sync 0; @%p7 st.global.b32 [%out], %r0;"
    assert run_body(body, warps=2, dependent=True)[0] == 7


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("vabsdiff.u32.u32.u32 %r0, %t, %t;", r"vabsdiff.u32.u32.u32 at PTX line \d+: unknown ins"),
        ("add.sat.s32 %r0, %t, %t;", "unknown modifier .sat"),
        ("add.u32 %r0, %t, %t, %t;", "unexpected operand %t"),
        ("add.u32 %r0, %t;", "too few operands"),
        ("add.u32 %r0, %t, %in;", "%in has 64 bits, not 32"),
        ("mov.u32 %r0, %clock;", "unknown operand %clock"),
        ("bra nowhere;", "unknown label nowhere"),
        ("ret; brkpt; pmevent 1;", "(?s)brkpt.*pmevent"),  # all are listed, reachable or not
    ],
)
def test_unknown_ptx_is_refused_before_it_runs(body, report):
    with pytest.raises(ptxsim.Unsupported, match=report):
        ptxsim.parse(kernel_around(body))


def test_an_instruction_of_a_later_gpu_is_refused():
    with pytest.raises(ptxsim.Unsupported, match="needs sm_90"):
        ptxsim.parse(kernel_around(WAIT).replace("sm_90a", "sm_80"))


@pytest.mark.parametrize(
    ("options", "report"),
    [
        ({"block": 1025}, "allows 1024 threads"),
        ({"grid": 0}, "positive sizes"),
        ({"grid": 3, "cluster": 2}, "not a multiple of cluster"),
        ({"grid": 9, "cluster": 9}, "allows 8"),
        ({"shared_bytes": 200 << 10}, "shared_bytes=204800"),
    ],
)
def test_a_launch_that_the_driver_would_refuse(options, report):
    with pytest.raises(ValueError, match=report):
        run_body("", **options)


def test_a_report_names_the_source_line_and_its_callers():
    kernel = from_cuda("""__device__ __forceinline__ void put(int* y, int at) { y[at] = 1; }
        extern "C" __global__ void kernel(int* y) {
          put(y, blockIdx.x * blockDim.x + threadIdx.x);
        }""")
    place = r"in warp 1 of CTA 2: st.global.\w+ at kernel.cu:1 <- kernel.cu:3 \(PTX line \d+\)"
    with pytest.raises(ptxsim.OutOfBounds, match=place):
        run(kernel, np.zeros(191, np.int32), grid=3, block=64)

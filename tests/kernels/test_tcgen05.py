"""The tcgen05 pipeline. `pytest --sim-blackwell` also runs the shared tests on it."""

import numpy as np
import pytest
import torch

import packmul as pm
import ptxsim
from packmul import planner, runtime
from packmul.hardware import NAMED, TCGEN05
from packmul.kernels import Config, Infeasible, describe
from packmul.kernels.columns import COLUMNS, MIN_OPERAND_SLOTS, plan_columns
from packmul.kernels.kernel import headers
from packmul.ops import trial
from packmul.ops.explain import request_of
from packmul.runtime import Program, build
from tests.block_scaled import Operand, rounded
from tests.conftest import Target
from tests.epilogues.checking import Problem, eighths, fused_types, quantized_groups
from tests.epilogues.test_pipelines import everything
from tests.experts import Experts
from tests.kernels.test_compile import USUAL
from tests.kernels.test_pipelines import check_exact
from tests.ops import test_grouped
from tests.ptxsim.running import run
from tests.reference import assert_exact, guarded_linear, seeded, small_integers

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
B200 = NAMED["sm_100"]


def config(text):
    return f"tcgen05 channels=128 strips=2 {text}"


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sim", "gpu")]
)
def blackwell(request):
    """Simulated, it has two SMs, so that a persistent block takes several tiles."""
    if request.param == "sim":
        return request.getfixturevalue("simulate")("sm_100", sms=2)
    device = request.getfixturevalue("cuda")
    if TCGEN05 not in (gpu := runtime.gpu_for(device)).hardware.unproven:
        pytest.skip("tcgen05 needs sm_100 or sm_103")
    return Target(device, gpu)


@pytest.mark.parametrize(
    ("text", "m", "n", "k"),
    [
        ("tokens=16 persistent", 35, 148, 3 * 128 - 40),
        ("tokens=16 persistent", 1, 8, 8),
        ("tokens=16 persistent", 5, 16, 34 * 128),  # every ring goes round more than twice
        ("tokens=80 split=2", 83, 20, 3 * 128 - 40),
        ("tokens=256 persistent", 259, 132, 136),  # one slot of sums, and half blocks of x
        ("tokens=64 persistent paired", 67, 276, 3 * 128 - 40),  # an odd block has no channels
    ],
)
def test_ragged_edges(blackwell, text, m, n, k):
    check_exact(blackwell, config(text), m, n, k)


@pytest.mark.parametrize("text", ["tokens=48 persistent", "tokens=96 persistent paired"])
def test_pieces_of_every_length(blackwell, text):
    counts, device = [0, 3, 50, 0, 33, 17], blackwell.device
    experts, offsets = Experts(len(counts), 136, 136, F16), test_grouped.ends(counts, device)
    test_grouped.check(device, experts, offsets, sum(counts) + 2, F16, config=config(text))


@pytest.mark.parametrize(
    ("name", "text"), [(None, "tokens=96 persistent paired"), ("nvfp4", "tokens=32 persistent")]
)
def test_gathered_rows(blackwell, name, text):
    device, m, n, k = blackwell.device, 70, 24, 256
    if name is None:
        experts = Experts(3, n, k)
        w, dense = experts.pack(device), experts.dense
    else:
        operand = Operand(name, 3, n, k)
        w, dense = operand.as_weight(device), operand.values
    x, ids = small_integers(m, k, dtype=BF16), torch.randint(3, (m, 1), generator=seeded())
    y = torch.full((m, n), torch.nan, device=device)
    y = trial._gathered(x.to(device), w, ids.to(device), y, config(text))
    seen = rounded(x, name) if name else x.double()
    expected = torch.einsum("mk,mnk->mn", seen, dense[ids[:, 0]])
    torch.testing.assert_close(y.cpu(), expected.float(), rtol=1e-5, atol=1e-4)


def test_an_epilogue_with_operands_and_reductions(blackwell):
    m, n, device = 35, 260, blackwell.device
    operands = [eighths(*shape, device=device) for shape in [(m, n), (n,), (m,)]]
    text = config("tokens=32 persistent paired")
    Problem(device, m, n).check(everything, operands, 0, config=text)


def test_a_table_of_values(blackwell):
    w = pm.quantize(torch.randn(24, 128, generator=seeded()).to(blackwell.device, F16), "nf4")
    identity = torch.eye(128, dtype=F16, device=blackwell.device)[:16]
    y = pm.linear(identity, w, out_dtype=F32, config=config("tokens=16 persistent"))
    torch.testing.assert_close(y.T, w.dequantize(F32)[:, :16], rtol=2**-9, atol=0)


def test_fp8_with_a_scale_for_each_token(blackwell):
    device, dense = blackwell.device, small_integers(24, 200, dtype=F32, seed=3)
    codes = dense.to(torch.float8_e4m3fn).view(torch.uint8).to(device)
    scales = torch.full((24, 1), 0.5, device=device)
    w = pm.pack(codes, "fp8", scales=scales, group_size=None, activations="fp8")
    x, x_scales = small_integers(19, 200, dtype=F32), 2.0 ** small_integers(19, 1, dtype=F32)
    y = guarded_linear(
        x.to(device, torch.float8_e4m3fn),
        w,
        x_scales=x_scales.to(device),
        out_dtype=F32,
        config=config("tokens=32 persistent"),
    )
    assert_exact(y, x * x_scales, dense.double() / 2)


@pytest.mark.parametrize(
    ("weights", "activations", "text", "m"),
    [
        ("mxfp8", "mxfp8", "tokens=48 persistent", 51),
        ("mxfp4", "mxfp8", "tokens=32 persistent paired", 20),
        ("mxfp4", "mxfp4", "tokens=16 split=2", 11),
        ("nvfp4", "nvfp4", "tokens=160 persistent paired", 163),
    ],
)
def test_block_scales(blackwell, weights, activations, text, m):
    device, n, k = blackwell.device, 148, 296
    w, x = Operand(weights, n, k), Operand(activations, m, k, seed=1)
    codes, scales = x.as_x(device)
    options = {"x_scales": scales, "out_dtype": F32, "config": config(text)}
    y = guarded_linear(codes, w.as_weight(device, activations), **options)
    assert_exact(y, x.values, w.values)


def test_a_tokens_bits_do_not_depend_on_the_tile(blackwell):
    problem = Problem(blackwell.device, 40, 24, k=256)
    x = problem.x * 1.37
    alone, paired = (
        pm.linear(x[rows], problem.w, out_dtype=F32, config=config(text))
        for rows, text in [
            (slice(33, 36), "tokens=16 persistent"),
            (slice(None), "tokens=64 persistent paired"),
        ]
    )
    assert alone.equal(paired[33:36])


@pytest.mark.parametrize(
    ("text", "types", "arch", "reason"),
    [
        (config("tokens=16"), USUAL, "sm_120", "needs sm_100 or sm_103"),
        ("tcgen05 tokens=16 channels=64", USUAL, "sm_100", "channels=128 and strips=2"),
        (config("tokens=48 paired"), USUAL, "sm_100", "a multiple of 32"),
        (config("tokens=32 paired split=2"), USUAL, "sm_100", "a pair cannot be split"),
        (config("tokens=32 parts=2"), USUAL, "sm_100", "no parts"),
        (config("tokens=32"), USUAL._replace(wide_scales=True), "sm_100", "scale_sums"),
        ("mma tokens=32 channels=64 paired", USUAL, "sm_100", "only the tcgen05"),
    ],
)
def test_what_cannot_be_built_is_refused(text, types, arch, reason):
    with pytest.raises(Infeasible, match=reason):
        describe(Config.parse(text), types, NAMED[arch])


def test_explain_says_why_scales_that_change_along_k_stay_on_mma():
    w = pm.quantize(torch.ones(128, 256, dtype=BF16), "int4", activations="fp8")
    text = pm.explain(torch.ones(8, 256, dtype=BF16), w, arch="sm_100")
    assert text.config.startswith("mma")
    assert "tcgen05 cannot serve this call: of 8-bit activations" in text.summary


def test_batch_invariance_leaves_tcgen05_for_groups_wider_than_its_tile():
    def function(acc):
        return quantized_groups(pm.swiglu(acc), 128)

    problem = Problem(torch.device("cpu"), 2, 512)
    for types, pipeline in [
        (USUAL, "tcgen05"),
        (fused_types(problem.x, problem.w, None, function), "mma"),
    ]:
        requests = [planner.Request(B200, types, m, 8192, 8192, True) for m in (1, 4096)]
        assert {planner.favourite(each).config.pipeline for each in requests} == {pipeline}


@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
@pytest.mark.parametrize(("name", "m"), [("mxfp8", 4096), ("mxfp4", 64), ("nvfp4", 4096)])
def test_block_scaled_favourites_do_not_spill(arch, name, m):
    w, x = Operand(name, 16, 128).as_weight("cpu"), torch.empty(m, 128, dtype=BF16)
    kernel = planner.favourite(request_of(NAMED[arch], x, w, None)._replace(n=8192, k=8192))
    assert kernel.config.pipeline == "tcgen05"
    assert f".target {arch}a" in kernel.binary().ptx
    assert kernel.binary().is_clean, kernel.binary().log


@pytest.mark.parametrize("operand_columns", [24, 40, 48, 64])
@pytest.mark.parametrize("persistent", [False, True])
def test_columns_fit_and_do_not_overlap(operand_columns, persistent):
    for tokens in range(16, 257, 16):
        columns = plan_columns(tokens, operand_columns, persistent)
        assert columns.operands_column >= columns.sum_slots * tokens
        assert columns.used <= columns.allocated <= COLUMNS
        assert columns.allocated.bit_count() == 1
        assert columns.operand_slots >= MIN_OPERAND_SLOTS
        if tokens <= 192:
            assert columns.sum_slots == 1 + persistent


SHARED_OPERANDS = r"""
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "ptx/tcgen05.cuh"

// `rows` holds 128 of A and then 16 of B, each 32 bytes long. Warp 0 stores the first 16 of D.
extern "C" __global__ void kernel(const uint4* rows, float* d) {
  const u32 barrier = shared_base() + 144 * 32, allocation = barrier + 8, lane = threadIdx.x;
  for (int i = lane; i < 2 * 144; i += 32)
    reinterpret_cast<uint4*>(dynamic_shared)[i / 16 * 16 + i % 2 * 8 + i / 2 % 8] = rows[i];
  if (lane == 0) mbarrier_init(barrier, 1);
  fence_proxy_async();
  tcgen05_alloc<1, 32>(allocation);
  __syncwarp();
  u32 sums;
  ld_shared_b32(&sums, allocation);
  if (elect_sync()) {
    const MatrixDescriptor a{shared_base(), 128, 256, MatrixDescriptor::kNone};
    const InstructionDescriptor form{128, 16, KindF16::f16, KindF16::f16};
    tcgen05_mma<1, KindF16>(sums, a.bits(), a.bits() + 128 * 32 / 16, form.bits(), false);
    tcgen05_commit<1>(barrier);
  }
  mbarrier_wait(barrier, 0);
  tcgen05_fence_after_sync();
  float fragment[8];
  tcgen05_ld_16x256b_x2(fragment, sums);
  tcgen05_wait_ld();
  for (int i = 0; i < 8; ++i)
    d[(lane / 4 + i / 2 % 2 * 8) * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2] = fragment[i];
  tcgen05_dealloc<1, 32>(sums);
}
"""


@pytest.mark.sim
def test_the_wrapper_for_an_a_in_shared_memory():
    binary = build(Program("kernel", SHARED_OPERANDS, headers()), B200.capability)
    rows, d = small_integers(144, 16, dtype=F16).numpy(), np.zeros((16, 16), np.float32)
    run(ptxsim.parse(binary.ptx), rows, d, shared_bytes=144 * 32 + 16)
    np.testing.assert_array_equal(d, rows[:16] @ rows[128:].T)

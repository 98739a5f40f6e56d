"""The tcgen05 pipeline. `pytest --sim-blackwell` also runs the shared tests on it."""

import itertools

import pytest
import torch

import packmul as pm
from packmul import planner, runtime
from packmul.formats import get_activations
from packmul.hardware import NAMED, TCGEN05
from packmul.kernels import Config, Epilogue, Infeasible, describe
from packmul.kernels.gemm.shared_memory import MIN_STAGES
from packmul.kernels.gemm.sm100 import COLUMNS, plan_tensor_memory
from packmul.kernels.moe.routing import Grouping
from packmul.layouts.tiles import TiledLayout
from packmul.ops.explain import request_of
from packmul.ops.matmul import request_for
from packmul.planner.report import report
from packmul.selfcheck import cases as selfcheck_cases
from packmul.weight.create import make_scheme
from tests.block_scaled import Operand, rounded
from tests.conftest import Target
from tests.epilogues.checking import Problem, eighths, fused_types, quantized_groups
from tests.epilogues.test_pipelines import everything
from tests.experts import Experts
from tests.kernels.short_sums import shorten_sums
from tests.kernels.test_compile import USUAL
from tests.kernels.test_pipelines import check_exact
from tests.ops import test_grouped
from tests.reference import assert_exact, guarded_linear, seeded, small_integers

BF16, F16, F32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
B200 = NAMED["sm_100"]


def config(text):
    return f"tcgen05 channels=128 strips=2 {text}"


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sim", "gpu")]
)
def blackwell(request):
    """Simulated, it has two SMs, so that a persistent CTA takes several tiles."""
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
        ("tokens=16 persistent", 5, 16, 34 * 128),  # every stage is used more than twice
        ("tokens=80 split=2", 83, 20, 3 * 128 - 40),
        ("tokens=256 persistent", 259, 132, 136),  # one stage of sums, and half k-tiles of x
        ("tokens=64 persistent paired", 67, 276, 3 * 128 - 40),  # an odd CTA has no channels
        ("tokens=256 persistent via_shared", 259, 260, 3 * 128 - 40),  # a CTA takes three tiles
        ("tokens=256 persistent paired via_shared", 259, 276, 3 * 128 - 40),
    ],
)
def test_ragged_edges(blackwell, text, m, n, k):
    check_exact(blackwell, config(text), m, n, k)


@pytest.mark.parametrize(
    "text",
    [
        "tokens=48 persistent",
        "tokens=96 persistent paired",
        "tokens=256 persistent paired via_shared",
    ],
)
def test_m_tiles_of_every_length(blackwell, text):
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
    y = selfcheck_cases.gathered(x.to(device), w, ids.to(device), y, config(text))
    seen = rounded(x, name) if name else x.double()
    expected = torch.einsum("mk,mnk->mn", seen, dense[ids[:, 0]])
    torch.testing.assert_close(y.cpu(), expected.float(), rtol=1e-5, atol=1e-4)


def test_fp8_for_experts(blackwell):
    device, ends = blackwell.device, [0, 3, 53, 53, 70]
    dense, x = small_integers(5, 24, 256, dtype=F32, seed=3), small_integers(72, 256, dtype=F32)
    scales = 2.0 ** torch.randint(-2, 2, (5, 24, 2), generator=seeded())
    codes = dense.to(E4M3).view(torch.uint8).to(device)
    w = pm.pack(codes, "fp8", scales=scales.to(device), group_size=128, activations="fp8")
    y = pm.grouped_linear(
        x.to(device, E4M3),
        w,
        torch.tensor(ends, device=device),
        x_scales=torch.ones(72, 1, device=device),
        out_dtype=F32,
        config=config("tokens=64 persistent paired"),
    )
    values = dense.double() * scales.repeat_interleave(128, 2)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        assert_exact(y[start:end], x[start:end], values[expert])


def test_an_epilogue_with_operands_and_reductions(blackwell):
    m, n, device = 35, 260, blackwell.device
    operands = [eighths(*shape, device=device) for shape in [(m, n), (n,), (m,)]]
    text = config("tokens=32 persistent paired")
    Problem(device, m, n).check(everything, operands, 0, config=text)


def test_the_longest_tile_takes_registers_for_a_residual(blackwell):
    m, n, device = 35, 132, blackwell.device
    text = config("tokens=256 persistent paired via_shared")
    Problem(device, m, n).check(torch.add, [eighths(m, n, device=device)], 0, config=text)


def test_a_table_of_values(blackwell):
    w = pm.quantize(torch.randn(24, 128, generator=seeded()).to(blackwell.device, F16), "nf4")
    identity = torch.eye(128, dtype=F16, device=blackwell.device)[:16]
    y = pm.linear(identity, w, out_dtype=F32, config=config("tokens=16 persistent"))
    torch.testing.assert_close(y.T, w.dequantize(F32)[:, :16], rtol=2**-9, atol=0)


def fp8_operands(device, dense, scales, x, x_scales):
    """The weight, x and x's scales, from values that e4m3 holds exactly."""
    codes = dense.to(E4M3).view(torch.uint8).to(device)
    group_size = -(-dense.shape[1] // (32 * scales.shape[1])) * 32 if scales.shape[1] > 1 else None
    w = pm.pack(codes, "fp8", scales=scales.to(device), group_size=group_size, activations="fp8")
    return x.to(device, E4M3), w, x_scales.to(device)


@pytest.mark.parametrize(
    ("text", "m", "groups", "x_groups"),
    [
        ("tokens=32 persistent", 51, 1, 1),
        ("tokens=16 split=2", 11, 12, 1),
        ("tokens=128 persistent", 131, 6, 3),
        ("tokens=160 persistent paired", 163, 3, 3),
    ],
)
def test_fp8_with_scales_for_rows_or_groups(blackwell, text, m, groups, x_groups):
    n, k = 148, 384
    dense, x = small_integers(n, k, dtype=F32, seed=3), small_integers(m, k, dtype=F32)
    scales, x_scales = (
        2.0 ** torch.randint(-2, 2, shape, generator=seeded())
        for shape in [(n, groups), (m, x_groups)]
    )
    codes, w, given = fp8_operands(blackwell.device, dense, scales, x, x_scales)
    y = guarded_linear(codes, w, x_scales=given, out_dtype=F32, config=config(text))
    x, dense = (
        v * s.repeat_interleave(k // s.shape[1], 1) for v, s in [(x, x_scales), (dense, scales)]
    )
    assert_exact(y, x, dense.double())


def test_fp8_sums_are_promoted_after_every_k_tile(simulate, monkeypatch):
    """Beside the first product, sums as short as sm90's would drop every later one."""
    shorten_sums(monkeypatch)
    device, ones = simulate("sm_100", sms=2).device, torch.ones(16, 1)
    values = torch.ones(16, 512)
    values[:, :128], values[:, 0] = 0, 448
    x, w, x_scales = fp8_operands(device, values / 4, ones, values / 4, ones)
    text = config("tokens=16 persistent")
    y = pm.linear(x, w, x_scales=x_scales, out_dtype=F32, config=text)
    assert_exact(y, values / 4, values.double() / 4)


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
    alone, paired, via_shared = (
        pm.linear(x[rows], problem.w, out_dtype=F32, config=config(text))
        for rows, text in [
            (slice(33, 36), "tokens=16 persistent"),
            (slice(None), "tokens=64 persistent paired"),
            (slice(None), "tokens=256 persistent via_shared"),
        ]
    )
    assert alone.equal(paired[33:36])
    assert via_shared.equal(paired)


@pytest.mark.parametrize(
    ("text", "types", "arch", "reason"),
    [
        (config("tokens=16"), USUAL, "sm_120", "needs sm_100 or sm_103"),
        ("tcgen05 tokens=16 channels=64", USUAL, "sm_100", "channels=128 and strips=2"),
        (config("tokens=48 paired"), USUAL, "sm_100", "a multiple of 32"),
        (config("tokens=32 paired split=2"), USUAL, "sm_100", "a 2-CTA MMA cannot be split"),
        (config("tokens=32 parts=2"), USUAL, "sm_100", "no parts"),
        (config("tokens=32"), USUAL._replace(wide_scales=True), "sm_100", "scale_sums"),
        ("mma tokens=32 channels=64 paired", USUAL, "sm_100", "only the tcgen05"),
        ("mma tokens=32 channels=64 via_shared", USUAL, "sm_100", "only the tcgen05"),
        (config("tokens=64 via_shared"), USUAL, "sm_100", "for persistent CTAs"),
    ],
)
def test_what_cannot_be_built_is_refused(text, types, arch, reason):
    with pytest.raises(Infeasible, match=reason):
        describe(Config.parse(text), types, NAMED[arch])


def test_explain_says_why_int8_stays_on_mma():
    w = pm.quantize(torch.ones(128, 256, dtype=BF16), "int4", activations="int8")
    text = pm.explain(torch.ones(8, 256, dtype=BF16), w, arch="sm_100")
    assert text.config.startswith("mma")
    assert "tcgen05 cannot serve this call: tcgen05 takes no int8" in text.summary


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


@pytest.mark.parametrize(
    ("arch", "format", "activations", "m", "k", "grouping", "word"),
    [
        ("sm_100", "int4", None, 4096, 1024, None, "via_shared"),
        ("sm_103", "int4", None, 32768, 768, Grouping(128), "via_shared"),
        ("sm_100", "int4", "fp8", 4096, 8192, None, "paired"),
        ("sm_103", "mxfp4", "fp8", 2048, 2048, Grouping(32, gathers=True), "persistent"),
    ],
)
def test_favourites_for_a_short_k_and_for_fp8(arch, format, activations, m, k, grouping, word):
    scheme = make_scheme(format, "auto", BF16, True, activations=get_activations(activations)[0])
    layout = TiledLayout(scheme, 2048 if grouping else 8192, k)
    request = request_for(NAMED[arch], layout, m, BF16, None, Epilogue(BF16), grouping=grouping)
    chosen = planner.plan(request)
    assert chosen.kernel is planner.favourite(request)
    assert chosen.kernel.binary().is_clean, chosen.kernel.binary().log
    assert chosen.kernel.config.pipeline == "tcgen05"
    assert getattr(chosen.kernel.config, word)
    summary = report(request, chosen)
    assert ("promoted to float32" if activations else "overlaps the next tile") in summary
    assert "decoded weights" in summary


@pytest.mark.parametrize("operand_columns", [0, 24, 40, 48, 64])
@pytest.mark.parametrize("persistent", [False, True])
def test_columns_fit_and_do_not_overlap(operand_columns, persistent):
    for tokens in range(16, 257, 16):
        columns = plan_tensor_memory(tokens, operand_columns, 1 + persistent)
        assert columns.operands_column >= columns.sum_stages * tokens
        assert columns.used <= columns.allocated <= COLUMNS
        assert columns.allocated.bit_count() == 1
        assert columns.operand_stages >= MIN_STAGES
        if tokens <= 192 or not operand_columns:
            assert columns.sum_stages == 1 + persistent

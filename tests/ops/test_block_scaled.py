"""MXFP8, MXFP4 and NVFP4 activations, against float64 products of the same rounded values."""

from dataclasses import replace

import pytest
import torch

import packmul as pm
from packmul.formats import get_activations
from packmul.formats.block_scaled import BlockScaled, quantize_blocks, widen_blocks, with_outer
from packmul.hardware import SCALED_MMA
from packmul.kernels import Config
from packmul.layouts.tiles import TiledLayout
from packmul.selfcheck import verdicts
from packmul.weight.create import make_scheme
from tests.block_scaled import E4M3, E8M0, FP4, NAMES, Operand, awkward, rounded
from tests.recipes import quantized_input
from tests.reference import guarded_linear, normal, small_integers
from tests.simulated import card, favouring_tcgen05

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
N, K = 40, 296


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("sm_90", marks=pytest.mark.sim),
        pytest.param("sm_120", marks=pytest.mark.sim),
        pytest.param("sim-sm100", marks=pytest.mark.sim),
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("gpu-native", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """One place for each way in which a block-scaled call runs."""
    if request.param.startswith("sm_"):
        request.getfixturevalue("simulate")(request.param)
    if request.param == "sim-sm100":
        request.getfixturevalue("simulate")(favouring_tcgen05(card("sm_100")))
    if request.param == "gpu-native":
        request.getfixturevalue("native_layout")
    return torch.device("cuda" if request.param.startswith("gpu") else "cpu")


@pytest.fixture
def native_layout(monkeypatch):
    """Gives every GPU the layout of Blackwell, which `mma` must be able to serve."""
    monkeypatch.setattr(TiledLayout, "on", lambda _, *arguments: TiledLayout(*arguments))


def check_quantizer(target, x, name, scale, widens, rounding=None):
    (m, k), device, (kind, static) = x.shape, target.device, get_activations(name, scale)
    kind = kind._replace(rounding=rounding)
    scheme = make_scheme(name, "auto", x.dtype, True, activations=kind)
    wanted, layout = quantize_blocks(x, kind, static), TiledLayout(scheme, 16, k, widens_x=widens)
    codes, words = quantized_input(layout, x.to(device), static)
    found, bytes_ = codes.cpu(), wanted.scales
    if kind.has_outer:
        outer = bytes_[:, :4].flatten().clone().view(F32)
        torch.testing.assert_close(
            words.cpu()[:, 0].view(F32), outer, rtol=0, atol=0, equal_nan=True
        )
    if widens:
        if kind.has_outer:
            wanted = BlockScaled(wanted.codes, with_outer(torch.ones(m), bytes_[:, 4:]))
        values = widen_blocks(wanted, kind, k, torch.float64)
        torch.testing.assert_close(found[:, :k].double(), values, rtol=0, atol=0, equal_nan=True)
        return
    found = found.view(torch.uint8)
    scales, first = words.cpu().flatten().clone().view(torch.uint8).view(m, -1), 4 * kind.has_outer
    assert scales[:, first : bytes_.shape[1]].equal(bytes_[:, first:])
    assert found[:, : wanted.codes.shape[1]].equal(wanted.codes.view(torch.uint8))
    assert not scales[:, bytes_.shape[1] :].any()
    assert not found[:, wanted.codes.shape[1] :].any()


def hostile(target, k, dtype):
    x = awkward(8 if target.simulated else 3000, k, dtype)
    x[6, k - 1], x[7, 0] = torch.nan, -torch.inf
    return x


QUANTIZERS = [
    ("mxfp8", "token", BF16, 1003),
    ("mxfp4", "token", F16, 131),
    ("nvfp4", "token", BF16, 1048),
    ("nvfp4", 0.013, F16, 131),
]


@pytest.mark.parametrize("widens", [False, True], ids=["codes", "values"])
@pytest.mark.parametrize(("name", "scale", "dtype", "k"), QUANTIZERS)
def test_the_quantizer_matches_its_definition(kernel_target, name, scale, dtype, k, widens):
    check_quantizer(kernel_target, hostile(kernel_target, k, dtype), name, scale, widens)


@pytest.mark.parametrize("widens", [False, True], ids=["codes", "values"])
@pytest.mark.parametrize(("name", "rule"), [("mxfp8", "floor"), ("mxfp4", "even")])
def test_the_quantizer_follows_a_producers_rule(kernel_target, name, rule, widens):
    check_quantizer(kernel_target, hostile(kernel_target, 131, BF16), name, "token", widens, rule)


@pytest.mark.parametrize(("name", "scale", "dtype", "k"), QUANTIZERS[1:])
def test_blackwell_converts_to_fp4_alike(simulate, name, scale, dtype, k):
    target = simulate("sm_120")
    check_quantizer(target, hostile(target, k, dtype), name, scale, widens=False)
    assert "e2m1x2" in target.gpu.launches[-1].binary.ptx


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_the_quantizer_takes_rows_longer_than_its_registers(simulate, name):
    x = normal(1, 32768 + 136, dtype=BF16)
    x[0, -1] = 9
    check_quantizer(simulate("sm_120"), x, name, "token", widens=False)


def check_exact(device, name, weights, text, m=None):
    config, k = Config.parse(text), 5 * 128 - 41
    w, x = (
        Operand(weights, config.channels + 20, k),
        Operand(name, m or config.tokens + 3, k, seed=1),
    )
    bias, (codes, scales) = small_integers(len(w.codes), dtype=BF16), x.as_x(device)
    options = {"x_scales": scales, "out_dtype": F32, "config": text}
    y = guarded_linear(codes, w.as_weight(device, name), bias.to(device), **options)
    assert y.cpu().equal((x.values @ w.values.T + bias).float())


@pytest.mark.parametrize(
    ("name", "weights", "tile"),
    [
        ("nvfp4", "nvfp4", "tokens=8 channels=32 parts=4"),
        ("nvfp4", "nvfp4", "tokens=128 channels=256 strips=2 persistent"),
        ("mxfp4", "mxfp4", "tokens=56 channels=32 parts=2 split=2 occupancy=2"),
        ("mxfp8", "mxfp8", "tokens=40 channels=64 strips=2 persistent"),
        ("mxfp8", "mxfp4", "tokens=24 channels=32 parts=2"),
    ],
)
def test_ragged_edges_on_sm120(simulate, name, weights, tile):
    check_exact(simulate("sm_120", sms=2).device, name, weights, f"mma_scaled {tile}")


@pytest.mark.usefixtures("native_layout")
@pytest.mark.parametrize(
    ("name", "weights", "tile"),
    [
        ("nvfp4", "nvfp4", "tokens=40 channels=32 parts=2"),
        ("mxfp4", "mxfp4", "tokens=8 channels=64 strips=2 persistent"),
        ("mxfp8", "mxfp4", "tokens=16 channels=32 parts=2"),
    ],
)
def test_mma_serves_the_layout_of_blackwell(kernel_target, name, weights, tile):
    check_exact(kernel_target.device, name, weights, f"mma {tile}")


def test_a_failed_self_check_leaves_resident_weights_to_mma(simulate, monkeypatch):
    hardware, operand = simulate("sm_121").hardware, Operand("nvfp4", N, K)
    w, x = operand.as_weight("cpu"), normal(3, K, dtype=F16)
    assert pm.explain(x, w).config.startswith("mma_scaled ")
    y = pm.linear(x, w, out_dtype=F32)

    gpu = simulate(replace(hardware, untrusted=frozenset([SCALED_MMA]))).gpu
    monkeypatch.setattr(verdicts, "remembered", lambda *_: verdicts.Verdict("failed", ("wrong",)))
    with pytest.warns(UserWarning, match="failed their self-check"):
        later = operand.as_weight("cpu")
    for each in (w, later):
        torch.testing.assert_close(pm.linear(x, each, out_dtype=F32), y)
    assert not any("block_scale." in b.ptx or "e2m1x2.f32" in b.ptx for b, _ in gpu.launches)
    with pytest.raises(ValueError, match="GB10 offers no block-scaled mma"):
        pm.linear(x, w, config="mma_scaled tokens=8 channels=64")


@pytest.mark.parametrize(
    ("format", "name"), [*((name, name) for name in NAMES), ("fp8_e5m2", "mxfp8"), ("fp6", "mxfp8")]
)
def test_an_identity_returns_the_weights(device, format, name):
    dense = normal(16, 256, dtype=BF16) * normal(16, 256, dtype=BF16, seed=2).exp()
    options = {} if format == name else {"group_size": 32, "scale_dtype": E8M0}
    w = pm.quantize(dense.to(device), format, activations=name, **options)
    assert w.dequantize(F32).equal(pm.quantize(dense.to(device), format, **options).dequantize(F32))
    x = 3 * torch.eye(256, dtype=BF16)[::17] * (896 if name == "nvfp4" else 1)
    y = pm.linear(x.to(device), w, out_dtype=F32)
    torch.testing.assert_close(y, x.max() * w.dequantize(F32).T[::17], rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    ("name", "scale", "dtype"),
    [
        ("mxfp8", "token", F16),
        ("mxfp4", "token", BF16),
        ("nvfp4", "token", BF16),
        ("nvfp4", 2, F16),
    ],
)
def test_zero_rows_outliers_and_nan(device, name, scale, dtype):
    x, bias = awkward(7, K, dtype), normal(N, dtype=BF16, seed=4)
    x[4] /= x[4].max().sqrt()
    values = rounded(x, name, None if scale == "token" else float(scale))
    x[6, 100] = torch.nan
    dense = normal(N, K, dtype=dtype, seed=3).to(device) / 8
    w = pm.quantize(dense, name, activations=name, activation_scale=scale)
    y = guarded_linear(x.to(device), w, bias.to(device), out_dtype=F32).cpu()
    assert y[1].equal(bias.float())
    assert y[6].isnan().all()
    assert_close(y[:6], values[:6], w.dequantize(torch.float64).cpu(), bias)


def assert_close(y, values, dense, bias=0):
    expected, sizes = values @ dense.T + bias, values.abs() @ dense.abs().T
    allowed = 2.0**-18 * sizes + torch.finfo(y.dtype).eps * expected.abs()
    wrong = ~((y.cpu().double() - expected).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} are wrong, the first at {wrong.nonzero()[0]}"


@pytest.mark.parametrize("name", NAMES)
def test_quantized_x_with_any_strides_and_a_nan_scale(device, name):
    w, x = Operand(name, N, 256), Operand(name, 3, 2, 256, seed=1)
    x.scales.view(torch.uint8)[1, 0, 5] = 0x7F if name == "nvfp4" else 0xFF
    x.values[1, 0] = torch.nan
    for order in ((0, 1, 2), (1, 0, 2)):
        codes, scales = x.as_x(device)
        scales = (
            tuple(s.permute(order) for s in scales) if name == "nvfp4" else scales.permute(order)
        )
        y = pm.linear(codes.permute(order), w.as_weight(device), x_scales=scales, out_dtype=F32)
        expected = (x.values.permute(order) @ w.values.T).float()
        torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_static_scale_is_the_second_level_of_quantized_x():
    w, x = Operand("nvfp4", N, K), Operand("nvfp4", 3, K, seed=1)
    (codes, (scales, _)), weight = x.as_x("cpu"), w.as_weight("cpu", activation_scale=0.25)
    y = pm.linear(codes.view(torch.uint8), weight, x_scales=scales.view(torch.uint8))
    assert y.equal((x.values / x.outer / 4 @ w.values.T).to(BF16))


def test_experts_with_an_epilogue(device):
    w, x, ends = Operand("nvfp4", 4, N, K), Operand("nvfp4", 54, K, seed=1), [3, 3, 40, 52]
    (codes, scales), offsets = x.as_x(device), torch.tensor(ends, device=device)
    options = {"x_scales": scales, "out_dtype": F32, "epilogue": torch.relu}
    y = pm.grouped_linear(codes, w.as_weight(device), offsets, **options)
    expected = torch.zeros(54, N)
    for dense, start, end in zip(w.values, [0, *ends], ends, strict=False):
        expected[start:end] = (x.values[start:end] @ dense.T).relu()
    assert y.cpu().equal(expected)


@pytest.mark.parametrize(("name", "tokens"), [("mxfp8", 1), ("nvfp4", 40)])
def test_a_layer_of_experts_is_its_chain_of_matmuls(device, name, tokens):
    def square(acc):
        return acc.relu() * acc

    gate_up, down = Operand(name, 2, 24, 136), Operand(name, 2, 16, 24, seed=1)
    x, ids = normal(tokens, 136, dtype=BF16), torch.arange(tokens) % 2
    arguments = x.to(device), gate_up.as_weight(device), down.as_weight(device)
    routing = ids[:, None].to(device), torch.ones(tokens, 1, device=device)
    y = pm.moe(*arguments, *routing, square, out_dtype=F32)
    for expert in range(min(tokens, 2)):
        hidden = square(rounded(x[expert::2], name) @ gate_up.values[expert].T).to(BF16)
        assert_close(y[expert::2], rounded(hidden, name), down.values[expert])


def test_act_order_takes_its_blocks_from_the_stored_columns():
    w, x, g_idx = Operand("mxfp4", N, 64), normal(3, 64, dtype=F32), torch.arange(64) % 2
    weight, order = w.as_weight("cpu", g_idx=g_idx), g_idx.argsort(stable=True)
    dense = weight.dequantize(torch.float64)[:, order]
    assert_close(pm.linear(x, weight), rounded(x[:, order], "mxfp4"), dense)
    codes, scales = Operand("mxfp4", 3, 64).as_x("cpu")
    with pytest.raises(ValueError, match="act-order regroups x"):
        pm.linear(codes, weight, x_scales=scales)


def test_compiled_calls_match(device):
    w, x = Operand("nvfp4", N, K).as_weight(device), normal(3, K, dtype=BF16).to(device)
    codes, scales = Operand("nvfp4", 3, K, seed=1).as_x(device)

    def call(x, codes, scales):
        return pm.linear(x, w), pm.linear(codes, w, x_scales=scales)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(x, codes, scales), call(x, codes, scales)))


def test_gradients_pass_straight_through_the_rounding():
    w, dy = Operand("mxfp4", N, K), small_integers(3, N, dtype=F32)
    x, bias = normal(3, K, dtype=F32).requires_grad_(), torch.zeros(N, requires_grad=True)
    pm.linear(x, w.as_weight("cpu")).backward(dy)
    assert x.grad.equal(dy @ w.values.float())
    codes, scales = Operand("mxfp4", 3, K).as_x("cpu")
    pm.linear(codes, w.as_weight("cpu"), bias, x_scales=scales, out_dtype=F32).backward(dy)
    assert bias.grad.equal(dy.sum(0))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("m", [7, 64, 300, 2100])
def test_large_shapes_are_right_and_repeat(request, cuda, name, m, native):
    if native:
        request.getfixturevalue("native_layout")
    dense, x = normal(4104, 2184, dtype=BF16, seed=3).to(cuda), normal(m, 2184, dtype=BF16)
    w = pm.quantize(dense, name, activations=name)
    y = guarded_linear(x.to(cuda), w)
    assert_close(y, rounded(x, name), w.dequantize(torch.float64).cpu())
    assert all(pm.linear(x.to(cuda), w).equal(y) for _ in range(9))
    alone, among = (pm.linear(rows.to(cuda), w, batch_invariant=True)[0] for rows in (x[:1], x))
    assert alone.equal(among)


def test_explain_tells_how_x_gets_to_the_matmul():
    w, x = Operand("nvfp4", N, K).as_weight("cpu"), torch.empty(300, K, dtype=BF16)
    older, newer = (pm.explain(x, w, arch=arch) for arch in ("sm_90", "sm_120"))
    assert "makes nvfp4 activations with a scale for each 16 under a scale for" in newer.summary
    assert "bfloat16.\n" in older.summary
    assert "bfloat16.\n" not in newer.summary
    assert "kind::mxf4nvf4.block_scale.scale_vec::4X" in newer.ptx
    codes, scales = Operand("nvfp4", 300, K).as_x("cpu")
    assert pm.explain(codes, w, x_scales=scales, arch="sm_120").config == newer.config


def test_bad_arguments_are_named():
    mx, nv = (Operand(name, N, K).as_weight("cpu") for name in ("mxfp4", "nvfp4"))
    codes, (scales, outer) = Operand("nvfp4", 2, K).as_x("cpu")
    powers, wide = torch.ones(2, 10).to(E8M0), torch.zeros(2, K, dtype=torch.uint8).view(FP4)
    for arguments, x_scales, error, message in [
        ((wide, mx), powers, ValueError, r"in mxfp4 it must be \[..., 148\]"),
        ((wide.view(E4M3), mx), powers, TypeError, "or torch.float4_e2m1fn_x2 with x_scales"),
        ((torch.ones(2, K), mx), powers, TypeError, "x_scales is given, but x.dtype is"),
        ((codes, mx), None, TypeError, "x_scales must hold the scales of its blocks"),
        ((codes, mx), (powers, outer), TypeError, "x_scales is a tuple"),
        ((codes, mx), powers.float(), TypeError, "it must be torch.float8_e8m0fnu, or its bytes"),
        ((codes, mx), powers[:, 1:], ValueError, r"it must be \[2, 10\]"),
        ((codes, mx), powers.to("meta"), ValueError, "x_scales is on meta"),
        ((codes, nv), scales, TypeError, "for nvfp4 it must be the pair"),
        ((codes, nv), (scales, 0.5), TypeError, r"x_scales\[1\] is a float"),
        ((codes, nv), (scales, torch.ones(3)), ValueError, r"it must be \[\] or \[2, 1\]"),
        ((codes, nv), (scales, outer.clone().requires_grad_()), ValueError, "requires grad"),
    ]:
        with pytest.raises(error, match=message):
            pm.linear(*arguments, x_scales=x_scales)

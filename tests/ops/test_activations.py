"""8-bit activations, against float64 products of the same rounded values."""

import pytest
import torch

import packmul as pm
from packmul.formats import Activations, get_activations
from packmul.formats.activations import quantize_rows
from packmul.kernels import Config
from packmul.layouts.tiles import TiledLayout
from packmul.weight.create import make_scheme
from tests.experts import Experts, grouped_product
from tests.kernels.test_pipelines import skip_unless_possible
from tests.recipes import quantized_input
from tests.reference import HALF_DTYPES, guarded_linear, normal, seeded, small_integers
from tests.targets import targets

BF16, F32 = torch.bfloat16, torch.float32
CODES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
LARGEST = {"fp8": 448, "int8": 127}
N, K = 40, 296

CONFIGS = [
    "mma tokens=8 channels=32 parts=4",
    "mma tokens=24 channels=64 strips=2 persistent",
    "wgmma tokens=8 channels=64 parts=2 split=2 occupancy=2",
    "wgmma tokens=32 channels=256",
    "wgmma tokens=96 channels=192 persistent",
    "wgmma tokens=192 channels=128 persistent",
]


def rounded(x, activations, scale="token"):
    """x as the matmul must see it, in float64."""
    x, largest, parts = x.cpu().float(), LARGEST[activations], []
    for part in x.split(128 if scale == "group" else x.shape[1], 1):
        step = part.abs().amax(1, keepdim=True) / largest if isinstance(scale, str) else scale
        step = torch.as_tensor(step).clamp(min=2.0**-126)
        steps = (part / step).clamp(-largest, largest)
        codes = steps.round() if activations == "int8" else steps.to(CODES["fp8"])
        parts.append(codes.double() * step.double())
    return torch.cat(parts, 1)


def assert_close(y, values, dense, bias=0):
    """The tensor cores keep about 14 bits while they add up FP8 products."""
    expected, sizes = values @ dense.T + bias, values.abs() @ dense.abs().T
    allowed = 2.0**-11 * sizes + torch.finfo(y.dtype).eps * expected.abs()
    wrong = ~((y.cpu().double() - expected).abs() <= allowed) & ~(
        y.cpu().isnan() & expected.isnan()
    )
    assert not wrong.any(), f"{int(wrong.sum())} are wrong, the first at {wrong.nonzero()[0]}"


def awkward(m, k, dtype):
    """Ordinary rows, and one each of zeros, with an outlier and with a NaN."""
    x = normal(m, k, dtype=dtype)
    x[1], x[2, k // 2], x[3, k - 1] = 0, -3e4, torch.nan
    return x


def prequantized(m, k, activations, groups):
    """Codes and scales with which every sum is exact, and their product."""
    codes = small_integers(m, k, dtype=F32)
    scales = 2.0 ** torch.randint(-2, 2, (m, groups), generator=seeded(3))
    spread = scales.repeat_interleave(128, 1)[:, :k] if groups > 1 else scales
    return codes.to(CODES[activations]), scales, codes * spread


@pytest.mark.parametrize("scale", ["token", "group", 0.013])
@pytest.mark.parametrize("activations", CODES)
@pytest.mark.parametrize(("dtype", "k"), [(BF16, 1000), (torch.float16, 131)])
def test_the_quantizer_matches_its_definition(kernel_target, activations, scale, dtype, k):
    kind, static = get_activations(activations, scale)
    x = awkward(8 if kernel_target.simulated else 3000, k, dtype)
    x[4, 0], x[5] = torch.inf, x[5] * 1e-6
    check_quantizer(kernel_target, x, kind, static)


@pytest.mark.parametrize(("scale", "dtype"), [("token", torch.float16), ("group", BF16)])
def test_the_quantizer_rounds_scales_up_to_powers_of_two(kernel_target, scale, dtype):
    x = awkward(8 if kernel_target.simulated else 3000, 300, dtype)
    x[4, 0], x[5, 1], x[6], x[7] = torch.inf, torch.nan, 448, 450
    check_quantizer(kernel_target, x, Activations.named("fp8", scale, "rceil"), None)


@pytest.mark.parametrize(("name", "scale"), [("fp8", "token"), ("int8", "group")])
def test_the_quantizer_clips_at_a_bound(kernel_target, name, scale):
    x = awkward(8 if kernel_target.simulated else 3000, 300, BF16)
    x[4, 0], x[5] = torch.inf, x[5] / 4
    check_quantizer(kernel_target, x, Activations.named(name, scale, bound=2.7), None)


@pytest.mark.parametrize("scale", ["token", "group"])
def test_the_quantizer_takes_rows_longer_than_its_registers(kernel_target, scale):
    x = normal(1, 32768 + 136, dtype=BF16)
    x[0, -1] = 9
    check_quantizer(kernel_target, x, *get_activations("int8", scale))


def check_quantizer(target, x, kind, static):
    k, scheme = x.shape[1], make_scheme("int4", "auto", x.dtype, True, activations=kind)
    codes, scales = quantized_input(TiledLayout(scheme, 16, k), x.to(target.device), static)
    wanted_codes, wanted_scales = quantize_rows(x, kind, static)
    torch.testing.assert_close(
        scales.cpu().view(torch.float32), wanted_scales, rtol=0, atol=0, equal_nan=True
    )
    assert codes[:, :k].cpu().float().equal(wanted_codes.float())
    assert not codes[:, k:].float().any()


@pytest.mark.parametrize(("activations", "groups"), [("fp8", 1), ("int8", 5)])
@pytest.mark.parametrize("text", CONFIGS)
def test_ragged_edges_in_each_pipeline(kernel_target, text, activations, groups):
    config, device, k = Config.parse(text), kernel_target.device, 5 * 128 - 40
    skip_unless_possible(config, kernel_target.hardware)
    experts = Experts(1, config.channels + 20, k)
    w, bias = experts.pack(device, activations=activations)[0], experts.bias[0].to(device)
    codes, scales, values = prequantized(config.tokens + 3, k, activations, groups)
    options = {"x_scales": scales.to(device), "out_dtype": F32, "config": text}
    y = guarded_linear(codes.to(device), w, bias, **options)
    assert y.cpu().equal(experts.product(values, 0).float())


@pytest.mark.parametrize(
    ("format", "activations", "options"),
    [
        ("int4", "fp8", {}),
        ("int4", "fp8", {"symmetric": False, "group_size": 64}),
        ("int3", "fp8", {"group_size": None}),
        ("ternary", "fp8", {}),
        ("fp8", "fp8", {}),
        ("fp8", "fp8", {"group_size": (128, 128)}),
        ("fp8_e5m2", "fp8", {}),
        ("fp6", "fp8", {}),
        ("mxfp4", "fp8", {}),
        ("mxfp8", "fp8", {}),
        ("int8", "int8", {"group_size": None}),
        ("int7", "int8", {"symmetric": False}),
        ("int4", "int8", {"symmetric": False, "group_size": 32}),
        ("int5", "int8", {}),
        ("int2", "int8", {}),
        ("ternary", "int8", {"group_size": None}),
    ],
    ids=str,
)
def test_an_identity_returns_the_weights(target, format, activations, options):
    dense = normal(16, 256, dtype=BF16) * normal(16, 256, dtype=BF16, seed=2)
    w = pm.quantize(dense.to(target.device), format, activations=activations, **options)
    columns = torch.arange(256) if not target.simulated else torch.arange(16) * 17
    x = torch.eye(256)[columns].to(CODES[activations]).to(target.device)
    y = pm.linear(x, w, x_scales=torch.ones(1, 1, 1, device=target.device), out_dtype=F32)
    assert y.equal(w.dequantize(F32).T[columns])


@pytest.mark.parametrize("scale", ["token", "group", 0.02])
@pytest.mark.parametrize(("activations", "dtype"), list(zip(CODES, HALF_DTYPES, strict=True)))
def test_zero_rows_outliers_and_nan(target, activations, dtype, scale):
    device, x, bias = target.device, awkward(6, K, dtype), normal(N, dtype=dtype, seed=4)
    dense = normal(N, K, dtype=dtype, seed=3).to(device) / 8
    w = pm.quantize(dense, "int4", activations=activations, activation_scale=scale)
    y = guarded_linear(x.to(device), w, bias.to(device))
    values = rounded(x, activations, scale)
    assert_close(y, values, w.dequantize(torch.float64).cpu(), bias.double())
    assert y[1].cpu().equal(bias)
    assert y.isnan().all(1).tolist() == [row == 3 for row in range(6)]


def test_a_nan_code_gives_nan(target):
    w = Experts(1, N, K).pack(target.device, activations="fp8")[0]
    x = torch.ones(2, K)
    x[1, 7] = torch.nan
    y = pm.linear(x.to(CODES["fp8"]).to(target.device), w, x_scales=torch.ones(2).to(target.device))
    assert y.dtype == BF16
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [False, True]


@targets("sm90")
def test_an_epilogue_feeds_the_next_matmul(target):
    def gate_to_fp8(acc):
        groups = pm.swiglu(acc).unflatten(-1, (-1, 128))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return (groups / scales).flatten(-2).to(torch.float8_e4m3fn), scales.squeeze(-1)

    device = target.device
    first = pm.quantize(normal(512, 64, dtype=BF16).to(device), "int4", activations="fp8")
    second = pm.quantize(normal(N, 256, dtype=BF16).to(device), "fp8", activations="fp8")
    h, scales = pm.linear(normal(2, 2, 64, dtype=BF16).to(device), first, epilogue=gate_to_fp8)
    y = pm.linear(h, second, x_scales=scales)
    values = h.cpu().double() * scales.cpu().double().repeat_interleave(128, -1)
    assert_close(y, values, second.dequantize(torch.float64).cpu())


@pytest.mark.parametrize(("activations", "groups"), [("fp8", 3), ("int8", 1)])
def test_experts(target, activations, groups):
    device, experts, ends = target.device, Experts(4, N, K), [3, 3, 40, 52]
    codes, scales, values = prequantized(54, K, activations, groups)
    w, offsets = experts.pack(device, activations=activations), torch.tensor(ends, device=device)
    options = {"x_scales": scales.to(device), "out_dtype": F32}
    y = pm.grouped_linear(codes.to(device), w, offsets, experts.bias.to(device), **options)
    assert y.cpu().equal(grouped_product(values, experts, ends).float())


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(("activations", "scale"), [("fp8", "token"), ("int8", "group")])
@targets("sm90")
def test_a_layer_of_experts_is_its_chain_of_matmuls(target, activations, scale, tokens):
    device, options = target.device, {"activations": activations, "activation_scale": scale}
    gate_up = Experts(2, 48, 136, size=1 / 8).pack(device, **options)
    down = Experts(2, 16, 24).pack(device, **options)
    x, ids = normal(tokens, 136, dtype=BF16).to(device), torch.arange(tokens, device=device) % 2
    y = pm.moe(x, gate_up, down, ids[:, None], torch.ones(tokens, 1, device=device))
    for expert in range(min(tokens, 2)):
        hidden = pm.linear(x[expert::2], gate_up[expert], epilogue=pm.swiglu)
        expected = pm.linear(hidden, down[expert])
        torch.testing.assert_close(y[expert::2], expected, rtol=0, atol=expected.abs().max() / 30)


@targets("sm90")
def test_act_order(target):
    experts, device = Experts(1, N, 256, ordered=True), target.device
    w, (codes, scales, values) = (
        experts.pack(device, activations="fp8")[0],
        prequantized(3, 256, "fp8", 1),
    )
    y = pm.linear(codes.to(device), w, x_scales=scales.to(device), out_dtype=F32)
    assert y.cpu().equal((values.double() @ experts.dense[0].T).float())
    x = normal(3, 256, dtype=BF16)
    assert_close(pm.linear(x.to(device), w), rounded(x, "fp8"), experts.dense[0])
    with pytest.raises(ValueError, match="act-order regroups x"):
        pm.linear(codes.to(device), w, x_scales=torch.ones(3, 2, device=device))


@targets("sm90")
def test_compiled_calls_match(target):
    target.allow_unfenced_weights()
    w = Experts(1, N, K).pack(target.device, activations="int8", activation_scale=0.02)[0]
    x = normal(3, K, dtype=BF16).to(target.device)
    codes, scales, _ = (each.to(target.device) for each in prequantized(3, K, "int8", 3))

    def call(x, codes, scales):
        return pm.linear(x, w), pm.linear(codes, w, x_scales=scales, epilogue=pm.swiglu)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(x, codes, scales), call(x, codes, scales)))


def test_gradients_pass_straight_through_the_rounding():
    experts = Experts(1, N, K)
    w, dy = experts.pack("cpu", activations="fp8")[0], small_integers(3, N, dtype=F32)
    x, wanted = normal(3, K, dtype=F32).requires_grad_(), dy @ experts.dense[0].float()
    pm.linear(x, w).backward(dy)
    assert x.grad.equal(wanted)
    codes, scales, _ = prequantized(3, K, "fp8", 3)
    pm.linear(codes, w, x_scales=scales.requires_grad_(), out_dtype=F32).backward(dy)
    sums = [part.sum(1) for part in (wanted * codes.float()).split(128, 1)]
    assert scales.grad.equal(torch.stack(sums, 1))


@pytest.mark.parametrize("scale", ["token", "group"])
@pytest.mark.parametrize("activations", CODES)
@pytest.mark.parametrize("m", [5, 64, 300, 2100])
def test_large_shapes_are_right_and_repeat(cuda, activations, scale, m):
    dense, x = normal(4104, 2184, dtype=BF16, seed=3).to(cuda), awkward(m, 2184, BF16)
    w = pm.quantize(dense, "int4", activations=activations, activation_scale=scale)
    y = guarded_linear(x.to(cuda), w)
    assert_close(y, rounded(x, activations, scale), w.dequantize(torch.float64).cpu())
    assert all(
        pm.linear(x.to(cuda), w).view(torch.int16).equal(y.view(torch.int16)) for _ in range(9)
    )
    alone, among = (pm.linear(rows.to(cuda), w, batch_invariant=True)[0] for rows in (x[:1], x))
    assert alone.equal(among)


@pytest.mark.parametrize("scale", ["token", "group"])
@pytest.mark.parametrize("tile", ["64 channels=128", "128 channels=192", "256 channels=128"])
def test_weights_are_not_replaced_under_their_readers(cuda, tile, scale):
    """8-bit weights go from shared memory straight into a wgmma, which keeps that memory busy."""
    dense = normal(4096, 4096, dtype=BF16).to(cuda)
    w = pm.quantize(dense, "fp8", activations="fp8", activation_scale=scale)
    if not pm.runtime.gpu_for(cuda).hardware.has_wgmma:
        pytest.skip("wgmma needs sm_90")
    x = normal(4096, 4096, dtype=BF16).to(cuda)
    first, *others = (pm.linear(x, w, config=f"wgmma tokens={tile} persistent") for _ in range(40))
    assert all(map(first.equal, others))


def test_bad_arguments_are_named():
    experts = Experts(1, N, K)
    plain, w = experts.pack("cpu")[0], experts.pack("cpu", activations="fp8")[0]
    codes, scales, _ = prequantized(2, K, "fp8", 1)
    for arguments, x_scales, error, message in [
        ((codes, plain), scales, TypeError, "x.dtype is torch.float8_e4m3fn; for this weight"),
        ((codes.view(torch.int8), w), scales, TypeError, "or torch.float8_e4m3fn with x_scales"),
        ((codes.bfloat16(), w), scales, TypeError, "x_scales is given, but x.dtype is"),
        ((codes, w), None, TypeError, "x_scales must say"),
        ((codes, w), 0.5, TypeError, "x_scales is a float"),
        ((codes, w), scales.long(), TypeError, "x_scales.dtype is torch.int64"),
        ((codes, w), torch.ones(2, 2), ValueError, r"it must be \[\], \[2, 1\] or \[2, 3\]"),
    ]:
        with pytest.raises(error, match=message):
            pm.linear(*arguments, x_scales=x_scales)

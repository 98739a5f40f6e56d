"""int4 whose scales are folded into FP8: every path gives the same rounded weights."""

import io
import pickle

import pytest
import torch
from torch.nn.functional import embedding, pad

import packmul as pm
from packmul.kernels import Config
from tests.checkpoints import folders
from tests.kernels.test_pipelines import skip_unless_possible
from tests.models import tiny
from tests.models.test_load import assert_same_model
from tests.ops.test_activations import prequantized, rounded
from tests.reference import guarded_linear, normal, seeded
from tests.targets import targets

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FOLDED = {"activations": "fp8_folded"}


def four_bits(values):
    """Rounds to four significant bits, with ties to even."""
    mantissas, exponents = values.double().frexp()
    return (16 * mantissas).round() / 16 * 2.0 ** exponents.double()


def folded(*shape, device, group_size=128, dtype=BF16, binades=2, seed=0, **options):
    """Returns a weight and its values. Each row's scales have both signs, and span `binades`."""
    generator, k = seeded(seed), shape[-1]
    codes = torch.randint(16, shape, generator=generator, dtype=torch.uint8)
    sizes = (*shape[:-1], -(-k // group_size))
    steps = (torch.arange(sizes[-1]) * binades // (sizes[-1] - 1)).expand(sizes)
    steps = steps.gather(-1, torch.rand(sizes, generator=generator).argsort())
    signs = 2 * torch.randint(2, sizes, generator=generator) - 1
    scales = ((1 + 0.99 * torch.rand(sizes, generator=generator)) * signs * 2.0**-steps).to(dtype)
    options |= {"scales": scales.to(device), "group_size": group_size}
    w = pm.pack(codes.to(device), "int4", **FOLDED, **options)
    spread = scales.float().repeat_interleave(group_size, -1)[..., :k]
    return w, four_bits((codes.float() - 8) * spread)


def assert_close(y, values, dense):
    """At each step of 32, an H100 cuts the products and the sum so far to about 14 bits."""
    by_step = [
        pad(each, (0, -each.shape[1] % 32)).unflatten(1, (-1, 32)) for each in (values, dense)
    ]
    so_far = torch.einsum("msk,nsk->mns", *by_step).cumsum(2)
    is_gpu = y.is_cuda
    sizes = values.abs() @ dense.abs().T
    allowed = 2.0**-11 * (sizes + so_far.abs().sum(2) / 2) if is_gpu else 2.0**-20 * sizes
    wrong = ~((y.cpu().double() - so_far[..., -1]).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} are wrong, the first at {wrong.nonzero()[0]}"


def columns_of(w, columns, **options):
    """Returns these columns of the weight, transposed, as a matmul sees them."""
    x = torch.eye(w.shape[1])[columns].to(w.device, torch.float8_e4m3fn)
    options |= {"x_scales": torch.ones(1, device=w.device), "out_dtype": F32}
    return pm.linear(x, w, **options).cpu().double()


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_every_code_under_every_mantissa(target, dtype):
    """Between the mantissas of bfloat16, which include every tie, the others have random ones."""
    mantissas = 1 + (torch.arange(128) + torch.rand(2, 128, generator=seeded()) * 0.9) / 128
    mantissas[0] = 1 + torch.arange(128) / 128
    scales = (mantissas * torch.tensor([[1], [-(2.0**-10)]])).T.to(dtype)
    codes = (torch.arange(64) + torch.arange(128)[:, None]).byte() % 16
    options = {"scales": scales.to(target.device), "group_size": 32}
    w = pm.pack(codes.to(target.device), "int4", **options, **FOLDED)
    dense = four_bits((codes.float() - 8) * scales.float().repeat_interleave(32, 1))
    assert w.dequantize(F64).cpu().equal(dense)
    columns = torch.arange(16, 48)
    assert columns_of(w, columns).equal(dense.T[columns])
    assert w.unpack()["codes"].cpu().equal(codes)
    assert w.unpack()["scales"].cpu().equal(scales)


@pytest.mark.parametrize(("binades", "group_size"), [(10, 128), (12, 128), (60, 64)])
def test_scales_of_any_range_round_alike(kernel_target, binades, group_size):
    device = kernel_target.device
    w, dense = folded(24, 384, device=device, group_size=group_size, binades=binades)
    assert w._layout.wide_scales == (binades > 10)
    columns = torch.arange(0, 384, 25)
    assert columns_of(w, columns).equal(dense.T[columns])


@pytest.mark.parametrize("smallest", [0.0, -0.0, 3 * 2.0**-131])
@targets("sm90")
def test_scales_of_zero_and_subnormal_ones(target, smallest):
    codes = torch.arange(96).byte().repeat(2, 1) % 16
    codes[:, 64:] = 8  # the scale of a group of zeros does not count
    scales = torch.tensor([[1, smallest, 2.0**-30]] * 2, device=target.device, dtype=BF16)
    w = pm.pack(codes.to(target.device), "int4", scales=scales, group_size=32, **FOLDED)
    dense = four_bits((codes.double() - 8) * scales.cpu().double().repeat_interleave(32, 1))
    assert w.dequantize(F64).cpu().equal(dense)
    assert smallest or not w._layout.wide_scales
    assert embedding(torch.arange(2, device=target.device), w.float()).cpu().double().equal(dense)
    if not smallest:
        assert columns_of(w, torch.arange(32, 48)).equal(dense.T[32:48])


@pytest.mark.parametrize(
    "text",
    [
        "mma tokens=8 channels=32 parts=4",
        "wgmma tokens=8 channels=64 parts=2 split=2 occupancy=2",
        "wgmma tokens=64 channels=256 strips=2",
        "wgmma tokens=256 channels=128 persistent",
    ],
)
def test_ragged_edges_in_each_pipeline(kernel_target, text):
    config, device, k = Config.parse(text), kernel_target.device, 5 * 128 - 40
    skip_unless_possible(config, kernel_target.hardware)
    w, dense = folded(config.channels + 24, k, device=device)
    x = normal(config.tokens + 3, k, dtype=BF16)
    y = guarded_linear(x.to(device), w, out_dtype=F32, config=text)
    assert_close(y, rounded(x, "fp8"), dense)


@targets("sm90")
def test_a_static_scale_and_scales_that_come_with_x(target):
    device, x = target.device, normal(5, 300, dtype=BF16)
    w, dense = folded(40, 300, device=device, activation_scale=0.013)
    assert_close(pm.linear(x.to(device), w, out_dtype=F32), rounded(x, "fp8", 0.013), dense)
    codes, scales, values = prequantized(5, 300, "fp8", 3)
    y = pm.linear(codes.to(device), w, x_scales=scales.to(device), out_dtype=F32)
    assert_close(y, values.double(), dense)


@targets("sm80", "sm90")
def test_experts(target):
    device, x = target.device, normal(43, 256, dtype=BF16)
    w, dense = folded(3, 72, 256, device=device)
    y = pm.grouped_linear(x.to(device), w, torch.tensor([3, 3, 43], device=device), out_dtype=F32)
    assert_close(y[:3], rounded(x[:3], "fp8"), dense[0])
    assert_close(y[3:], rounded(x[3:], "fp8"), dense[2])


def test_a_token_has_the_same_bits_in_any_batch(target):
    n, k, m = (2048, 4096, 1100) if target.device.type == "cuda" else (64, 512, 40)
    w, _ = folded(n, k, device=target.device)
    x = normal(m, k, dtype=BF16).to(target.device)
    options = {"out_dtype": F32, "batch_invariant": True}
    whole = pm.linear(x, w, **options)
    for tokens in (1, m // 16 + 1):
        assert pm.linear(x[:tokens], w, **options).equal(whole[:tokens])


@pytest.mark.parametrize("binades", [2, 20])
@targets("sm90")
def test_gradients_meet_the_rounded_weights(target, binades):
    w, dense = folded(24, 384, device=target.device, binades=binades)
    x = torch.zeros(24, 384, dtype=BF16, device=target.device, requires_grad=True)
    pm.linear(x, w).backward(torch.eye(24, dtype=BF16, device=target.device))
    assert x.grad.cpu().double().equal(dense)


def test_copies_slices_and_joins_keep_every_value(target):
    w, dense = folded(24, 384, device=target.device, binades=9)
    other, more = folded(24, 128, device=target.device, group_size=32, binades=30, seed=1)
    layer, stream = pm.Linear(torch.empty_like(w)), io.BytesIO()
    torch.save(pm.Linear(w).state_dict(), stream)
    layer.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    for twin in layer.weight, pickle.loads(pickle.dumps(w)), pm.pack(**w.unpack()), w.cpu():
        assert twin.dequantize(F64).cpu().equal(dense)
    assert w[3:20, 160:].dequantize(F64).cpu().equal(dense[3:20, 160:])
    assert torch.cat([w, other], 1).dequantize(F64).cpu().equal(torch.cat([dense, more], 1))

    exact = pm.pack(**w.unpack() | {"activations": "fp8"})
    assert not exact.dequantize(F64).cpu().equal(dense)
    with pytest.raises(ValueError, match="fp8_folded activations"):
        torch.cat([w, exact])
    with pytest.raises(ValueError, match="fp8_folded activations"):
        exact.copy_(w)


@pytest.mark.parametrize(
    ("binades", "activations", "stay"),
    [(2, "fp8_folded", True), (20, "fp8_folded", False), (2, "fp8", False)],
)
def test_only_folded_sums_stay_in_the_tensor_cores(binades, activations, stay):
    w, _ = folded(128, 256, device="cpu", binades=binades)
    w = pm.pack(**w.unpack() | {"activations": activations})
    plan = pm.explain(torch.zeros(512, 256, dtype=BF16), w, arch="sm_90")
    assert ("kScaleSums = true" not in plan.source) == stay
    assert ("rounded to FP8" in plan.summary) == (activations == "fp8_folded")
    assert ("slower" in plan.summary) == (binades > 10)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int3", {}),
        ("mxfp4", {}),
        ("int4", {"symmetric": False}),
        ("int4", {"group_size": None}),
        ("int4", {"scale_dtype": torch.float8_e4m3fn}),
    ],
)
def test_other_weights_are_refused(format, options):
    with pytest.raises(ValueError, match=r"'fp8_folded', but the weight is .* symmetric int4 in"):
        pm.quantize(torch.ones(8, 256), format, **FOLDED, **options)


def test_other_scalings_are_refused():
    with pytest.raises(ValueError, match="activation_scale is 'group'; it must be 'token', a num"):
        pm.quantize(torch.ones(8, 256), "int4", activation_scale="group", **FOLDED)
    with pytest.raises(ValueError, match="group_size is 16"):
        pm.quantize(torch.ones(8, 256), "int4", group_size=16, **FOLDED)


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_model_is_saved_in_a_form_that_no_other_reader_takes_for_int4(tmp_path, architecture):
    model = pm.quantize_model(tiny.build(architecture), "int4", **FOLDED)
    pm.save(model, tmp_path / "folded")
    assert folders.settings_of(tmp_path / "folded")["quant_method"] == "packmul"
    assert_same_model(pm.load(tmp_path / "folded", "cpu"), model)

    pm.save(pm.quantize_model(tiny.build(architecture), "int4"), tmp_path / "exact")
    assert_same_model(pm.load(tmp_path / "exact", "cpu", **FOLDED), model)


@targets("sm90")
def test_act_order(target):
    codes = torch.randint(16, (16, 256), generator=seeded(), dtype=torch.uint8)
    scales, g_idx = normal(16, 2, dtype=F16), torch.randperm(256, generator=seeded()) // 160
    parts = {"scales": scales.to(target.device), "g_idx": g_idx.to(target.device)}
    w, x = pm.pack(codes.to(target.device), "int4", **parts, **FOLDED), torch.eye(256)[::37]
    dense = four_bits((codes.float() - 8) * scales.float()[:, g_idx])
    y = pm.linear((448 * x).to(target.device, BF16), w, out_dtype=F32)
    assert y.cpu().double().equal(448 * dense.T[::37])

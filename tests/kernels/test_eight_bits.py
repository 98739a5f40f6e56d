"""The main loops that only some 8-bit weights get, on problems whose answers are exact."""

import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS
from packmul.kernels import Config
from tests.kernels.test_pipelines import skip_unless_possible
from tests.ops.test_activations import prequantized
from tests.reference import (
    assert_exact,
    guarded_linear,
    normal,
    random_codes,
    seeded,
    small_integers,
)
from tests.targets import kernel_targets

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
TRANSPOSED = [
    "wgmma tokens=128 channels=256 persistent transposed",
    "wgmma tokens=128 channels=256 split=2 transposed",
    "wgmma tokens=128 channels=128 transposed",
    "wgmma tokens=128 channels=192 persistent transposed",
    "wgmma tokens=64 channels=128 occupancy=2 persistent transposed",
]


def block_fp8(*shape, device, seed=0, format="fp8", scale_dtype=F32):
    """Returns a weight of small integers times powers of two, and its values."""
    *lead, n, k = shape
    values = small_integers(*shape, dtype=F32, seed=seed)
    scales = 2.0 ** torch.randint(
        -2, 2, (*lead, -(-n // 128), -(-k // 128)), generator=seeded(seed)
    )
    scales[..., 0, 0] = 4
    dense = values * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :n, :k]
    codes = values.to(FP8 if format == "fp8" else torch.float8_e5m2).view(torch.uint8)
    options = {"group_size": (128, 128), "activations": "fp8", "activation_scale": "group"}
    w = pm.pack(codes.to(device), format, scales=scales.to(device, scale_dtype), **options)
    return w, dense.double()


def int8_by_row(n, k, device):
    values, scales = small_integers(n, k, dtype=F32), 2.0 ** small_integers(n, 1, dtype=F32)
    codes = (values + 128).to(device, torch.uint8)
    w = pm.pack(codes, "int8", scales=scales.to(device), group_size=None, activations="int8")
    return w, (values * scales).double()


def check(w, dense, m, config, out_dtype=F32, groups=None, activations="fp8"):
    (n, k), device = dense.shape, w.device
    codes, scales, values = prequantized(m, k, activations, groups or -(-k // 128))
    bias = small_integers(n, dtype=BF16, seed=2)
    options = {"x_scales": scales.to(device), "out_dtype": out_dtype, "config": config}
    y = guarded_linear(codes.to(device), w, bias.to(device), **options)
    assert y.cpu().equal((values.double() @ dense.T + bias).to(out_dtype))


@pytest.fixture
def hopper(kernel_target):
    if not kernel_target.hardware.has_wgmma:
        pytest.skip("wgmma needs sm_90")
    return kernel_target


@pytest.mark.parametrize("out_dtype", [BF16, F32])
@pytest.mark.parametrize("text", TRANSPOSED)
def test_transposed_tiles_with_ragged_edges(hopper, text, out_dtype):
    config = Config.parse(text)
    w, dense = block_fp8(config.channels + 72, 3 * 128 - 40, device=hopper.device)
    check(w, dense, config.tokens + 3, text, out_dtype)


@pytest.mark.parametrize(
    ("format", "scale_dtype"), [("fp8_e5m2", BF16), ("fp8", torch.float8_e8m0fnu)]
)
def test_transposed_tiles_take_other_codes_and_scales(hopper, format, scale_dtype):
    w, dense = block_fp8(133, 200, device=hopper.device, format=format, scale_dtype=scale_dtype)
    check(w, dense, 70, TRANSPOSED[2])


@pytest.mark.parametrize("kind", ["blocks", "int8", "16 bits"])
def test_a_tile_leaves_by_tma_while_the_next_is_multiplied(simulate, kind):
    target, text = simulate("sm_90", sms=1), "wgmma tokens=80 channels=128 persistent"
    if kind == "blocks":
        check(*block_fp8(264, 256, device="cpu"), 200, TRANSPOSED[0], BF16)
    elif kind == "int8":
        check(*int8_by_row(136, 256, "cpu"), 100, text, BF16, 1, "int8")
    else:
        codes, x = random_codes(136, 256, BF16, exact=True), small_integers(100, 256, dtype=BF16)
        assert_exact(guarded_linear(x, codes.pack("cpu"), config=text), x, codes.dense())
    assert "cp.async.bulk.commit_group" in target.gpu.launches[-1].binary.ptx


def test_rows_that_tma_cannot_store_take_another_way(hopper):
    w, dense = block_fp8(132, 256, device=hopper.device)
    check(w, dense, 70, TRANSPOSED[2], BF16)


@pytest.mark.parametrize("groups", [1, 3])
def test_every_pipeline_reads_blocks(kernel_target, groups):
    w, dense = block_fp8(136, 300, device=kernel_target.device)
    assert w._layout.arrangement == "blocks"
    check(w, dense, 5, None, groups=groups)


def test_gate_and_up_keep_their_own_scales(hopper):
    (gate, a), (up, b) = (block_fp8(192, 256, device=hopper.device, seed=seed) for seed in (1, 2))
    codes, scales, values = prequantized(70, 256, "fp8", 2)
    y = pm.linear(
        codes.to(hopper.device),
        pm.interleave(gate, up),
        x_scales=scales.to(hopper.device),
        epilogue=lambda acc: acc[..., 0::2] - 2 * acc[..., 1::2],
        out_dtype=F32,
        config=TRANSPOSED[0],
    )
    assert y.cpu().equal((values.double() @ (a - 2 * b).T).float())


def test_transposed_tiles_take_operands_and_reductions(hopper):
    def function(acc, residual):
        return (total := acc + residual), total.amax(-1), total.amax(0)

    w, dense = block_fp8(136, 256, device=(device := hopper.device))
    codes, scales, values = prequantized(70, 256, "fp8", 2)
    residual = small_integers(70, 136, dtype=BF16)
    options = {"x_scales": scales.to(device), "out_dtype": F32, "config": TRANSPOSED[1]}
    ys = pm.linear(
        codes.to(device), w, epilogue=function, operands=[residual.to(device)], **options
    )
    for y, expected in zip(ys, function(values.double() @ dense.T, residual), strict=True):
        assert y.cpu().equal(expected.float())


def test_experts_in_transposed_tiles(hopper):
    device, ends = hopper.device, [3, 3, 140]
    w, dense = block_fp8(3, 136, 256, device=device)
    codes, scales, values = prequantized(143, 256, "fp8", 2)
    options = {"x_scales": scales.to(device), "out_dtype": F32, "config": TRANSPOSED[0]}
    y = pm.grouped_linear(codes.to(device), w, torch.tensor(ends, device=device), **options)
    parts = [values[:3].double() @ dense[0].T, values[3:140].double() @ dense[2].T]
    assert y.cpu().equal(torch.cat([*parts, torch.zeros(3, 136)]).float())


def test_transposed_tiles_gather_their_rows(hopper):
    device = hopper.device
    gate_up, down = (block_fp8(2, *shape, device=device)[0] for shape in [(512, 256), (64, 256)])
    x, ids = normal(70, 256, dtype=BF16).to(device) / 64, torch.arange(70, device=device)[:, None]
    arguments = x, gate_up, down, (ids % 16 == 0).long(), torch.ones(70, 1, device=device)
    plain = pm.moe(*arguments, config="wgmma tokens=32 channels=256")
    assert pm.moe(*arguments, config=TRANSPOSED[0]).equal(plain)


@pytest.mark.parametrize("m", [64, 300, 4096])
def test_transposing_changes_no_bit(cuda, m):
    options = {"group_size": (128, 128), "activations": "fp8", "activation_scale": "group"}
    w = pm.quantize(normal(4104, 4096, dtype=BF16).to(cuda), "fp8", **options)
    skip_unless_possible(Config.parse(TRANSPOSED[0]), pm.runtime.gpu_for(cuda).hardware)
    x, bias = normal(m, 4096, dtype=BF16, seed=2).to(cuda), normal(4104, dtype=BF16).to(cuda)
    expected = pm.linear(x, w, bias, config="wgmma tokens=32 channels=128")
    for text in [text for text in TRANSPOSED if "split" not in text] * 10:
        assert pm.linear(x, w, bias, config=text).equal(expected)


@pytest.mark.parametrize(
    "text",
    [
        "wgmma tokens=8 channels=64 parts=2 split=2 occupancy=2",
        "wgmma tokens=64 channels=256 strips=2",
        "wgmma tokens=256 channels=128 persistent",
    ],
)
def test_int8_with_a_scale_a_row_stays_in_int32(hopper, text):
    config, device = Config.parse(text), hopper.device
    w, dense = int8_by_row(config.channels + 24, k := 5 * 128 - 40, device)
    check(w, dense, config.tokens + 3, text, BF16, 1, "int8")
    x = torch.zeros(1, k, dtype=BF16, device=device)
    assert "kScaleSums = true" not in pm.explain(x, w, config=text).source


def test_experts_of_int8_stay_in_int32_at_each_length(hopper):
    device, ends = hopper.device, [3, 43]
    w, dense = int8_by_row(2 * 72, 256, device)
    codes, scales, values = prequantized(43, 256, "int8", 1)
    y = pm.grouped_linear(
        codes.to(device),
        torch.stack([w[:72], w[72:]]),
        torch.tensor(ends, device=device),
        x_scales=scales.to(device),
        out_dtype=F32,
        config="wgmma tokens=64 channels=128 occupancy=2 persistent",
    )
    parts = [values[:3].double() @ dense[:72].T, values[3:].double() @ dense[72:].T]
    assert y.cpu().equal(torch.cat(parts).float())


def test_a_tile_without_room_for_whole_sums_promotes_them():
    """0.1.0 offered this one, so tuning tables and programs may name it."""
    text, (w, _) = "wgmma tokens=16 channels=128 parts=2 occupancy=2", int8_by_row(128, 256, "cpu")
    x = torch.zeros(16, 256, dtype=BF16)
    assert "kScaleSums = true" in pm.explain(x, w, config=text).source
    with pytest.raises(ValueError, match="registers"):
        pm.explain(x, w, config=text, batch_invariant=True)


@pytest.mark.parametrize(("k", "scales_sums"), [(2**17 - 1, False), (2**17, True)])
def test_int32_is_not_trusted_with_a_sum_that_could_overflow(k, scales_sums):
    w = pm.quantize(torch.empty(64, k, device="meta"), "int8", group_size=None, activations="int8")
    x = torch.empty(8, k, dtype=BF16, device="meta")
    assert ("kScaleSums = true" in pm.explain(x, w, arch="sm_90").source) == scales_sums


@pytest.mark.parametrize("k", [2**17 - 1, 2**17 + 128])
def test_the_largest_sums_of_int8(cuda, k):
    codes, ones = torch.zeros(64, k, dtype=torch.uint8, device=cuda), torch.ones(64, 1, device=cuda)
    w = pm.pack(codes, "int8", scales=ones, group_size=None, activations="int8")
    x = torch.full((8, k), -128, dtype=torch.int8, device=cuda)
    skip_unless_possible(Config.parse(TRANSPOSED[0]), pm.runtime.gpu_for(cuda).hardware)
    y = pm.linear(x, w, x_scales=ones[:8], out_dtype=F32, config="wgmma tokens=8 channels=64")
    assert (y == 128 * 128 * k).all()


def mxfp4(binades, device, group_size=32):
    """Has every code under every scale. Each row's scales span so many binades."""
    n, k, generator = 24, 12 * group_size, seeded(binades)
    codes = torch.rand(n, k // 16, 16, generator=generator).argsort().flatten(1).to(torch.uint8)
    steps = (
        (torch.arange(12) * binades // 11)
        .expand(n, -1)
        .gather(1, torch.rand(n, 12, generator=generator).argsort())
    )
    exponents = torch.randint(110, 140, (n, 1), generator=generator) - steps
    blank = (steps == binades // 2) & (torch.arange(n)[:, None] % 3 == 0)
    codes[blank.repeat_interleave(group_size, 1)] &= 8
    exponents[blank] -= 40  # the scale of a group of zeros does not count
    scales = exponents.to(device, torch.uint8)
    w = pm.pack(codes.to(device), "mxfp4", scales=scales, group_size=group_size, activations="fp8")
    values = torch.tensor(FORMATS["mxfp4"].values, dtype=torch.float64)[codes.long()]
    return w, values * (2.0 ** (exponents.double() - 127)).repeat_interleave(group_size, 1)


@pytest.mark.parametrize(("binades", "group_size"), [(11, 32), (12, 32), (11, 64)])
def test_mxfp4_scales_are_folded_just_where_that_is_exact(kernel_target, binades, group_size):
    device = kernel_target.device
    w, dense = mxfp4(binades, device, group_size)
    assert w._layout.wide_scales == (binades > 11)
    assert w.dequantize(torch.float64).cpu().equal(dense)
    k = dense.shape[1]
    columns = torch.arange(0, k, k // 16 - 1 if kernel_target.simulated else 1)
    x = torch.eye(k)[columns].to(device, FP8)
    y = pm.linear(x, w, x_scales=torch.ones(1, device=device), out_dtype=F32)
    assert y.cpu().equal(dense.T[columns].float())


@pytest.mark.parametrize("kind", ["blocks", "selectors"])
@kernel_targets("sm90")
def test_gradients_read_both_arrangements(kernel_target, kind):
    device = kernel_target.device
    w, dense = block_fp8(24, 384, device=device) if kind == "blocks" else mxfp4(11, device)
    assert w._layout.arrangement == kind
    x = torch.zeros(24, 384, dtype=BF16, device=device, requires_grad=True)
    pm.linear(x, w).backward(torch.eye(24, dtype=BF16, device=device))
    assert x.grad.cpu().double().equal(dense)

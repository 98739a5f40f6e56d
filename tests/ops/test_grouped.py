"""`grouped_linear`, against a loop over the experts."""

from itertools import accumulate

import pytest
import torch

import packmul as pm
from packmul.kernels import Config
from tests.experts import Experts, grouped_product
from tests.kernels.test_pipelines import skip_unless_possible
from tests.reference import HALF_DTYPES, small_integers
from tests.targets import targets

BF16, F32 = torch.bfloat16, torch.float32
N, K = 40, 136

CONFIGS = [
    "mma tokens=8 channels=32 parts=4",
    "mma tokens=32 channels=32 persistent",
    "mma tokens=16 channels=32 split=2",
    "wgmma tokens=8 channels=64 parts=2 split=2 occupancy=2",
    "wgmma tokens=32 channels=64",
    "wgmma tokens=48 channels=64 persistent",
    "wgmma tokens=96 channels=128 persistent occupancy=2",
]


def ends(counts, device, dtype=torch.int32):
    return torch.tensor(list(accumulate(counts)), dtype=dtype, device=device)


def check(device, experts, offsets, m, dtype=BF16, out_dtype=F32, expected_ends=None, **options):
    x = small_integers(m, experts.k, dtype=dtype)
    frame = torch.full((m + 2, experts.n + 16), torch.nan, dtype=out_dtype, device=device)
    out = frame[1:-1, 8:-8]
    w, bias = experts.pack(device), experts.bias.to(device)
    pm.grouped_linear(x.to(device), w, offsets, bias, out=out, out_dtype=out_dtype, **options)
    expected = grouped_product(x, experts, expected_ends or offsets.tolist())
    # The CPU's bf16 kernel rounds before it adds the bias.
    slack = 1 if out_dtype == BF16 and pm.runtime.gpu_for(device) is None else 0
    torch.testing.assert_close(out.cpu(), expected.to(out_dtype), rtol=0, atol=slack)
    out.fill_(torch.nan)
    assert frame.isnan().all()


@pytest.mark.parametrize("text", CONFIGS)
def test_ragged_experts_in_each_schedule(kernel_target, text):
    config, device = Config.parse(text), kernel_target.device
    skip_unless_possible(config, kernel_target.hardware)
    counts = [0, 3, config.tokens + 9, 0, 12, 0]
    experts = Experts(len(counts), config.channels + 20, 3 * 128 - 40)
    check(device, experts, ends(counts, device), sum(counts), config=text)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_one_block_takes_tiles_of_every_length(simulate, arch):
    target, counts = simulate(arch, sms=1), [64, 1, 33, 9, 0, 17, 49]
    config = f"{'wgmma' if arch == 'sm_90' else 'mma'} tokens=64 channels=64 persistent"
    experts, offsets = Experts(len(counts), N, K), ends(counts, target.device)
    check(target.device, experts, offsets, sum(counts) + 3, out_dtype=BF16, config=config)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("counts", [[2, 0, 5], [0, 0, 70], [0, 0, 0], [1]], ids=str)
def test_default_plans(target, dtype, counts):
    offsets = ends(counts, target.device, torch.int64)
    check(target.device, Experts(len(counts), 37, 100, dtype), offsets, sum(counts), dtype, dtype)


def test_512_experts(target):
    counts = [0] * 512
    counts[0], counts[31], counts[32], counts[300], counts[511] = 2, 1, 11, 3, 1
    check(target.device, Experts(512, 16, 32), ends(counts, target.device), sum(counts))


@pytest.mark.parametrize(
    ("offsets", "meant"),
    [
        ([2, 3, 5], [2, 3, 5]),  # rows are left over
        ([-4, 3, 2**31 - 1], [0, 3, 9]),
        ([6, 2, 7], [6, 6, 7]),
        ([2**32 + 1, 3, -(2**40)], [9, 9, 9]),
    ],
)
def test_offsets_out_of_range_are_clamped(target, offsets, meant):
    given = torch.tensor(offsets, device=target.device)
    check(target.device, Experts(3, N, K), given, 9, expected_ends=meant)


@pytest.mark.parametrize("expert", [32, 64])
def test_offsets_that_go_backwards_where_a_warp_starts_again(target, expert):
    """The sort reads 32 offsets at a time."""
    meant = [0] * 5 + [2] * 20 + [6] * 44 + [9]
    given = torch.tensor(meant, device=target.device)
    given[expert : expert + 2] = 1
    check(target.device, Experts(len(meant), 16, 32), given, 9, expected_ends=meant)


def test_epilogues_see_one_matrix(target):
    def function(acc, residual):
        y = acc + residual
        return y[:, 0::2] * y[:, 1::2], y.amax(1), y.sum(0)

    counts, device = [3, 0, 21, 6], target.device
    experts, m = Experts(4, N, K), sum(counts) + 2
    x, residual = small_integers(m, K, dtype=BF16), small_integers(m, N, dtype=BF16, seed=5)
    offsets = ends(counts, device)
    arguments = x.to(device), experts.pack(device), offsets, experts.bias.to(device)
    results = pm.grouped_linear(
        *arguments, epilogue=function, operands=[residual.to(device)], out_dtype=F32
    )
    expected = function(grouped_product(x, experts, offsets.tolist()), residual.double())
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.cpu(), wanted.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", ["int3", "fp8", "mxfp4", "nvfp4", "nf4"])
@targets("sm90")
def test_other_formats_match_their_matrices(target, format):
    dense = torch.randn(3, N, K + 24, generator=torch.Generator().manual_seed(0))
    w = pm.quantize(dense.to(target.device, BF16), format)
    x = small_integers(7, K + 24, dtype=BF16).to(target.device)
    y = pm.grouped_linear(x, w, ends([3, 0, 4], target.device), out_dtype=F32)
    parts = [pm.linear(rows, w[e], out_dtype=F32) for e, rows in ((0, x[:3]), (2, x[3:]))]
    torch.testing.assert_close(y, torch.cat(parts), rtol=1e-4, atol=1e-4)


def test_each_expert_has_its_own_act_order(target):
    experts, device = Experts(3, N, 256, ordered=True), target.device
    check(device, experts, ends([2, 3, 1], device), 8)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(target, compiled):
    device, experts = target.device, Experts(3, N, K)
    x, bias = small_integers(9, K, dtype=BF16), experts.bias.float()
    dy, offsets = small_integers(9, N, dtype=F32, seed=7), ends([3, 0, 5], device)
    ours = [each.to(device).clone().requires_grad_() for each in (x, bias)]
    w = experts.pack(device)

    def call(x, bias):
        return pm.grouped_linear(x, w, offsets, bias, out_dtype=F32)

    torch.compiler.reset()
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    call(*ours).backward(dy.to(device))
    exact, experts.bias = x.double().requires_grad_(), bias.double().requires_grad_()
    grouped_product(exact, experts, offsets.tolist()).backward(dy.double())
    assert ours[0].grad.cpu().equal(exact.grad.to(BF16))
    assert ours[1].grad.cpu().equal(experts.bias.grad.float())


def test_bad_arguments_are_named():
    w, x = Experts(3, N, K).pack("cpu"), torch.zeros(4, K, dtype=BF16)
    offsets = torch.tensor([1, 2, 4])
    for arguments, error, message in [
        ((x, w[0], offsets), ValueError, r"experts has shape \[40, 136\]; it must be \[E, N, K\]"),
        ((x[None], w, offsets), ValueError, r"x has shape \[1, 4, 136\]; it must be \[M, 136\]"),
        ((x, w, offsets[:2]), ValueError, r"offsets has shape \[2\]; it must be \[3\]"),
        ((x, w, offsets.float()), TypeError, "offsets.dtype is torch.float32"),
        ((x, w, [1, 2, 4]), TypeError, "offsets is a list"),
        ((x, w, offsets.to("meta")), ValueError, "offsets is on meta"),
        ((x, w, offsets, torch.zeros(N)), ValueError, r"bias has shape \[40\]; it must be \[3, 40"),
    ]:
        with pytest.raises(error, match=message):
            pm.grouped_linear(*arguments)
    with pytest.raises(ValueError, match="for experts, call grouped_linear or moe"):
        pm.linear(x, w)

"""Every code of every scheme, through each way of decoding it."""

import itertools

import pytest
import torch

import packmul as pm
from tests.reference import HALF_DTYPES, Codes, seeded

WAYS = ["mma tokens=64 channels=16", "mma tokens=64 channels=16 scale_sums"]


def every_code(bits, group_size, scale_dtype, zeros):
    """Codes meet many lanes, registers and zero points, and scales use their whole mantissa."""
    n, k, count = 16, 128, 2**bits
    generator, groups = seeded(bits), k // (group_size or k)
    codes = (torch.randperm(n * k, generator=generator) % count).view(n, k).to(torch.uint8)
    scales = torch.randn(n, groups, generator=generator).to(scale_dtype)
    points = torch.linspace(0, count - 1, n * groups).round().view(n, groups).to(torch.uint8)
    return Codes(codes, scales, points if zeros else None, bits, group_size)


def weights_seen(target, codes, dtype, config, out_dtype):
    identity = torch.eye(codes.codes.shape[1], dtype=dtype, device=target.device)
    w = codes.pack(target.device)
    return pm.linear(identity, w, out_dtype=out_dtype, config=config).T.cpu()


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("bits", "group_size", "zeros"),
    list(itertools.product((4, 8), (32, 64, 128, None), (False, True))),
)
def test_an_identity_returns_the_weights(kernel_target, bits, group_size, zeros, dtype):
    codes = every_code(bits, group_size, dtype, zeros)
    has_wgmma = kernel_target.hardware.has_wgmma
    config = "wgmma tokens=128 channels=64" if has_wgmma else WAYS[0]
    assert torch.equal(
        weights_seen(kernel_target, codes, dtype, config, dtype), codes.dense().to(dtype)
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("bits", "group_size", "zeros"), [(4, 64, False), (8, None, True)])
def test_scratch_holds_the_weights(kernel_target, bits, group_size, zeros, dtype):
    codes = every_code(bits, group_size, dtype, zeros)
    seen = weights_seen(kernel_target, codes, dtype, "cublas tokens=128 channels=16", dtype)
    assert torch.equal(seen, codes.dense().to(dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("bits", "group_size", "zeros"), [(4, 32, True), (8, 128, False)])
def test_scaled_sums_are_not_rounded(kernel_target, bits, group_size, zeros, dtype):
    codes = every_code(bits, group_size, dtype, zeros)
    seen = weights_seen(kernel_target, codes, dtype, WAYS[1], torch.float32)
    assert torch.equal(seen, codes.dense().float())


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "bits", "zeros"),
    [
        (torch.float16, torch.bfloat16, 4, False),
        (torch.float16, torch.float32, 8, True),
        (torch.bfloat16, torch.float16, 4, True),
        (torch.bfloat16, torch.float32, 8, False),
    ],
)
def test_other_scales_are_within_two_ulp(kernel_target, dtype, scale_dtype, bits, zeros):
    codes = every_code(bits, 64, scale_dtype, zeros)
    seen, exact = weights_seen(kernel_target, codes, dtype, WAYS[0], torch.float32), codes.dense()
    ulp = torch.finfo(dtype).eps * 2.0 ** (torch.frexp(exact).exponent - 1)
    assert ((seen - exact).abs() <= 2 * ulp).all()

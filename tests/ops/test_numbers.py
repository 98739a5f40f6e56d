"""Extreme values, and bits that must not change."""

import pytest
import torch

import packmul as pm
from tests.reference import (
    HALF_DTYPES,
    Codes,
    assert_close,
    assert_exact,
    normal,
    random_codes,
    small_integers,
)

both_dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES)


@both_dtypes
def test_cycling_zero_points_with_negative_and_zero_scales(target, dtype):
    codes = random_codes(32, 128, dtype, group_size=32)
    codes.zeros = (torch.arange(32 * 4) % 16).view(32, 4).to(torch.uint8)
    codes.scales[1::3] *= -1
    codes.scales[2::5, 1] = codes.scales[7] = 0
    y = pm.linear(torch.eye(128, dtype=dtype, device=target.device), codes.pack(target.device))
    assert torch.equal(y.T.cpu(), codes.dense().to(dtype))


@both_dtypes
@pytest.mark.parametrize("end", ["smallest", "largest", "both"])
@pytest.mark.parametrize("bits", [4, 8])
def test_scales_at_the_ends_of_their_range(target, dtype, end, bits):
    info = torch.finfo(dtype)
    smallest = info.smallest_normal * (info.eps if dtype == torch.float16 else 1)
    codes = random_codes(16, 256, dtype, bits=bits)
    codes.scales[:, 0] = info.max if end == "largest" else smallest
    codes.scales[:, 1] = smallest if end == "smallest" else info.max
    # Each token meets one group, at a size that brings the result into float32's range.
    x = small_integers(2, 256, dtype=torch.float64)
    x[0, 128:] = x[1, :128] = 0
    x *= codes.scales[0, :, None].double().reciprocal().clamp(2**-14, 2**12)
    if dtype == torch.bfloat16:
        x *= codes.scales[0, :, None].double().reciprocal().clamp(2**-40, 2**40)
    x = x.to(dtype)
    y = pm.linear(x.to(target.device), codes.pack(target.device), out_dtype=torch.float32)
    assert_close(y, x, codes.dense())


def test_partial_sums_may_exceed_fp16(target):
    k = 1024
    codes = Codes(torch.full((16, k), 15, dtype=torch.uint8), torch.full((16, 8), 4.0).half())
    x = torch.full((2, k), 512.0).half()
    x[:, k // 2 :] *= -1
    x[:, 0] += 1
    y = pm.linear(x.to(target.device), codes.pack(target.device))
    assert torch.equal(y.cpu(), torch.full((2, 16), 28.0).half())


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize(
    ("bits", "zeros", "dtype", "bias_dtype"),
    [
        (4, False, torch.bfloat16, torch.bfloat16),
        (4, True, torch.float16, torch.float32),
        (8, False, torch.float16, torch.bfloat16),
        (8, True, torch.bfloat16, torch.float16),
    ],
)
def test_a_zero_x_returns_the_bias(target, m, bits, zeros, dtype, bias_dtype):
    w = random_codes(40, 256, dtype, bits=bits, zeros=zeros).pack(target.device)
    bias = torch.arange(40, device=target.device)
    y = pm.linear(torch.zeros(m, 256, dtype=dtype, device=target.device), w, bias.to(bias_dtype))
    assert torch.equal(y, bias.to(dtype).expand(m, 40))


@both_dtypes
@pytest.mark.parametrize("m", [5, 40])
def test_nan_stays_in_its_rows(target, dtype, m):
    codes, x = random_codes(24, 200, dtype, exact=True), small_integers(m, 200, dtype=dtype)
    x[1::2] = torch.nan
    y = pm.linear(x.to(target.device), codes.pack(target.device))
    assert y[1::2].isnan().all()
    assert_exact(y[::2], x[::2], codes.dense())


@both_dtypes
def test_a_call_repeats_bit_for_bit(target, dtype):
    n, k, repeats = (32, 2048, 3) if target.simulated else (256, 8192, 200)
    w = random_codes(n, k, dtype).pack(target.device)
    x = normal(1, k, dtype=dtype).to(target.device)
    results = torch.cat([pm.linear(x, w, out_dtype=torch.float32) for _ in range(repeats)])
    assert (results == results[0]).all()


@both_dtypes
@pytest.mark.parametrize("n", [256, 9216])
def test_batch_invariance(target, dtype, n):
    if n > 256 and target.device.type == "cpu":
        pytest.skip("too large without a GPU")
    n, k, counts = (
        (32, 1024, (1, 16, 70)) if target.simulated else (n, 8192, (1, 16, 64, 512, 3000))
    )
    codes = random_codes(n, k, dtype)
    w, x = codes.pack(target.device), normal(counts[-1], k, dtype=dtype).to(target.device)
    bias = normal(n, dtype=dtype, seed=2).to(target.device)
    *parts, whole = (
        pm.linear(x[-m:], w, bias, out_dtype=torch.float32, batch_invariant=True) for m in counts
    )
    assert_close(whole[:8, :256], x[:8], codes.rows(256).dense(), bias[:256])
    for part in parts:
        assert torch.equal(part, whole[-len(part) :])

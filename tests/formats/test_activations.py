"""The reference for rounding activations, against numpy and a search of every code."""

import numpy as np
import pytest
import torch

from packmul.formats.activations import Activations, quantize_rows, widen_rows
from tests.weight.samples import randn

E4M3 = torch.float8_e4m3fn
each_dtype = pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
each_scaling = pytest.mark.parametrize("scaling", ["token", "group", "static"])
on_cpu_and_gpu = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def rounded(x, dtype, scaling, scale=0.01):
    static = torch.tensor([scale], device=x.device) if scaling == "static" else None
    return quantize_rows(x, Activations(dtype, scaling), static)


def magnitudes(dtype):
    """By code, from 0 to the largest."""
    return torch.arange(127 if dtype == E4M3 else 128).byte().view(dtype).double().numpy()


def nearest(steps, dtype):
    sizes = magnitudes(dtype)
    codes = np.r_[0 : len(sizes) : 2, 1 : len(sizes) : 2]  # a tie goes to the first: the even one
    best = np.abs(np.abs(steps)[..., None] - sizes[codes]).argmin(-1)
    return np.sign(steps) * sizes[codes[best]]


@on_cpu_and_gpu
@each_dtype
@each_scaling
@pytest.mark.parametrize("k", [1, 128, 300])
def test_scales_and_codes_follow_the_definition(device, dtype, scaling, k):
    x = (randn(k, 40, dtype=torch.float32) * torch.logspace(-40, 30, 40)).T
    x[3], x[22, -1] = 0, 1e4
    codes, scales = rounded(x.to(device), dtype, scaling)
    width, largest = 128 if scaling == "group" else k, np.float32(magnitudes(dtype)[-1])
    amax = np.maximum.reduceat(np.abs(x.numpy()), range(0, k, width), axis=1)
    expected = np.maximum(amax / largest, np.float32(2.0**-126))
    if scaling == "static":
        expected[:] = 0.01
    assert (codes.dtype, codes.is_contiguous(), scales.dtype) == (dtype, True, torch.float32)
    np.testing.assert_array_equal(scales.cpu().numpy(), expected, strict=True)
    spread = expected[:, np.arange(k) // width]
    values = nearest((x.numpy() / spread).clip(-largest, largest), dtype)
    np.testing.assert_array_equal(codes.cpu().double().numpy(), values, strict=True)
    np.testing.assert_array_equal(widen_rows(codes, scales, torch.float64).cpu(), values * spread)
    narrow = torch.from_numpy(values * spread).float().bfloat16()
    assert widen_rows(codes, scales, torch.bfloat16).cpu().equal(narrow)


@on_cpu_and_gpu
@each_dtype
def test_ties_go_to_the_even_code(device, dtype):
    sizes = magnitudes(dtype)
    ties = np.outer([1, -1], (sizes[1:] + sizes[:-1]) / 2)
    codes, _ = rounded(torch.from_numpy(ties).half().to(device), dtype, "static", 1.0)
    np.testing.assert_array_equal(codes.cpu().double(), nearest(ties, dtype))


@on_cpu_and_gpu
@each_dtype
@each_scaling
def test_nan_and_infinity_stay_in_their_row_and_group(device, dtype, scaling):
    x = randn(3, 256).to(device)
    clean_codes, clean_scales = rounded(x, dtype, scaling)
    x[0, 200], x[1, 200] = torch.nan, -torch.inf
    codes, scales = rounded(x, dtype, scaling)
    codes, clean_codes = codes.float(), clean_codes.float()
    assert scales[0, -1].isnan()
    assert codes[0, 200] == 0
    if scaling == "static":
        assert (scales[1], codes[1, 200]) == (clean_scales[1], -magnitudes(dtype)[-1])
    else:
        assert scales[1, -1].isposinf()
        assert not codes[:2, 128:].any()
    kept = np.s_[:, :128] if scaling == "group" else np.s_[2]
    assert codes[kept].equal(clean_codes[kept])
    assert widen_rows(codes, scales, torch.float32)[kept].isfinite().all()


@each_scaling
@pytest.mark.parametrize("m", [0, 3])
def test_shapes_need_no_values(scaling, m):
    codes, scales = rounded(torch.empty(m, 300, device="meta"), E4M3, scaling)
    assert (codes.shape, scales.shape) == ((m, 300), (m, 3 if scaling == "group" else 1))
    assert widen_rows(codes, scales, torch.float16).shape == (m, 300)


@pytest.mark.parametrize(("scaling", "scale"), [("static", None), ("token", torch.ones(1))])
def test_a_static_scale_goes_with_static_activations_only(scaling, scale):
    with pytest.raises(ValueError, match=r"static_scale is .*, but these are fp8 activations"):
        quantize_rows(torch.ones(1, 32), Activations(E4M3, scaling), scale)

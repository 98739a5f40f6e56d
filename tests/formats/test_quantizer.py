import pytest
import torch

import packmul as pm
from packmul.formats import FLOAT_DTYPES
from tests.weight.samples import BITS, on_each_device, randn, values_of

each_format = pytest.mark.parametrize("format", BITS)
each_symmetry = pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "zeros"])
each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)


def errors(dense, format, symmetric):
    """The squared error of each row, quantized as one group."""
    w = pm.quantize(dense, format, group_size=None, symmetric=symmetric)
    return (values_of(w) - dense.cpu().double()).square().sum(1)


def errors_on_grid(dense, scales, zeros, top):
    levels = ((dense / scales).round() + zeros).clamp(0, top) - zeros
    return (levels * scales - dense).square().sum(-1)


@each_format
@each_symmetry
@pytest.mark.parametrize("size", [32, 128, 1000])
def test_no_group_is_worse_than_rounding_between_its_extremes(format, symmetric, size):
    dense, top = randn(128, size, dtype=torch.float32), 2 ** BITS[format] - 1
    dense[::4] **= 3  # outliers
    low, high = dense.double().aminmax(dim=1, keepdim=True)
    scales = high.maximum(-low) / (top // 2) if symmetric else (high - low) / top
    zeros = (top + 1) // 2 if symmetric else (-low / scales).round()
    plain, found = errors_on_grid(dense, scales, zeros, top), errors(dense, format, symmetric)
    assert (found <= plain * 1.001).all()
    assert found.sum() < (0.95 if format == "int4" else 1) * plain.sum()


@each_symmetry
@pytest.mark.parametrize("size", [32, 128])
def test_int4_is_within_two_percent_of_an_exhaustive_search(symmetric, size):
    dense = randn(64, size, dtype=torch.float32)
    fractions = torch.linspace(0.05, 0.2, 300)[:, None, None]
    scales = torch.cat([fractions, -fractions]) * dense.abs().amax(1, keepdim=True)
    grids = [errors_on_grid(dense, scales, z, 15) for z in ([8] if symmetric else range(8, 14))]
    assert errors(dense, "int4", symmetric).sum() < 1.02 * torch.cat(grids).amin(0).sum()


@each_format
@each_symmetry
@each_dtype
def test_values_on_a_grid_are_kept_exactly(format, symmetric, dtype):
    top = 2 ** BITS[format] - 1
    codes = torch.linspace(0, top, 64).round()
    zeros = torch.tensor([[(top + 1) // 2]] * 3 if symmetric else [[0], [5], [top]])
    dense = ((codes - zeros) * torch.tensor([[0.25], [-2.0], [2.0**-9]])).to(dtype)
    assert not errors(dense, format, symmetric).any()


@each_format
@each_symmetry
@each_dtype
def test_both_ends_of_the_range_stay_finite_and_close(format, symmetric, dtype):
    info = torch.finfo(dtype)
    peaks = torch.tensor([[info.max], [-info.max], [info.smallest_normal * 64], [1.0]])
    dense = (torch.linspace(-1, 1, 128).double() * peaks).to(dtype)
    found = pm.quantize(dense, format, symmetric=symmetric).dequantize()
    assert found.isfinite().all()
    allowed = 2.5 / 2 ** (BITS[format] - 1) + 2 * info.eps
    assert ((found.double() - dense.double()).abs() <= allowed * peaks.abs()).all()


@each_symmetry
@each_dtype
def test_zeros_and_the_smallest_number_are_kept(symmetric, dtype):
    dense, info = randn(4, 96, dtype=dtype), torch.finfo(dtype)
    dense[0], dense[1, 32:64], dense[2, ::2] = 0, 0, 0
    dense[3] = info.smallest_normal * info.eps
    found = pm.quantize(dense, "int4", group_size=32, symmetric=symmetric).dequantize()
    assert not found[dense == 0].any()
    assert found[3].equal(dense[3])


@each_symmetry
def test_groups_are_independent_and_the_last_may_be_short(symmetric):
    dense = randn(5, 150)
    whole = pm.quantize(dense, "int4", group_size=64, symmetric=symmetric)
    parts = [pm.quantize(p, "int4", group_size=64, symmetric=symmetric) for p in dense.split(64, 1)]
    assert values_of(whole).equal(torch.cat([values_of(part) for part in parts], 1))


@on_each_device
@each_symmetry
def test_every_device_quantizes_as_well(target, symmetric):
    dense = randn(70, 200)
    found = errors(dense.to(target.device), "int4", symmetric).sum() / dense.double().square().sum()
    # The best uniform 4-bit quantizer of a Gaussian loses 1.15% of its variance.
    assert 0.008 < found < 0.0115


@on_each_device
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_nan_and_inf_are_named_with_their_place(target, value):
    dense = torch.zeros(70, 8192, dtype=torch.float16, device=target.device)
    dense[69, 5] = float(value)
    with pytest.raises(ValueError, match=rf"dense\[69, 5\] is {value}; it must be finite"):
        pm.quantize(dense, "int8")

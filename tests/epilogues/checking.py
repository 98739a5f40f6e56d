"""Compares a fused call with its own function, on sums that float32 holds exactly."""

import pytest
import torch
from torch import Tensor

import packmul as pm
from packmul.hardware import NAMED
from packmul.ops.explain import request_of
from tests.reference import product, random_codes, small_integers

DTYPE = torch.bfloat16

one_architecture = pytest.mark.parametrize(
    "target",
    [
        "cpu",
        pytest.param("sim-sm90", marks=pytest.mark.sim),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
"""For what is the same in every pipeline."""


class Problem:
    """Its sums are multiples of 1/64, and mostly lie between -8 and 8."""

    def __init__(self, device, m, n, k=128, dtype=DTYPE):
        codes = random_codes(n, k, dtype, exact=True)
        x, bias = small_integers(m, k, dtype=dtype) / 8, small_integers(n, dtype=dtype, seed=2)
        self.acc = product(x, codes.dense(), bias).float()
        self.x, self.w, self.bias = x.to(device), codes.pack(device), bias.to(device)

    def run(self, function, operands=(), **options):
        return pm.linear(self.x, self.w, self.bias, epilogue=function, operands=operands, **options)

    def expected(self, function, operands=()):
        return as_tuple(function(self.acc.clone(), *map(promoted, operands)))

    def check(self, function, operands=(), tolerance=1e-5, **options):
        """Returns the results. With a tolerance of 0, they must be the very same numbers."""
        results = self.run(function, operands, **{"out_dtype": torch.float32, **options})
        assert_same(results, self.expected(function, operands), tolerance)
        return results


def assert_same(results, expected, tolerance=0.0):
    """A result that is narrower than float32 must be rounded, once, from the expected value."""
    for y, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert wanted.dtype in (y.dtype, torch.float32)
        rounded = y.is_floating_point() and y.dtype != torch.float32 and tolerance
        torch.testing.assert_close(
            y.cpu().double(),
            wanted.cpu().to(y.dtype).double(),
            rtol=torch.finfo(y.dtype).eps if rounded else tolerance,
            atol=tolerance,
            equal_nan=True,
        )


def as_tuple(results):
    return (results,) if isinstance(results, Tensor) else tuple(results)


def promoted(operand):
    tensor = torch.as_tensor(operand).cpu()
    is_number = not isinstance(operand, Tensor | bool)
    return tensor.float() if is_number or tensor.is_floating_point() else tensor


def eighths(*shape, device, dtype=DTYPE, seed=3):
    """An operand whose sums and products with `acc` are exact."""
    return (small_integers(*shape, dtype=torch.float32, seed=seed) / 8).to(dtype).to(device)


def residual_and_squares(acc, residual):
    hidden = acc + residual
    return hidden, hidden.square().sum(-1)


def quantized_groups(values, size):
    groups = values.unflatten(-1, (-1, size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
    return (groups / scales).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


def fused_types(*call):
    """What the kernel is compiled for. Takes x, w, bias, epilogue, operands and out_dtype."""
    return request_of(NAMED["sm_90"], *call).types

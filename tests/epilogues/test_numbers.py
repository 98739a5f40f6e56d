"""Each function and conversion, over the whole range of its input."""

import pytest
import torch
from torch.nn import functional

import packmul as pm
from tests.epilogues.checking import Problem, assert_same, one_architecture

SPECIAL = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40, -1e-40, 5e37, -3e38, 1.0, -1.0, 0.5]


def evaluate(target, function, *operands):
    """`function(*operands)` inside a kernel, with one channel for each element."""
    problem = Problem(target.device, 1, len(operands[0]))

    def epilogue(acc, first, *rest):
        return function(torch.where(acc == acc, first, acc), *rest)

    options = {"config": "mma tokens=8 channels=128 strips=2"} if target.gpu else {}
    operands = [operand.to(target.device) for operand in operands]
    results = problem.run(epilogue, operands, out_dtype=torch.float32, **options)
    return [y[0].cpu() for y in results]


@one_architecture
def test_functions(target):
    def functions(x):
        common = x.exp(), x.log(), x.sqrt(), x.rsqrt(), x.tanh(), x.sigmoid(), x.erf(), x.exp2()
        powers = x.abs() ** 1.5, x**-2, 2**x, x.log2(), x.reciprocal()
        return *common, *powers, functional.silu(x), functional.hardswish(x)

    x = torch.cat([torch.linspace(-80, 80, 101), torch.linspace(-3, 3, 143), torch.tensor(SPECIAL)])
    for y, wanted in zip(evaluate(target, functions, x), functions(x.double()), strict=True):
        torch.testing.assert_close(y, wanted.float(), rtol=1e-5, atol=1e-37, equal_nan=True)


@one_architecture
def test_gelu(target):
    def both(x):
        return functional.gelu(x), functional.gelu(x, approximate="tanh")

    x = torch.cat([torch.linspace(-9, 9, 124), torch.tensor([1e30, -1e30, 1e-30, torch.nan])])
    for y, wanted in zip(evaluate(target, both, x), both(x.double()), strict=True):
        torch.testing.assert_close(y, wanted.float(), rtol=1e-6, atol=1e-6, equal_nan=True)


@one_architecture
def test_nan_and_infinity(target):
    def functions(a, b):
        extremes = a.maximum(b), a.minimum(b), a.relu(), a.clamp(-1, 1), a.where(a < b, b)
        return *extremes, a + b, a * b, a / b, a != b, a >= b, a.isnan(), a.ceil(), a.trunc()

    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T.contiguous()
    assert_same(evaluate(target, functions, a, b), functions(a, b))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_rounding_to_every_fp8_code(target, dtype):
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    finite = values[values.isfinite()]
    ties = (finite + torch.cat([finite[1:], 2 * finite[-1:] - finite[-2:-1]])) / 2
    x = torch.cat([finite, -ties, ties.nextafter(ties * 0), ties[:-1].nextafter(ties[1:])])
    codes, widened = evaluate(target, lambda x: (x.to(dtype), x.to(dtype).float()), x)
    assert torch.equal(codes.view(torch.uint8), x.to(dtype).view(torch.uint8))
    assert torch.equal(widened, x.to(dtype).float())


def test_fp8_beyond_its_range(kernel_target):
    def casts(x):
        return x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2)

    x = torch.tensor([1e6, -torch.inf, torch.nan, -1e-9])
    saturated, overflowed = (y.float() for y in evaluate(kernel_target, casts, x))
    assert_same(saturated, torch.tensor([448, -448, torch.nan, 0]))
    assert_same(overflowed, torch.tensor([torch.inf, -torch.inf, torch.nan, 0]))


@one_architecture
def test_every_code_of_a_one_byte_operand(target):
    def function(x, *operands):
        integers = x.clamp(-128, 127).to(torch.int8), x.abs().round().to(torch.uint8)
        return *integers, *(operand * (x * 0 + 1) for operand in operands)

    codes = torch.arange(256, dtype=torch.uint8)
    dtypes = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8
    x, operands = torch.linspace(-200, 200, 256), [*map(codes.view, dtypes), codes % 3 == 0]
    expected = function(x, *(operand.float() for operand in operands))
    assert_same(evaluate(target, function, x, *operands), expected)


@one_architecture
def test_arithmetic_after_a_cast_rounds_as_torch_does(target):
    def function(x):
        return [(x.bfloat16() * 3 + x.bfloat16()).float(), x.half() / 4 - x.half().abs()]

    x = torch.linspace(-5, 5, 128)
    assert_same(evaluate(target, function, x), function(x))


@one_architecture
def test_nan_stays_in_its_token(target):
    def function(acc):
        groups = acc.view(-1, 2, 16)
        return groups / groups.abs().amax(-1, keepdim=True), acc.amax(-1), acc.amin(0)

    problem = Problem(target.device, 4, 32)
    problem.x[2], problem.acc[2] = torch.nan, torch.nan
    problem.check(function, tolerance=0)


@pytest.mark.parametrize("gate", [pm.swiglu, pm.geglu, pm.clamped_swiglu])
@one_architecture
def test_gates(target, gate):
    problem = Problem(target.device, 3, 36, dtype=torch.float16)
    g, u = problem.acc.double()[:, 0::2], problem.acc.double()[:, 1::2]
    assert min(g.max(), -u.min()) > 7
    if gate is pm.clamped_swiglu:
        g, u = g.clamp(max=7), u.clamp(-7, 7) + 1
    weights = {
        pm.swiglu: 1 / (1 + (-g).exp()),
        pm.geglu: torch.special.ndtr(g),
        pm.clamped_swiglu: 1 / (1 + (-1.702 * g).exp()),
    }
    assert_same(problem.run(gate), (g * weights[gate] * u).float(), 1e-5)

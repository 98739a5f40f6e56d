"""Shapes, strides and types of operands and outputs."""

import pytest
import torch
from torch.nn.functional import hardtanh, relu6

import packmul as pm
from packmul.models.sites import resized_operands
from tests.epilogues.checking import (
    Problem,
    assert_same,
    eighths,
    fused_types,
    one_architecture,
    residual_and_squares,
)

N = 32


@pytest.fixture
def gpu(simulate):
    """One kernel is enough for what is decided on the host."""
    return simulate("sm_80")


def test_changing_a_value_compiles_nothing(gpu):
    def function(acc, gain, residual, limit):
        return (acc * gain + residual).clamp(0, limit)

    problem = Problem(gpu.device, 3, N)
    for seed, gain in enumerate([0.5, -2, 1e30]):
        problem.check(function, (gain, eighths(3, N, device="cpu", seed=seed), 3.0 + seed), 0)
    assert len({launch.binary.cubin for launch in gpu.gpu.launches}) == 1


@one_architecture
def test_strided_operands(target):
    def function(acc, sliced, shifted, transposed, expanded):
        return acc + sliced, acc * shifted, acc - transposed, acc * expanded

    wide, tall = (eighths(*shape, device=target.device) for shape in [(5, 2 * N), (N, 5)])
    operands = wide[:, N:], wide[:, 1 : N + 1], tall.T, wide[0, ::2].expand(5, N)
    Problem(target.device, 5, N).check(function, operands, 0)


@one_architecture
def test_heads(target):
    def function(acc, gain, scales, flat):
        heads = acc.view(acc.shape[0], 4, 6) * gain + scales[..., None]
        total = heads + flat.view(4, -1, 6).transpose(0, 1)
        return heads.transpose(0, 1), total.transpose(0, 1).contiguous(), total.sum((1, 2))

    operands = [eighths(*shape, device=target.device) for shape in [(6,), (5, 4), (5 * 24,)]]
    _, contiguous, _ = Problem(target.device, 5, 24).check(function, operands, 0)
    assert contiguous.is_contiguous()


@one_architecture
def test_other_spellings(target):
    def function(acc, both, scales):
        shift, gain = both.chunk(2, -1)
        even, odd = torch.addcmul(shift, acc, gain, value=2).unflatten(-1, (-1, 2)).unbind(-1)
        spread = acc.view(-1, 4, 8).amax(-1) * scales
        return (
            relu6(even) * ((odd > 0) ^ (even > 1)),
            hardtanh(acc[:, 3::4]) / acc.shape[0],
            acc * spread.repeat_interleave(8, -1) - scales.repeat_interleave(8),
            torch.maximum(acc, torch.zeros_like(acc)) * torch.tensor(2.0),
        )

    operands = [eighths(*shape, device=target.device) for shape in [(5, 2 * N), (4,)]]
    Problem(target.device, 5, N).check(function, operands, 0)


@pytest.mark.parametrize("m", [1, N // 2, N])
def test_a_token_count_that_equals_another_size(gpu, m):
    def function(acc, by_token, by_channel, by_pair, transposed):
        return (acc * by_token.view(-1, 1) + by_channel + transposed.T)[:, ::2] * by_pair

    shapes = [(m,), (N,), (N // 2,), (N, m)]
    operands = [eighths(*shape, device="cpu", seed=i) for i, shape in enumerate(shapes)]
    Problem(gpu.device, m, N).check(function, operands, 0)


@pytest.mark.parametrize("lead", [(), (2, 3), (1, 1), (2, 0)])
@one_architecture
def test_leading_dimensions(target, lead):
    problem, m = Problem(target.device, 6, N), torch.Size(lead).numel()
    residual = eighths(6, N, device=target.device)
    hidden, squares = pm.linear(
        problem.x[:m].view(*lead, 128),
        problem.w,
        problem.bias,
        epilogue=residual_and_squares,
        operands=(residual[:m].view(*lead, N),),
    )
    expected = problem.expected(residual_and_squares, [residual])
    assert (hidden.dtype, squares.dtype) == (torch.bfloat16, torch.float32)
    assert_same((hidden, squares), (expected[0][:m].view(*lead, N), expected[1][:m].view(lead)))


@one_architecture
def test_operands_broadcast_over_a_batch(target):
    def function(acc, by_batch, by_position, by_token):
        return (acc * by_batch + by_position) * by_token[..., None]

    problem = Problem(target.device, 6, N)
    operands = [eighths(*shape, device=target.device) for shape in [(2, 1, N), (3, N), (2, 3)]]
    x = problem.x.view(2, 3, -1)
    y = pm.linear(x, problem.w, problem.bias, epilogue=function, operands=operands)
    assert_same(y, function(problem.acc.view(2, 3, N), *(each.cpu() for each in operands)))


@one_architecture
def test_the_dtypes_of_outputs(target):
    def function(acc):
        return acc, acc.half(), acc > 0, acc.amax(-1), acc.view(-1, 2, N // 2).amax(-1)

    problem = Problem(target.device, 3, N)
    results = problem.check(function, tolerance=0, out_dtype=None)
    narrow = [torch.bfloat16, torch.float16, torch.bool]
    assert [y.dtype for y in results] == [*narrow, torch.float32, torch.float32]


@pytest.mark.parametrize("n", [1, 2, 3])
def test_very_few_channels(gpu, n):
    def function(acc, gain):
        return acc * gain, acc.sum(-1), acc.sum(0), acc.amin()

    problem = Problem(gpu.device, 3, n)
    _, *totals = problem.check(function, [eighths(n, device="cpu")], 0, out_dtype=None)
    assert {y.dtype for y in totals} == {torch.float32}


@one_architecture
def test_what_follows_a_reduction(target):
    def function(acc, running, gain):
        squares = acc.square().mean(-1, keepdim=True)
        return (squares + 1e-5).rsqrt(), running.maximum(acc.amax(1).amax()), acc.mean(0) * gain

    operands = [eighths(*shape, device=target.device) for shape in [(), (N,)]]
    Problem(target.device, 3, N).check(function, operands)


@one_architecture
def test_a_short_row_is_a_group(target):
    Problem(target.device, 3, N).check(lambda acc: acc / acc.abs().amax(-1, True), tolerance=0)


@pytest.mark.parametrize("where", ["fresh", "residual", "shifted", "strided"])
@one_architecture
def test_out(target, where):
    problem = Problem(target.device, 20, N)
    frame = eighths(22, N, device=target.device)
    residual, before = frame[1:-1], frame.clone()
    (expected,) = problem.expected(torch.add, [residual])
    out = {
        "fresh": torch.full_like(residual, torch.nan),
        "residual": residual,
        "shifted": frame[2:],
        "strided": torch.empty_like(frame).T.contiguous().T[2:],
    }[where]
    version = out._version
    assert problem.run(torch.add, [residual], out=out) is out
    assert_same(out, expected)
    assert out._version > version
    assert torch.equal(frame[0], before[0])


@one_architecture
def test_in_place_operations_leave_the_operands_alone(target):
    def function(acc, residual):
        acc += residual
        return acc.mul_(2).relu_()

    residual = eighths(3, N, device=target.device, dtype=torch.float32)
    before = residual.clone()
    Problem(target.device, 3, N).check(function, [residual], 0)
    assert torch.equal(residual, before)


def test_resized_operands_give_the_same_kernel():
    def function(acc, residual, gain, scale, shift):
        return acc * gain * scale[:, None] + residual + shift

    problem = Problem(torch.device("cpu"), 6, N)
    operands = [*(eighths(*shape, device="cpu") for shape in [(2, 3, N), (N,), (2, 3)]), 0.5]
    types = fused_types(problem.x.view(2, 3, -1), problem.w, None, function, operands)
    for m in (1, 5):
        resized = resized_operands(problem.w, function, operands, m, "cpu")
        assert [each.shape for each in resized[:3]] == [(m, N), (N,), (m,)]
        again = fused_types(problem.x[:m], problem.w, None, function, resized)
        assert m == 1 or again == types

"""What a decoder layer asks of epilogues: RoPE, norms of heads, and a norm across two matmuls."""

import pytest
import torch
from torch.nn.functional import rms_norm

import packmul as pm
from packmul.kernels import Config
from tests.epilogues.checking import Problem, eighths, one_architecture
from tests.epilogues.test_pipelines import skip_unless_possible


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def norm_and_rope(acc, gain, cos, sin):
    heads = rms_norm(acc.unflatten(-1, (-1, len(gain))), gain.shape, gain, 1e-6)
    return (heads * cos[:, None] + rotate_half(heads) * sin[:, None]).flatten(-2)


def other_ropes(acc, cos, sin):
    """gpt-oss's by halves, GPT-J's by pairs, and one on half of each head."""
    heads, cos, sin = acc.unflatten(-1, (-1, 16)), cos[:, None], sin[:, None]
    a, b = heads[..., :8], heads[..., 8:]
    even, odd = heads[..., 0::2], heads[..., 1::2]
    return (
        torch.cat([a * cos - b * sin, b * cos + a * sin], -1),
        torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(1),
        torch.cat([a * cos + rotate_half(a) * sin, b], -1),
    )


def small_parts(acc):
    """All of it lies within a thread's vector, or in those of a few neighbours."""
    fours = acc.unflatten(-1, (-1, 4))
    sums = acc.unflatten(-1, (-1, 8)).sum(-1)
    return (
        rotate_half(fours),
        torch.stack(fours.unbind(-1)[::-1], -1),
        torch.cat([acc[..., 1::2], acc[..., 0::2]], -1),
        sums.unflatten(-1, (-1, 2)).sum(-1),
        fours.amin(-1),
    )


def with_rows(acc, squares, others):
    y = acc * squares.sum(-1, keepdim=True) + others.amax(0)[:, None]
    return y, y.unflatten(-1, (-1, 16)).sum(-1), y.sum(-1) * squares.amin(-1)


@one_architecture
def test_a_norm_and_rope_on_each_head(target):
    operands = [
        eighths(*x, device=target.device, seed=i) for i, x in enumerate([[128], [3, 128], [3, 128]])
    ]
    Problem(target.device, 3, 256).check(norm_and_rope, operands)


@one_architecture
def test_other_forms_of_rope(target):
    operands = [eighths(3, 8, device=target.device, seed=seed) for seed in (3, 4)]
    Problem(target.device, 3, 80).check(other_ropes, operands, 0)


@one_architecture
def test_small_parts(target):
    Problem(target.device, 3, 80).check(small_parts, (), 0)


@pytest.mark.parametrize(
    ("target", "text"),
    [
        pytest.param(
            "sim-sm80", "mma tokens=32 channels=32 parts=2 persistent", marks=pytest.mark.sim
        ),
        pytest.param("sim-sm90", "wgmma tokens=48 channels=64 split=2", marks=pytest.mark.sim),
        pytest.param(
            "sim-sm100", "tcgen05 tokens=16 channels=128 strips=2 persistent", marks=pytest.mark.sim
        ),
        pytest.param("gpu", "mma tokens=32 channels=64 persistent", marks=pytest.mark.gpu),
        pytest.param("gpu", "wgmma tokens=48 channels=64 split=2", marks=pytest.mark.gpu),
    ],
    indirect=["target"],
)
def test_rows_of_operands(target, text):
    skip_unless_possible(config := Config.parse(text), target.hardware)
    m = config.tokens + 3
    operands = [eighths(*shape, device=target.device) for shape in [(m, 70), (5, m)]]
    Problem(target.device, m, 48, k=256).check(with_rows, operands, config=text)


@one_architecture
def test_an_operand_whose_rows_are_reduced_can_take_the_result(target):
    def centred(acc, rows):
        return acc + rows - rows.amax(-1, keepdim=True)

    problem, rows = Problem(target.device, 2, 192), eighths(2, 192, device=target.device)
    (wanted,) = problem.expected(centred, [rows])
    assert problem.run(centred, [rows], out=rows).cpu().equal(wanted.bfloat16())


def _halves(acc):
    return acc.unflatten(-1, (-1, 16)).chunk(2, -1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda acc, r: _halves(acc)[0] * 2, "only a part of each head"),
        (lambda acc, r: _halves(acc)[1].sum(-1), "only a part of each head"),
        (lambda acc, r: torch.cat([acc, acc], -1), "no more than N channels"),
        (lambda acc, r: torch.cat([acc[..., 0::2], acc], -1), "differ in size"),
        (lambda acc, r: acc.unflatten(-1, (2, 48))[:, 0], "half of each head"),
        (lambda acc, r: acc * r.square().sum(-1, keepdim=True), "each token's row"),
        (lambda acc, r: acc * r.sum(0), "each token's row"),
        (lambda acc, r: acc * r.sum(), "each token's row"),
    ],
)
def test_refusals(function, message):
    problem = Problem("cpu", 3, 96)
    with pytest.raises(NotImplementedError, match=message):
        pm.linear(problem.x, problem.w, epilogue=function, operands=[eighths(3, 96, device="cpu")])

"""The weighted search and error feedback, on one matrix."""

import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS
from packmul.formats.moments import Moments, Tokens
from packmul.models.conversion.recipe import Recipe
from packmul.weight.create import Measured
from tests.checkpoints.folders import normal
from tests.weight.variants import CODEBOOK

# No kernel takes part, so a simulated GPU would only repeat the CPU.
on_cpu_and_gpu = pytest.mark.parametrize(
    "target", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)

K = 200  # so that the last group and the last block are short
DENSE = normal(24, K, seed=1)
MIXING = normal(K, K, seed=2) * torch.logspace(0, -2, K)[:, None] * normal(K, seed=3).exp()
X, OTHER_X = normal(1024, K, seed=4) @ MIXING, normal(1024, K, seed=5) @ MIXING

RECIPES = [
    *({"format": name} for name in FORMATS),
    {"format": CODEBOOK},
    {"format": "int4", "group_size": None},
    {"format": "int4", "group_size": (16, 32)},
    {"format": "fp8", "group_size": "tensor"},
    {"format": "int4", "scale_dtype": torch.float8_e4m3fn},
    *({"format": "int3", "symmetric": False, "zero_kind": k} for k in ("integer", "float")),
    {"format": "int4", "group_size": 32, "symmetric": False, "zero_kind": "offset"},
    {"format": "int4", "group_size": 32, "scale_dtype": torch.int8},
]


def calibrated(dense, *tokens, format="int4", **options):
    measured = Measured(Moments.of(tokens))
    return Recipe(format, **options).quantize_matrix("w", dense, measured)


def error(w, x=OTHER_X, dense=DENSE, dense_x=OTHER_X):
    found = x.double() @ w.dequantize(torch.float64).cpu().T
    return (found - dense_x.double() @ dense.double().T).square().sum()


@on_cpu_and_gpu
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: str([*recipe.values()])[:50])
def test_every_format_loses_less_on_other_tokens(target, recipe):
    dense = DENSE.bfloat16().to(target.device)
    w, plain = (
        calibrated(dense, Tokens(X.to(target.device)), **recipe),
        pm.quantize(dense, **recipe),
    )
    assert w._layout.scheme == plain._layout.scheme
    assert error(w, dense=dense.cpu()) < 0.6 * error(plain, dense=dense.cpu())


def test_it_beats_a_plain_gptq_on_the_same_grids():
    """The reference updates the remaining columns from the inverse of H, as the paper does."""
    w = calibrated(DENSE, Tokens(X), group_size=None)
    scales, hessian = w.unpack()["scales"][:, 0].double(), X.double().T @ X.double()
    order = hessian.diagonal().argsort(descending=True)
    hessian = hessian[order][:, order]
    hessian += torch.eye(K) * hessian.diagonal().median() * 0.3
    hessian.diagonal().mul_(1.05)
    inverse, rest = torch.linalg.cholesky(hessian.inverse(), upper=True), DENSE.double()[:, order]
    for j in range(K):
        miss = rest[:, j] - (rest[:, j] / scales).round().clamp(-8, 7) * scales
        rest[:, j:] -= miss[:, None] * inverse[j, j:] / inverse[j, j]
    theirs = (OTHER_X.double() @ (rest[:, order.argsort()] - DENSE).T).square().sum()
    assert error(w) < theirs


def test_a_drift_in_the_inputs_is_made_up_for_and_noise_is_not():
    bend = torch.eye(K) * (1 + 0.2 * normal(K, seed=6).tanh())
    errors = [
        error(calibrated(DENSE, Tokens(X @ bend, dense_x), format="int8"), OTHER_X @ bend)
        for dense_x in (X, None)
    ]
    assert errors[0] < errors[1] / 10
    noise = normal(1024, K, seed=7) * X.std(0) / 10
    change = Moments.of([Tokens(X, X + noise)]).corrected(DENSE) - DENSE
    fitted = torch.linalg.lstsq(X, noise @ DENSE.T).solution.T
    assert (X @ change.T).norm() < (X @ fitted.T).norm() / 3


@pytest.mark.parametrize("count", [1, 5, K])
def test_few_tokens_do_little_harm_to_unrelated_ones(count):
    w, unrelated = calibrated(DENSE, Tokens(normal(count, K, seed=8))), torch.eye(K)
    plain = pm.quantize(DENSE, "int4")
    assert error(w, unrelated, DENSE, unrelated) < 1.3 * error(plain, unrelated, DENSE, unrelated)


def test_a_loud_token_does_not_drown_the_others():
    loud = torch.cat([1e4 * normal(2, K, seed=9), X])
    assert error(calibrated(DENSE, Tokens(loud))) < 1.2 * error(calibrated(DENSE, Tokens(X)))


def test_inputs_that_say_nothing_give_the_plain_search():
    plain = pm.quantize(DENSE, "int4").dequantize()
    for tokens in ([], [Tokens(X[:0])], [Tokens(0 * X, X)], [Tokens(X, X, torch.zeros(len(X)))]):
        assert calibrated(DENSE, *tokens).dequantize().equal(plain)


def test_dead_columns_and_empty_groups_stay_sound():
    dense, alive = DENSE * (torch.arange(K) >= 128), torch.arange(K) % 4 == 0
    values = calibrated(dense, Tokens(X * alive, X * alive)).dequantize()
    assert not values[:, :128].any()
    assert (values - dense).norm() < 0.3 * dense.norm()


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_the_units_of_weights_and_inputs_do_not_matter(size):
    usual = calibrated(DENSE, Tokens(X, X * 1.125)).dequantize()
    assert (
        calibrated(DENSE * size, Tokens(X / size, X * 1.125 / size))
        .dequantize()
        .equal(usual * size)
    )

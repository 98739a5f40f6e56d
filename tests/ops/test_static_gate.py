"""A gate that rounds for a static FP8 scale changes no bit, and saves the quantizer's launch."""

from unittest import mock

import pytest
import torch

import packmul as pm
from packmul.models.gating import tanh_geglu
from packmul.ops import mlp, prepared
from tests.models.test_fused_step import launches, one_architecture
from tests.ops.test_mlp import assert_same, two_calls
from tests.reference import normal

BF16, F16 = torch.bfloat16, torch.float16


def static(*shape, scale, dtype=BF16, activations="fp8"):
    values = normal(*shape, dtype=dtype, seed=sum(shape)) / 8
    return pm.quantize(
        values, "int4", group_size=None, activations=activations, activation_scale=scale
    )


@pytest.mark.parametrize(
    ("kernel_target", "dtype", "gate"),
    [
        pytest.param(
            place, dtype, gate, marks=pytest.mark.sim if "sim" in place else pytest.mark.gpu
        )
        for places, dtype, gate in [
            (("sim-sm90", "gpu"), F16, pm.swiglu),
            (("sim-sm80", "gpu-sm80"), BF16, tanh_geglu),
        ]
        for place in places
    ],
    indirect=["kernel_target"],
)
def test_an_mlp(kernel_target, dtype, gate):
    device, x = kernel_target.device, normal(19, 128, dtype=dtype)
    x[1], x[2, 5], x[3, 7], x[4] = (
        0,
        3e4,
        torch.nan,
        x[4] / 30,
    )  # in float16, row 2's gates overflow
    gate_up = pm.quantize(normal(288, 128, dtype=dtype, seed=1) / 8, "int4").to(device)
    down = static(24, 144, scale=0.0071, dtype=dtype).to(device)
    weights = gate_up, None, down, normal(24, dtype=dtype).to(device)
    assert mlp.hands_over(gate_up, down)
    y = mlp.mlp(x.to(device), *weights, gate, False)
    if kernel_target.simulated:
        assert launches(kernel_target.gpu).total() == 2
    assert y.isfinite().all(1).tolist() == [row != 3 for row in range(19)]
    assert_same(y, two_calls(x.to(device), *weights, gate))


@one_architecture
def test_experts(kernel_target):
    x, ids = normal(3, 128, dtype=BF16), torch.tensor([[0, 1], [1, -1], [1, 0]])
    x[2, 3] = torch.nan
    weights = static(2, 64, 128, scale=0.02), static(2, 16, 32, scale=0.003)
    inputs = [each.to(kernel_target.device) for each in (x, *weights, ids, torch.full((3, 2), 0.5))]
    y = pm.moe(*inputs)
    prepared.forget()
    with mock.patch.object(mlp, "_has_static_fp8", return_value=False):
        expected = pm.moe(*inputs)
    prepared.forget()
    assert y.isfinite().all(1).tolist() == [True, True, False]
    assert_same(y, expected)
    if kernel_target.simulated:
        assert launches(kernel_target.gpu)["quantize"] == 1 + 2


@pytest.mark.parametrize(("k", "activations"), [(128, "int8"), (120, "fp8")])
def test_int8_and_ragged_rows_keep_the_quantizer(simulate, k, activations):
    simulate("sm_90")
    gate_up, down = static(2 * k, 128, scale=0.1), static(16, k, scale=0.1, activations=activations)
    assert not mlp.hands_over(gate_up, down)

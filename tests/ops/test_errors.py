"""Bad input raises before anything is launched, and says what would be right."""

import pytest
import torch

import packmul as pm
from tests.reference import random_codes


def half(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.float16, **options})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": half(2, 127)}, ValueError, r"x has shape \[2, 127\].*\[\.\.\., 128\]"),
        ({"x": half()}, ValueError, r"x has shape \[\]"),
        ({"x": half(2, 128, dtype=torch.float32)}, TypeError, "x.dtype is torch.float32"),
        ({"x": half(2, 128, dtype=torch.int8)}, TypeError, "x.dtype is torch.int8"),
        ({"x": half(2, 128, device="meta")}, ValueError, "x is on meta"),
        ({"x": [1.0] * 128}, TypeError, "x is"),
        ({"w": half(16, 128)}, TypeError, "w is"),
        ({"bias": half(15)}, ValueError, r"bias has shape \[15\]"),
        ({"bias": half(16, dtype=torch.int32)}, TypeError, "bias.dtype"),
        ({"bias": half(16, device="meta")}, ValueError, "bias is on meta"),
        ({"out": half(2, 15)}, ValueError, r"out has shape \[2, 15\]"),
        ({"out": half(2, 16, dtype=torch.bfloat16)}, TypeError, "out.dtype"),
        ({"out": half(16).expand(2, 16)}, ValueError, "must not overlap"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant is 1"),
        ({"config": 3}, TypeError, "config is 3"),
        ({"config": ""}, ValueError, "must name a pipeline and a tile"),
        ({"config": "mma tokens=8 channels=64 fast"}, ValueError, "'fast' is none of"),
        ({"config": "mma tokens=0 channels=64"}, ValueError, "'tokens=0' is none of"),
        ({"config": "tcgen tokens=8 channels=64"}, ValueError, "pipeline must be one of"),
        ({"config": "mma tokens=5 channels=64"}, ValueError, "multiple of 8"),
        ({"config": "mma tokens=8 channels=9984"}, ValueError, "cannot run here"),
        ({"config": "wgmma tokens=256 channels=256"}, ValueError, "cannot run here"),
        ({"config": "mma tokens=8 channels=64 split=2"}, ValueError, "K has only 1"),
    ],
)
def test_bad_arguments(simulate, arguments, error, message):
    gpu = simulate("sm_90").gpu
    good = {"x": half(2, 128), "w": random_codes(16, 128, torch.float16).pack("cpu")}
    with pytest.raises(error, match=message):
        pm.linear(**good | arguments)
    assert not gpu.launches


def test_wgmma_is_refused_on_other_cards(simulate):
    simulate("sm_80")
    w = random_codes(16, 128, torch.float16).pack("cpu")
    with pytest.raises(ValueError, match="wgmma needs sm_90, and this is sm_80"):
        pm.linear(half(2, 128), w, config="wgmma tokens=8 channels=64")


def test_x_must_be_on_the_weights_device(cuda):
    w = random_codes(16, 128, torch.float16).pack(cuda)
    with pytest.raises(ValueError, match="x is on cpu; it must be on the weight's device, cuda"):
        pm.linear(half(2, 128), w)

"""`explain` tells what runs."""

import pytest
import torch

import packmul as pm
from packmul import hardware
from tests.reference import normal, random_codes

DTYPE = torch.bfloat16


def problem(m=3, dtype=DTYPE):
    return normal(m, 512, dtype=dtype), random_codes(96, 512, DTYPE).pack("cpu")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("options", [{}, {"epilogue": pm.swiglu}, {"batch_invariant": True}])
def test_it_shows_the_kernel_that_is_launched(simulate, arch, options):
    gpu = simulate(arch).gpu
    x, w = problem()
    explanation = pm.explain(x, w, **options)
    assert not gpu.launches
    pm.linear(x, w, **options)
    pm.linear(x, w, config=explanation.config, **options)
    assert [launch.binary.ptx for launch in gpu.launches] == [explanation.ptx] * 2
    assert f"{gpu.launches[0].shape.blocks} CTAs" in explanation


def test_it_needs_no_gpu():
    explanation = pm.explain(*problem(dtype=torch.float32))
    assert explanation.startswith("On the CPU this runs with weights decoded")
    for part in ("sm_90", "Runners-up", "Registers", "Shared memory", "limit", "struct Decoder"):
        assert part in explanation
    assert "__global__ void" in explanation.source
    assert "mma.sync" in pm.explain(*problem(), arch="sm_86").ptx


def test_it_shows_an_epilogues_graph():
    x, w = problem()
    text = pm.explain(x, w, epilogue=lambda acc, r: r + acc.tanh(), operands=(torch.ones(3, 96),))
    assert "tanh" in text.summary


def test_it_tells_when_scales_force_a_slower_kernel():
    codes = random_codes(16, 256, DTYPE)
    codes.scales[0] = torch.tensor([1e-20, 1e20])
    assert "scale_sums" in pm.explain(normal(1, 256, dtype=DTYPE), codes.pack("cpu")).config


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"arch": "sm_75"}, ValueError, "arch is 'sm_75'; it must be one of sm_80"),
        ({"x": torch.zeros(2, 5)}, ValueError, r"x has shape \[2, 5\]"),
        ({"w": torch.zeros(96, 512)}, TypeError, "w is"),
        ({"config": "wgmma tokens=8"}, ValueError, "must name a pipeline and a tile"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        pm.explain(**dict(zip("xw", problem(), strict=True)) | arguments)


def test_it_follows_linear_in_odd_cases(simulate):
    gpu = simulate("sm_90").gpu
    x, w = problem()
    assert pm.explain(x.T.contiguous().T, w).startswith("x is first copied")
    with torch.autocast("cpu", torch.bfloat16):
        assert pm.explain(x.float(), w).config == pm.explain(x, w).config
    with pytest.raises(ValueError, match="batch_invariant is True"):
        pm.explain(x, w, epilogue=lambda acc: acc.sum(0), batch_invariant=True)
    explanation = pm.explain(x.requires_grad_(), w, epilogue=lambda acc: acc.tanh())
    pm.linear(x, w, epilogue=lambda acc: acc.tanh())
    assert "the epilogue runs in torch" in explanation
    assert gpu.launches[-1].binary.ptx == explanation.ptx


@pytest.mark.parametrize(
    ("arch", "dtype", "gate"),
    [("sm_90", DTYPE, pm.swiglu), ("sm_80", torch.float16, pm.clamped_swiglu)],
)
def test_a_built_in_gate_stays_fused_in_training(simulate, arch, dtype, gate):
    gpu = simulate(arch).gpu
    x, w = problem(dtype=dtype)
    inference = pm.explain(x, w, epilogue=gate)
    explanation = pm.explain(x.requires_grad_(), w, epilogue=gate)
    pm.linear(x, w, epilogue=gate)
    assert "also stores the sums" in explanation.summary
    assert "the fastest by estimate" in explanation.summary
    assert explanation.config == inference.config
    assert [launch.binary.ptx for launch in gpu.launches] == [explanation.ptx]


@pytest.mark.parametrize(("group_size", "spread"), [((128, 128), 1), (128, 1), ((128, 128), 0)])
def test_a_weight_on_the_cpu_is_explained_as_it_would_be_packed(simulate, group_size, spread):
    options = {"group_size": group_size, "activations": "fp8", "activation_scale": "group"}
    x, dense = normal(3, 256, dtype=DTYPE), spread * normal(132, 256, dtype=DTYPE)
    foreseen = pm.explain(x, pm.quantize(dense, "fp8", **options))
    simulate(hardware.named("sm_90"))
    assert foreseen.source == pm.explain(x, pm.quantize(dense, "fp8", **options)).source
    assert ("in blocks" in foreseen.summary) == (group_size != 128 and spread == 1)


def test_it_knows_which_rows_tma_can_store(simulate):
    gpu, text = simulate("sm_90").gpu, "wgmma tokens=8 channels=64 persistent"
    x, w = normal(3, 128, dtype=DTYPE), random_codes(12, 128, DTYPE).pack("cpu")
    pm.linear(x, w, config=text)
    assert gpu.launches[0].binary.ptx == pm.explain(x, w, config=text).ptx

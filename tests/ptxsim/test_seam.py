"""The product's kernels, reached through `pm.linear` on a simulated GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import packmul as pm
import ptxsim


def problem(m, n, k):
    generator = torch.Generator().manual_seed(0)
    w = pm.quantize(torch.randn(n, k, generator=generator).half(), "int4", group_size=128)
    return torch.randn(m, k, generator=generator).half(), w


def assert_product(y, x, w):
    expected = x.double() @ w.dequantize(torch.float64).T
    torch.testing.assert_close(y.double(), expected, rtol=2e-3, atol=0.05)


@pytest.mark.parametrize(
    ("arch", "config", "m"),
    [
        ("sm_80", "mma tokens=8 channels=64 parts=2 scale_sums", 5),
        ("sm_80", "mma tokens=32 channels=64 persistent", 40),
        ("sm_86", "mma tokens=16 channels=32", 16),
        ("sm_90", "mma tokens=8 channels=64 parts=2 split=2 scale_sums", 5),
        ("sm_90", "wgmma tokens=16 channels=64 parts=2 split=2", 13),
        ("sm_90", "wgmma tokens=128 channels=128 persistent", 150),
        ("sm_100", "mma tokens=16 channels=32", 16),
        ("sm_120", "mma tokens=16 channels=32 split=2", 16),
    ],
)
def test_each_pipeline_runs(simulate, arch, config, m):
    gpu = simulate(arch, sms=2).gpu
    x, w = problem(m, 136, 584)
    assert_product(pm.linear(x, w, config=config), x, w)
    assert len(gpu.launches) == 1


def test_a_kernel_target_launches_kernels(kernel_target):
    x, w = problem(3, 48, 256)
    y = pm.linear(x.to(kernel_target.device), w.to(kernel_target.device))
    assert_product(y.cpu(), x, w)
    assert not kernel_target.simulated or len(kernel_target.gpu.launches) == 1


@pytest.mark.parametrize("config", ["mma tokens=8 channels=32", "wgmma tokens=8 channels=64"])
def test_views_with_gaps_are_mapped(simulate, config):
    simulate("sm_90")
    x, w = problem(5, 64, 128)
    wide = torch.zeros(5, 256, dtype=torch.half)
    wide[:, 64:192] = x
    out = torch.zeros(5, 96, dtype=torch.half)[:, 16:80]
    assert_product(pm.linear(wide[:, 64:192], w, out=out, config=config), x, w)


def test_addresses_are_seen_inside_an_operator_and_in_a_thread(simulate):
    gpu = simulate("sm_90").gpu
    x, w = problem(2, 32, 128)
    assert_product(pm.linear(x.clone().requires_grad_(), w), x, w)
    with ThreadPoolExecutor(1) as pool:
        assert_product(pool.submit(pm.linear, x, w).result(), x, w)
    assert len(gpu.launches) == 2


def test_a_write_to_the_weights_needs_a_fence(simulate):
    gpu = simulate("sm_90").gpu
    x, w = problem(2, 32, 128)
    w._packed.copy_(w._packed.clone())
    with pytest.raises(ptxsim.DependentLaunchViolation, match="written since the last fence"):
        pm.linear(x, w)
    gpu.fence()
    assert_product(pm.linear(x, w), x, w)


def test_a_test_may_waive_the_fence(simulate):
    target = simulate("sm_90")
    x, w = problem(2, 32, 128)
    w._packed.copy_(w._packed.clone())
    target.allow_unfenced_weights()
    assert_product(pm.linear(x, w), x, w)


def test_operands_may_be_views_of_one_tensor(simulate):
    simulate("sm_90")
    x, w = problem(3, 32, 128)
    left, right = torch.arange(3 * 64.0).view(3, 64).chunk(2, dim=1)

    def epilogue(acc, a, b, c):
        return 0 * acc + a * b + c

    y = pm.linear(x, w, epilogue=epilogue, operands=(left, right, left[0]), out_dtype=torch.float32)
    assert torch.equal(y, left * right + left[0])

"""Random epilogues in random configurations, against the function itself."""

import random

import pytest
import torch

from packmul import planner
from tests.epilogues.checking import Problem, fused_types
from tests.epilogues.programs import random_program


def check(target, seed, max_tokens, max_channels, k, max_threads=1024):
    m, n, function, operands = random_program(seed, target.device, max_tokens, max_channels)
    problem = Problem(target.device, m, n, k)
    types = fused_types(problem.x, problem.w, problem.bias, function, operands, torch.float32)
    kernels = planner.ranking(planner.Request(target.hardware, types, m, n, k))
    configs = sorted(str(kernel.config) for kernel in kernels if kernel.threads <= max_threads)
    problem.check(function, operands, 1e-4, config=random.Random(seed).choice(configs))


@pytest.mark.parametrize("seed", range(10))
def test_in_the_simulator(simulate, seed):
    target = simulate("sm_90" if seed % 2 else "sm_80")
    check(target, seed, max_tokens=20, max_channels=70, k=256, max_threads=192)


@pytest.mark.parametrize("kernel_target", ["gpu", "gpu-sm80"], indirect=True)
@pytest.mark.parametrize("seed", range(18))
@pytest.mark.gpu
def test_on_a_gpu(kernel_target, seed):
    check(kernel_target, seed, max_tokens=(8, 70, 600)[seed % 3], max_channels=1100, k=1024)

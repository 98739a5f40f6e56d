"""Machines without a GPU, with one too old, and with one too new."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from packmul import planner
from packmul.hardware import NAMED
from packmul.runtime.compiler import find_compiler
from tests.kernels.test_compile import USUAL
from tests.kernels.test_pipelines import check_exact


def test_the_cpu_path_needs_no_cuda_package_and_no_extras():
    script = """
import sys
import torch
for name in ("cuda", "cuda.bindings", "cuda.pathfinder", "transformers", "matplotlib"):
    sys.modules[name] = None
import packmul as pm, packmul.cli
print(pm.linear(torch.ones(64), pm.quantize(torch.ones(1, 64), "int4")).item())
assert "unknown without NVRTC" in pm.explain(torch.ones(64), pm.quantize(torch.ones(1, 64), "int4"))
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert float(printed) == pytest.approx(64)


def test_an_old_gpu_is_refused():
    with pytest.raises(RuntimeError, match="T4 is sm_75; packmul needs sm_80"):
        replace(NAMED["sm_80"], name="T4", capability=(7, 5))


def test_an_unknown_gpu_gets_ptx_of_the_mma_pipeline(simulate):
    future = replace(NAMED["sm_120"], capability=(21, 0))
    kernel = planner.plan(planner.Request(future, USUAL, 5, 72, 392)).kernel
    assert kernel.config.pipeline == "mma"
    assert kernel.binary().capability == max(find_compiler().capabilities)
    check_exact(simulate(future), None, 5, 72, 392, torch.bfloat16)

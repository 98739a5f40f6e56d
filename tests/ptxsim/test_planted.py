"""Faults planted in the product's own kernels are caught, whatever the order of the warps."""

import re
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import packmul as pm
import ptxsim
from packmul.kernels.gemm.base import Kernel
from packmul.runtime import build
from packmul.selfcheck.cases import gathered
from tests.simulated import card, simulating

pytestmark = pytest.mark.sim

# Each CTA takes several tiles, so every stage is used more than once.
MMA_SM80 = "sm_80", "mma tokens=8 channels=32 persistent"
MMA_SM90 = "sm_90", "mma tokens=8 channels=32 persistent"
WGMMA = "sm_90", "wgmma tokens=16 channels=64 persistent"
CLUSTER = "sm_90", "mma tokens=8 channels=32 split=2"
WORKSPACE = "sm_80", "mma tokens=8 channels=32 split=2 workspace"
# Its stages hold less than K, and its second part has no k-tile in the last of them.
PARTS = "sm_90", "mma tokens=48 channels=32 parts=2 occupancy=2"
M, N, K = 5, 132, 1152


class Plant(NamedTuple):
    kernel: tuple[str, str]
    pattern: str  # a regular expression, replaced throughout the kernel's source and headers
    replacement: str
    fault: type[ptxsim.Fault] | tuple[type[ptxsim.Fault], ...]
    report: str  # either side of a race may come first, so it must fit both


PLANTS = {
    "missing wait for cp.async": Plant(
        MMA_SM80, r"activations\.wait_full\(\);", "", ptxsim.Race, "cp.async"
    ),
    "missing wait for TMA": Plant(
        MMA_SM90, r"weights\.wait_full\(\);", "", ptxsim.Race, "cp.async.bulk"
    ),
    "missing wait for wgmma": Plant(
        WGMMA, r"wgmma_wait_group<0>\(\);", "", ptxsim.RegisterHazard, "accumulator"
    ),
    "missing wait for the cluster": Plant(
        CLUSTER,
        r"barrier_cluster_(arrive|wait)\(\);",
        "",
        (ptxsim.Race, ptxsim.OutOfBounds),
        r"of CTA \d",
    ),
    "an arrival at a workspace that orders nothing": Plant(
        WORKSPACE, r"atom\.acq_rel", "atom.relaxed", ptxsim.Race, "workspace.cuh"
    ),
    "an arrival at a workspace before all warps have written": Plant(
        WORKSPACE, r"sync_math_warps\(\);(\s+const bool last)", r"\1", ptxsim.Race, "workspace.cuh"
    ),
    "missing wait for the previous kernel": Plant(
        WGMMA,
        r"griddepcontrol_wait\(\);",
        ";",
        ptxsim.DependentLaunchViolation,
        "before griddepcontrol.wait",
    ),
    "wrong phase for the loader": Plant(
        MMA_SM90,
        r"empty\(\), phase \^ 1",
        "empty(), phase",
        ptxsim.Deadlock,
        "waits for the mbarrier",
    ),
    "wrong phase for the math warps": Plant(
        WGMMA, r"full\(\), phase\)", "full(), phase ^ 1)", ptxsim.Race, "shared byte"
    ),
    "wrong phase on the second pass": Plant(
        MMA_SM80, r"full\(\), phase\)", "full(), 0)", (ptxsim.Race, ptxsim.Deadlock), "of CTA"
    ),
    "stage released before it is read": Plant(
        MMA_SM80,
        r"(?s)(mbarrier_arrive\(weights\.empty\(\)\);)(.*?weights\.wait_full\(\);)",
        r"\2\1",
        ptxsim.Race,
        "shared byte",
    ),
    "stage released by a part that has not waited for it": Plant(
        PARTS,
        r"activations\.wait_full\(\);",
        r"if (has_work) \g<0>",
        ptxsim.BarrierMisuse,
        "could count towards the previous phase",
    ),
    "stage released under a wgmma": Plant(
        WGMMA,
        r"(?s)(wgmma_wait_group<1>\(\);)(.*?mbarrier_arrive\(to_release\);)",
        r"\2\1",
        ptxsim.Race,
        "wgmma.mma_async",
    ),
    "descriptor with twice the stride": Plant(
        WGMMA, r"kStrideOffset << 32", "kStrideOffset << 33", ptxsim.Race, "wgmma.mma_async"
    ),
    "store past the last token": Plant(
        MMA_SM90,
        r"token < tile\.tokens &&",
        "token <= tile.tokens &&",
        ptxsim.OutOfBounds,
        "write of .* the float16 tensor",
    ),
    "store past the last channel": Plant(
        WGMMA,
        r"&& channel < problem\.n",
        "&& channel <= problem.n",
        (ptxsim.OutOfBounds, ptxsim.Race),  # all but the last token stray into the next one
        "the float16 tensor",
    ),
}


def plant(monkeypatch, pattern, replacement):
    def binary(kernel: Kernel):
        sound = kernel.program()
        headers = tuple((name, re.sub(pattern, replacement, text)) for name, text in sound.headers)
        faulty = replace(sound, source=re.sub(pattern, replacement, sound.source), headers=headers)
        assert faulty != sound, f"the kernel has changed, and no longer holds {pattern}"
        return build(faulty, kernel.hardware.capability)

    monkeypatch.setattr(Kernel, "binary", binary)


def is_right(arch, config, seed):
    generator = torch.Generator().manual_seed(0)
    with simulating(card(arch, sms=2 if "split" in config else 1), seed):
        w = pm.quantize(torch.randn(N, K, generator=generator).half(), "int4", group_size=128)
        x = torch.randn(M, K, generator=generator).half()
        y = pm.linear(x, w, config=config)
        return torch.allclose(y.double(), x.double() @ w.dequantize(torch.float64).T, 2e-3, 0.05)


@pytest.mark.parametrize("kernel", [MMA_SM80, MMA_SM90, WGMMA, CLUSTER, PARTS], ids=" ".join)
def test_the_kernel_is_sound_as_it_stands(kernel, sim_seed):
    assert is_right(*kernel, sim_seed)


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_fault_is_reported(name, monkeypatch, sim_seed):
    kernel, pattern, replacement, fault, report = PLANTS[name]
    plant(monkeypatch, pattern, replacement)
    for seed in range(sim_seed, sim_seed + 3):
        with pytest.raises(fault, match=report) as caught:
            is_right(*kernel, seed)
        assert re.search(r"warp \d+ of CTA \d+\b.*: \S+ at \w+\.cuh?:\d+", str(caught.value))


def test_a_descriptor_with_the_wrong_swizzle_gives_wrong_sums(monkeypatch, sim_seed):
    """It stays inside its tile, so only the result can tell."""
    plant(monkeypatch, r"kSwizzle128 << 62", "2 * kSwizzle128 << 62")
    assert not is_right(*WGMMA, sim_seed)


@pytest.mark.parametrize(
    ("arch", "config", "fence"),
    [
        ("sm_90", "wgmma tokens=16 channels=64", "!kTmaActivations"),
        ("sm_100", "tcgen05 tokens=16 channels=128 strips=2", "kLanesCopy"),
    ],
)
@pytest.mark.parametrize("k", [128, 3072], ids=["the loader ends first", "several passes"])
def test_gathered_rows_need_their_proxy_fence(monkeypatch, simulate, arch, config, fence, k):
    simulate(arch, sms=1)
    w, x = pm.quantize(torch.ones(1, 16, k).half(), "int4"), torch.ones(3, k).half()
    plant(monkeypatch, rf"if constexpr \({fence}\) fence_proxy_async\(\);", "")
    with pytest.raises(ptxsim.Race, match=r"no fence\.proxy\.async since the write by a cp\.async"):
        gathered(x, w, torch.zeros(3, 1, dtype=torch.int32), torch.empty(3, 16), config)

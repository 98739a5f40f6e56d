"""Every pipeline and schedule, on problems whose answers are exact."""

import pytest
import torch

import packmul as pm
from packmul.kernels import Config
from tests.reference import (
    assert_close,
    assert_exact,
    guarded_linear,
    normal,
    random_codes,
    small_integers,
)

CONFIGS = [
    "mma tokens=8 channels=32 parts=4",
    "mma tokens=8 channels=48 parts=2 occupancy=2",
    "mma tokens=8 channels=64 parts=2 scale_sums",
    "mma tokens=8 channels=64 split=3",
    "mma tokens=16 channels=64 strips=2 parts=2 split=2",
    "mma tokens=16 channels=48 parts=2 split=3 occupancy=2 workspace",
    "mma tokens=24 channels=112",
    "mma tokens=32 channels=64 persistent",
    "mma tokens=16 channels=32 parts=2 persistent scale_sums",
    "mma tokens=64 channels=128 strips=2",
    "wgmma tokens=8 channels=64 parts=2 split=2 occupancy=2",
    "wgmma tokens=16 channels=192 split=3 occupancy=2",
    "wgmma tokens=24 channels=128 parts=2",
    "wgmma tokens=16 channels=64 split=2 workspace",
    "wgmma tokens=32 channels=448",
    "wgmma tokens=64 channels=128 split=2 occupancy=2",
    "wgmma tokens=48 channels=64 persistent",
    "wgmma tokens=128 channels=256 persistent",
    "wgmma tokens=256 channels=128 persistent",
    "cublas tokens=16 channels=80",
]


def skip_unless_possible(config, hardware):
    if config.pipeline == "wgmma" and not hardware.has_wgmma:
        pytest.skip("wgmma needs sm_90")
    if config.cluster > 1 and not hardware.has_tma:
        pytest.skip("clusters need sm_90")


def check_exact(target, config, m, n, k, dtype=torch.bfloat16):
    codes = random_codes(n, k, dtype, exact=True)
    x, bias = small_integers(m, k, dtype=dtype), small_integers(n, dtype=dtype, seed=2)
    device = target.device
    y = guarded_linear(
        x.to(device), codes.pack(device), bias.to(device), out_dtype=torch.float32, config=config
    )
    assert_exact(y, x, codes.dense(), bias)


@pytest.mark.parametrize("text", CONFIGS)
def test_ragged_edges(kernel_target, text):
    config = Config.parse(text)
    skip_unless_possible(config, kernel_target.hardware)
    check_exact(kernel_target, text, config.tokens + 3, config.channels + 20, 5 * 128 - 40)


@pytest.mark.parametrize("text", CONFIGS)
def test_the_shortest_k(kernel_target, text):
    config = Config.parse(text)
    skip_unless_possible(config, kernel_target.hardware)
    check_exact(kernel_target, text, 1, 8, (config.split - 1) * 128 + 8)


@pytest.mark.parametrize(
    "text",
    [
        "mma tokens=8 channels=16",
        "mma tokens=8 channels=16 parts=2 split=2",
        "wgmma tokens=8 channels=64",
        "wgmma tokens=8 channels=64 parts=2",
        "wgmma tokens=64 channels=64 occupancy=2",
    ],
)
def test_rings_go_round_more_than_twice(kernel_target, text):
    config = Config.parse(text)
    skip_unless_possible(config, kernel_target.hardware)
    k_tiles = 35 * config.parts * config.split - 1
    check_exact(kernel_target, text, 5, config.channels, 128 * k_tiles, torch.float16)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("text", [text for text in CONFIGS if "persistent" in text])
def test_a_persistent_block_takes_several_tiles(simulate, arch, text):
    config, target = Config.parse(text), simulate(arch, sms=1)
    skip_unless_possible(config, target.hardware)
    check_exact(target, text, config.tokens + 9, config.channels + 16, 384)


def test_tiles_cross_a_band_of_tokens(kernel_target):
    check_exact(kernel_target, "mma tokens=128 channels=16", 1024 + 130, 40, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("text", CONFIGS)
def test_many_waves(cuda, text):
    codes, x = random_codes(4104, 1160, torch.bfloat16), normal(1100, 1160, dtype=torch.bfloat16)
    w = codes.pack(cuda)
    skip_unless_possible(Config.parse(text), pm.runtime.gpu_for(cuda).hardware)
    assert_close(guarded_linear(x.to(cuda), w, config=text), x, codes.dense())


@pytest.mark.parametrize("arch", ["sm_86", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("m", [1, 40])
def test_other_architectures_run_their_own_plans(simulate, arch, m):
    check_exact(simulate(arch, sms=4), None, m, 72, 392)

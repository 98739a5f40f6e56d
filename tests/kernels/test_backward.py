"""The kernels for `dy @ W`: every way to cut it up, and what the planner picks."""

import pytest
import torch

from packmul import planner
from packmul.formats import get_activations
from packmul.hardware import NAMED
from packmul.kernels import Config, Epilogue
from packmul.kernels.moe.routing import Grouping
from packmul.layouts.tiles import TiledLayout
from packmul.ops.matmul import backward_request, request_for
from packmul.planner import table
from packmul.weight.create import make_scheme
from tests.experts import Experts
from tests.kernels.sass import disassemble, loads_at_releases, overwritten_operands
from tests.ops.test_gradients import with_config
from tests.reference import random_codes, small_integers
from tests.weight.variants import BF16, F16

CONFIGS = [
    ("sm_90", "wgmma tokens=32 channels=128 split=3", BF16),
    ("sm_90", "wgmma tokens=16 channels=256", BF16),
    ("sm_90", "wgmma tokens=16 channels=128 parts=2 split=2", F16),
    ("sm_90", "wgmma tokens=16 channels=128 persistent", BF16),
    ("sm_90", "wgmma tokens=16 channels=128 persistent", F16),
    ("sm_90", "mma tokens=24 channels=128", BF16),
    ("sm_80", "mma tokens=24 channels=128 split=2 workspace", F16),
    ("sm_80", "mma tokens=8 channels=256 strips=2", BF16),
    ("sm_80", "mma tokens=24 channels=128 strips=2 parts=2", BF16),
]


def check_config(device, config, dtype, m=19, group_size=64):
    """The last k-tile has three stored tiles, and the last block 8 columns."""
    n, k = 3 * 128 + 37, 2 * 128 + 8
    codes = random_codes(n, k, torch.float32, group_size=group_size, exact=True)
    codes.scales *= 2.0 ** (torch.arange(n)[:, None] % 3 * 9 - 12)  # so that row scales differ
    dy = small_integers(m, n, dtype=dtype) * 2.0 ** (torch.arange(n) % 3 * -9 + 9).to(dtype)
    wanted = (dy.double() @ codes.dense()).to(dtype)
    assert with_config(config, dy, codes.pack(device)).equal(wanted)


@pytest.mark.parametrize(("arch", "config", "dtype"), CONFIGS, ids=str)
def test_each_way_to_divide_the_work(simulate, arch, config, dtype):
    check_config(simulate(arch, sms=4).device, config, dtype)


@pytest.mark.parametrize(("arch", "config", "dtype"), [CONFIGS[2], CONFIGS[-1]], ids=str)
def test_int4_with_one_group_in_a_k_tile(simulate, arch, config, dtype):
    check_config(simulate(arch, sms=4).device, config, dtype, group_size=128)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("kernel_target", "config"),
    [
        *dict.fromkeys(("gpu", config) for _, config, _ in CONFIGS),
        *(("gpu-sm80", config) for arch, config, _ in CONFIGS if arch == "sm_80"),
        ("gpu", "wgmma tokens=256 channels=128 persistent"),
        ("gpu", "wgmma tokens=128 channels=128 split=2"),
    ],
    indirect=["kernel_target"],
)
def test_each_way_on_a_gpu(kernel_target, config, dtype):
    if config.startswith("wgmma") and not kernel_target.hardware.has_wgmma:
        pytest.skip("needs Hopper")
    for group_size in (64, 128):  # each has a decoder of its own
        check_config(kernel_target.device, config, dtype, 15001, group_size)


@pytest.mark.parametrize(
    ("arch", "config"),
    [("sm_90", "wgmma tokens=96 channels=128 persistent"), ("sm_80", "mma tokens=80 channels=128")],
)
def test_experts_take_main_loops_of_two_lengths(simulate, arch, config):
    experts, dy = Experts(3, 130, 136, BF16), small_integers(85, 130, dtype=BF16)
    w, offsets = experts.pack(simulate(arch, sms=2).device), torch.tensor([3, 3, 80])
    parts = dy[:3].double() @ experts.dense[0], dy[3:80].double() @ experts.dense[2]
    wanted = torch.cat([*parts, torch.zeros(5, 136)]).to(BF16)
    assert with_config(config, dy, w, offsets=offsets).equal(wanted)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("wgmma tokens=16 channels=64", "multiples of 128 channels"),
        ("cublas tokens=16 channels=64", "multiples of 128 channels"),
        ("mma tokens=16 channels=128 scale_sums", "no scale_sums"),
        ("wgmma tokens=128 channels=128 transposed", "only mma, plain wgmma and cublas"),
    ],
)
def test_what_it_lacks_is_refused(config, reason):
    with pytest.raises(ValueError, match=reason):
        planner.plan(request("sm_90", 16), config)


def request(arch, m, format="int4", activations=None, experts=0, shape=(6144, 4096), dy=BF16):
    scheme = make_scheme(format, "auto", BF16, True, activations=get_activations(activations)[0])
    layout, grouping = TiledLayout.on(NAMED[arch], scheme, *shape), experts and Grouping(experts)
    return backward_request(NAMED[arch], layout, m, dy, Epilogue(dy), grouping or None)


@pytest.mark.parametrize(
    "asked",
    [
        request("sm_90", 256),
        request("sm_90", 8192),
        request("sm_90", 8192, dy=F16),
        request("sm_90", 8192, "nf4"),
        request("sm_90", 2048, "fp8", "fp8"),
        request("sm_90", 16384, "mxfp4", experts=128, shape=(1536, 2048)),
        request("sm_86", 256),
        request("sm_120", 64, "nvfp4", "nvfp4"),
    ],
    ids=lambda asked: f"{asked.hardware.arch} {table.entry_name(asked)}",
)
def test_favourites_are_sound(tmp_path, asked):
    kernel = planner.favourite(asked)
    assert kernel.config.pipeline in ("mma", "wgmma")
    assert kernel.binary().is_clean, kernel.binary().log
    instructions = disassemble(kernel.binary(), tmp_path)
    assert not overwritten_operands(instructions)
    assert not any(loads_at_releases(instructions))


def test_cublas_takes_many_tokens_where_mma_sync_is_slow():
    assert planner.favourite(request("sm_100", 8192)).config.pipeline == "cublas"


def test_a_tuned_forward_entry_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path))
    backward = request("sm_90", 16, shape=(4096, 4096))
    layout = TiledLayout.on(backward.hardware, backward.types.scheme, 4096, 4096)
    forward = request_for(backward.hardware, layout, 16, BF16, None, Epilogue(BF16))
    entries = {table.entry_name(forward): Config.parse("wgmma tokens=8 channels=128")}
    table.add(table.Table(table.gpu_name(backward.hardware), entries))
    assert table.lookup(forward)
    assert table.lookup(backward) is None

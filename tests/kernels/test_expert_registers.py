"""The first choices for real layers of experts compile cleanly on sm90, and so only once."""

import pytest
import torch

from benchmarks.moe_data import MODELS
from packmul import planner
from packmul.hardware import NAMED
from packmul.kernels import Config, describe
from packmul.layouts.text import layout_to_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops import prepared
from packmul.ops.epilogue import trace
from packmul.ops.moe import MoECall
from packmul.weight.create import make_scheme

BF16, HOPPER = torch.bfloat16, NAMED["sm_90"]
GATE_UP, DOWN = 0, 1


def requests(name, tokens):
    """Returns what `moe` asks the planner for, for gate_up and for down."""
    model, asked = MODELS[name], []
    scheme = make_scheme(model.format, "auto", BF16, True)
    layouts = [TiledLayout.on(HOPPER, scheme, *shape) for shape in model.shapes]

    def like(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    def choose(request, config):
        asked.append(request.bucketed())
        return planner.favourite(request)

    inputs = [like(BF16, tokens, model.hidden)]
    for layout in layouts:
        bias = like(BF16, model.experts, layout.n) if model.biased else None
        inputs += like(torch.uint8, model.experts, layout.nbytes), bias, None
    inputs += like(torch.int64, tokens, model.top_k), like(torch.float32, tokens, model.top_k)
    graph = trace(model.epilogue, layouts[0].n, None, ())[0].text
    call = MoECall(tuple(map(layout_to_text, layouts)), (None, None), graph, BF16, False, False)
    prepared.record(call, HOPPER, choose, prepared.describe(inputs))
    return asked


@pytest.mark.parametrize(
    ("name", "tokens", "matmul"),
    [
        ("qwen3", 512, GATE_UP),
        ("qwen3", 1024, DOWN),
        ("qwen3", 4096, GATE_UP),
        ("gpt-oss", 512, GATE_UP),
        ("gpt-oss", 4096, DOWN),
        ("mixtral", 2, DOWN),
        ("mixtral", 16, DOWN),
        ("mixtral", 128, DOWN),
    ],
)
def test_first_choices(name, tokens, matmul):
    binary = planner.favourite(requests(name, tokens)[matmul]).binary()
    assert binary.is_clean, binary.log


@pytest.mark.parametrize(
    ("tile", "steps"),
    [
        ("tokens=16 channels=128 parts=2 occupancy=2", 1),
        ("tokens=32 channels=448 persistent", 1),
        ("tokens=64 channels=320 persistent", 1),
        ("tokens=16 channels=448 persistent", 2),
        ("tokens=64 channels=384 persistent", 1),
        ("tokens=96 channels=256 persistent", 4),
        ("tokens=128 channels=256 persistent", 2),
        ("tokens=160 channels=192 persistent", 2),
    ],
)
def test_batches_leave_room_for_a_third_set_of_fragments(tile, steps):
    types = requests("qwen3", 512)[GATE_UP].types
    kernel = describe(Config.parse(f"wgmma {tile}"), types, HOPPER)
    assert (kernel.batch_steps, kernel.may_spill) == (steps, False)


def test_a_tile_without_that_room_is_not_offered():
    request = requests("qwen3", 512)[GATE_UP]
    config = Config.parse("wgmma tokens=64 channels=192 occupancy=2 persistent")
    assert not describe(config, request.types, HOPPER).binary().is_clean
    assert config not in [kernel.config for kernel in planner.ranking(request)]

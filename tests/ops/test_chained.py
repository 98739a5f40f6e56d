"""How short matmuls that follow each other share the SMs: in a decode step, `mlp` and `moe`."""

import functools

import pytest
import torch

import packmul as pm
from packmul import planner
from packmul.hardware import NAMED, RESERVED_SHARED_BYTES, SHARED_UNIT
from packmul.kernels import Kernel
from packmul.layouts.text import layout_to_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops import prepared
from packmul.ops.chained import ChainedCall
from packmul.ops.epilogue import trace
from packmul.ops.matmul import LinearCall
from packmul.ops.mlp import MlpCall
from packmul.ops.moe import MoECall


def launches(arch, n, k, m=1, invariant=False):
    """Returns the launch of a chained int4 matmul with SwiGLU, and that of an ordinary one."""
    w = pm.quantize(torch.empty(n, k, dtype=torch.bfloat16, device="meta"), "int4")
    x = torch.empty(m, k, dtype=torch.bfloat16, device="meta")
    graph = trace(pm.swiglu, n, (m,), ())[0].text
    call = LinearCall(
        layout_to_text(TiledLayout.on(NAMED[arch], w._layout.scheme, n, k)),
        graph,
        x.dtype,
        invariant,
        None,
    )
    inputs = prepared.describe((x, w._packed, None, None, None))
    recipes = (
        prepared.record(c, NAMED[arch], planner.favourite, inputs)
        for c in (ChainedCall(call), call)
    )
    return [recipe.steps[0] for recipe in recipes]


def down_launch(hidden, inner, m):
    """Returns the last launch of an int4 MLP on an H100."""
    like = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    scheme = pm.quantize(like(16, 128), "int4")._layout.scheme
    shapes = (2 * inner, hidden), (hidden, inner)
    layouts = [TiledLayout.on(NAMED["sm_90"], scheme, *shape) for shape in shapes]
    parts = [x for each in layouts for x in (like(each.nbytes, dtype=torch.uint8), None, None)]
    graph = trace(pm.swiglu, 2 * inner, None, ())[0].text
    call = MlpCall(tuple(map(layout_to_text, layouts)), graph, torch.bfloat16, False)
    inputs = prepared.describe((like(m, hidden), *parts))
    return prepared.record(call, NAMED["sm_90"], planner.favourite, inputs).steps[-1]


def expert_launches(arch, config, activations=None, tokens=1, format="int4"):
    """Returns the launches of both matmuls of Qwen3's experts."""
    like = functools.partial(torch.empty, device="meta")
    texts, parts = [], []
    for n, k in ((1536, 2048), (2048, 768)):
        w = pm.quantize(like(n, k, dtype=torch.bfloat16), format, activations=activations)
        texts.append(layout_to_text(layout := TiledLayout.on(NAMED[arch], w._layout.scheme, n, k)))
        parts += like(128, layout.nbytes, dtype=torch.uint8), None, None
    graph = trace(pm.swiglu, 1536, None, ())[0].text
    call = MoECall(tuple(texts), config, graph, torch.bfloat16, False, False)
    routing = like(tokens, 8, dtype=torch.int64), like(tokens, 8)
    inputs = prepared.describe((like(tokens, 2048, dtype=torch.bfloat16), *parts, *routing))
    recipe = prepared.record(call, NAMED[arch], planner.favourite, inputs)
    return [step for step in recipe.steps if isinstance(step.kernel, Kernel)]


def shares_an_sm(launch, other=None):
    """Tells whether a CTA fits an SM of an H100 beside another of its own, or one of `other`."""
    sizes = (each.shape.shared_bytes + RESERVED_SHARED_BYTES for each in (launch, other or launch))
    return sum(size + -size % SHARED_UNIT for size in sizes) <= NAMED["sm_90"].shared_bytes


def test_a_long_matmul_keeps_its_ctas_apart():
    ours, usual = launches("sm_90", 4096, 14336)
    assert (shares_an_sm(ours), shares_an_sm(usual)) == (False, True)
    assert ours.kernel is usual.kernel


def test_a_short_matmul_lets_the_next_one_in():
    ours, usual = launches("sm_90", 4096, 4096)
    assert ours.shape == usual.shape
    assert [x.kernel.types.epilogue.releases_early for x in (ours, usual)] == [True, False]


@pytest.mark.parametrize("m", [1, 32])
def test_a_wide_matmul_leaves_room(m):
    ours, usual = launches("sm_90", 28672, 4096, m)
    assert (shares_an_sm(ours), shares_an_sm(usual)) == (True, False)
    assert ours.kernel.config.strips == 2
    assert ours.kernel.binary().is_clean


@pytest.mark.parametrize("n", [6144, 28672])
def test_batch_invariance_holds(n):
    configs = [
        x.kernel.config for m in (1, 32) for x in launches("sm_90", n, 4096, m, invariant=True)
    ]
    assert len({(config.parts, config.split) for config in configs}) == 1


def test_nothing_changes_without_dependent_launch():
    ours, usual = launches("sm_80", 4096, 14336)
    assert ours == usual


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize(("hidden", "inner", "shares"), [(4096, 14336, False), (1024, 3072, True)])
def test_an_mlp_keeps_the_ctas_of_a_long_down_apart(hidden, inner, shares, m):
    down = down_launch(hidden, inner, m)
    assert down.kernel.config.occupancy == 2
    assert shares_an_sm(down) == shares


HALF_UP, WHOLE_UP = "wgmma tokens=8 channels=192 occupancy=2", "wgmma tokens=8 channels=192"
HALF_DOWN = "wgmma tokens=8 channels=128 occupancy=2"


def test_gate_and_up_of_experts_keep_apart_and_leave_room_for_down():
    up, down = expert_launches("sm_90", (HALF_UP, HALF_DOWN))
    assert not shares_an_sm(up)
    assert shares_an_sm(up, down)


@pytest.mark.parametrize(("config", "activations"), [(WHOLE_UP, None), (HALF_UP, "fp8")])
def test_down_keeps_apart_if_it_cannot_start_beside_them(config, activations):
    _, down = expert_launches("sm_90", (config, HALF_DOWN), activations)
    assert not shares_an_sm(down)


def test_more_ctas_than_sms_still_share_them():
    _, down = expert_launches("sm_90", (WHOLE_UP, HALF_DOWN), tokens=2)
    assert down.shape.blocks > NAMED["sm_90"].sms
    assert shares_an_sm(down)


def test_experts_ask_for_no_more_without_dependent_launch():
    for launch in expert_launches("sm_80", ("mma tokens=8 channels=128 occupancy=2",) * 2):
        assert launch.shape.shared_bytes == launch.kernel.memory.nbytes


@pytest.mark.parametrize("arch", ["sm_86", "sm_120"])
def test_leaving_room_rules_out_no_config(arch):
    tight = "mma tokens=48 channels=128 strips=2 occupancy=2 persistent"
    _, down = expert_launches(arch, (None, tight), format="int3")
    assert (
        down.shape.shared_bytes + RESERVED_SHARED_BYTES
        > NAMED[arch].shared_bytes // 2 - SHARED_UNIT
    )

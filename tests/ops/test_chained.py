"""How a matmul of a decode step differs from the planner's own choice."""

import pytest
import torch

import packmul as pm
from packmul import planner
from packmul.hardware import NAMED, RESERVED_SHARED_BYTES
from packmul.layouts.text import layout_to_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops import prepared
from packmul.ops.chained import ChainedCall
from packmul.ops.epilogue import trace
from packmul.ops.matmul import LinearCall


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


def shares_an_sm(launch):
    return 2 * (launch.shape.shared_bytes + RESERVED_SHARED_BYTES) <= NAMED["sm_90"].shared_bytes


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

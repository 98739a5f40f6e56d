"""Weights that ask for block-scaled activations, in each of their layouts."""

import json

import pytest
import torch

import packmul as pm
from packmul.layouts.text import layout_from_text
from packmul.weight.header import Header
from packmul.weight.state import Stored, to_state
from tests.block_scaled import BLOCKS, E4M3, E8M0, Operand

PAIRS = [("mxfp8", "mxfp8"), ("mxfp4", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]


@pytest.mark.parametrize("arch", [None, "sm_90", "sm_120"])
@pytest.mark.parametrize(("format", "name"), PAIRS)
def test_values_survive_every_layout(simulate, arch, format, name):
    if arch is not None:
        simulate(arch)
    operand, cut = Operand(format, 2, 20, 301), BLOCKS[name]
    w = operand.as_weight("cpu", name)
    assert getattr(w._layout, "widens_x", False) == (arch == "sm_90")
    assert layout_from_text(w._cell.text) == w._layout
    stored = Stored.parse(to_state(w)).to_weight(w.dtype, w.device)
    for twin in (w, stored, torch.cat([w[..., :cut], w[..., cut:]], -1)):
        assert twin._layout.scheme == w._layout.scheme
        assert twin.dequantize(torch.float64).equal(operand.values)
    assert not torch.empty_like(w).dequantize(torch.float32).any()


def test_scales_of_any_range_need_no_other_kernel_on_blackwell(simulate):
    simulate("sm_120")
    scales = torch.tensor([[0, 254, 127, 1]], dtype=torch.uint8)
    w = pm.pack(torch.ones(1, 128).byte(), "mxfp4", scales=scales, activations="mxfp4")
    assert not w._layout.wide_scales
    assert w.dequantize(torch.float64)[0, ::32].log2().tolist() == [-128, 126, -1, -127]


@pytest.mark.parametrize(
    ("name", "scale", "scaling", "impossible"),
    [("mxfp4", "token", "group", "token"), ("nvfp4", 0.5, "static", "group")],
)
def test_the_header_records_the_choice(name, scale, scaling, impossible):
    w = Operand(name, 4, 64).as_weight("cpu", activation_scale=scale)
    fields = json.loads(bytes(to_state(w)["header"].tolist()))
    assert fields["activations"] == {"format": name, "scaling": scaling}
    fields["activations"]["scaling"] = impossible
    with pytest.raises(ValueError, match=f"is damaged.*which {name} activations do not have"):
        Header.parse("header", torch.tensor(list(json.dumps(fields).encode())).byte())


@pytest.mark.parametrize(
    ("format", "name", "options", "message"),
    [
        ("int4", "mxfp8", {"group_size": 32, "scale_dtype": E8M0}, "it must have floats"),
        ("mxfp8", "mxfp4", {}, "is mxfp8 with group_size=32 .* it must have 4-bit floats"),
        ("mxfp4", "nvfp4", {}, "group_size=16 and float8_e4m3fn scales, like 'nvfp4'"),
        ("mxfp4", "mxfp4", {"group_size": 64}, "with group_size=64"),
        ("mxfp4", "mxfp8", {"activation_scale": 0.5}, "is 0.5; mxfp8 has only the scales of its"),
        ("nvfp4", "nvfp4", {"activation_scale": "group"}, "is 'group'; it must be 'token', a num"),
    ],
)
def test_bad_arguments_are_named(format, name, options, message):
    with pytest.raises(ValueError, match=message):
        pm.quantize(torch.ones(4, 64), format, activations=name, **options)


def test_nvfp4_scales_have_no_sign():
    scales = torch.tensor([[1.0, -2.0]]).to(E4M3)
    with pytest.raises(ValueError, match=r"scales\[0, 1\] is -2.0; with nvfp4 activations"):
        pm.pack(torch.ones(1, 32).byte(), "nvfp4", scales=scales, activations="nvfp4")
    dense = torch.cat([-torch.ones(1, 32), -torch.zeros(1, 32)], 1)
    state = to_state(pm.quantize(dense, "nvfp4", activations="nvfp4"))
    assert state["scales"].view(torch.uint8).max() < 128

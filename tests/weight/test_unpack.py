"""`format`, `group_size`, and `unpack`, which is the inverse of `pack`."""

from pathlib import Path

import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS
from packmul.weight.state import to_state
from tests.weight import variants
from tests.weight.samples import on_each_device, randn

FIXTURES = Path(__file__).parents[1] / "checkpoints" / "fixtures"


def assert_comes_back(w):
    again = pm.pack(**w.unpack())
    assert (repr(again), again.nbytes) == (repr(w), w.nbytes)
    found, expected = to_state(again), to_state(w)
    assert found.keys() == expected.keys()
    for name, part in expected.items():
        assert found[name].view(torch.uint8).equal(part.view(torch.uint8)), name


@on_each_device
@variants.each_variant
def test_every_scheme_comes_back(target, name):
    made = variants.variant(name, 20, 400)
    w = made.pack(target.device)
    assert w.format == made.arguments["format"]
    assert w.unpack()["codes"].cpu().equal(made.arguments["codes"])
    for each in (w, w[3:4], w[:, 128:], w[:, 16:], w.half(), w.double()):
        assert_comes_back(each)
    assert_comes_back(variants.experts(name, 2, 4, 160).pack(target.device))


@pytest.mark.parametrize("format", FORMATS)
def test_what_quantize_makes_comes_back(format):
    w = pm.quantize(randn(5, 96, dtype=torch.float16), format)
    assert (w.format, w.group_size) == (format, FORMATS[format].usual_group_size)
    assert_comes_back(w)


@pytest.mark.parametrize(
    ("format", "activations", "scale", "rule"),
    [
        ("int4", "int8", "token", None),
        ("fp8", "fp8", "group", "rceil"),
        ("fp8", "fp8", 0.3, None),
        ("nvfp4", "nvfp4", 0.01, None),
        ("mxfp4", "mxfp4", "token", "even"),
    ],
)
def test_activations_come_back(format, activations, scale, rule):
    w = pm.quantize(randn(4, 64), format, activations=activations, activation_scale=scale)
    assert_comes_back(w)
    w = pm.pack(**w.unpack() | {"activation_rounding": rule})
    assert w.unpack().get("activation_rounding") == rule
    assert_comes_back(w)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("folder", sorted(p.name for p in FIXTURES.iterdir() if p.is_dir()))
def test_what_producers_make_comes_back(folder):
    path = FIXTURES / folder / ("model.gguf" if folder.startswith("gguf") else "")
    weights = [w for w in pm.load_weights(path).values() if isinstance(w, pm.Weight)]
    assert weights
    for w in weights:
        assert_comes_back(w)


def test_float_zero_points_stay_floats_where_they_are_whole():
    codes, ones = torch.zeros(2, 16, dtype=torch.uint8), torch.ones(2, 1)
    w = pm.pack(codes, "int4", scales=ones, zeros=ones, zero_kind="float")
    assert "float zero points" in repr(w)
    assert_comes_back(w)


def test_the_parts_follow_the_formula_and_are_copies():
    w = pm.quantize(randn(4, 64), "int4", group_size=32, symmetric=False)
    parts, expected = w.unpack(), w.dequantize(torch.float32)
    assert parts.keys() == {"codes", "format", "scales", "zeros", "group_size"}
    scales, zeros = (parts[name].float().repeat_interleave(32, 1) for name in ("scales", "zeros"))
    assert expected.equal((parts["codes"] - zeros) * scales)
    for name in ("codes", "scales", "zeros"):
        parts[name].zero_()
    assert w.dequantize(torch.float32).equal(expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"outer_scales": torch.ones(())}, ValueError, "both given"),
        ({"outer_divisors": torch.zeros(())}, ValueError, "holds 0"),
        ({"outer_group_size": 128}, ValueError, "needs int8 scales"),
        ({"activation_rounding": "even"}, ValueError, "needs activations"),
        ({"zero_kind": "float"}, ValueError, "'float' with zeros"),
        ({"dtype": torch.int8}, TypeError, "dtype is torch.int8"),
    ],
)
def test_options_that_do_not_fit_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        pm.pack(**pm.quantize(randn(4, 64), "nvfp4").unpack() | changes)

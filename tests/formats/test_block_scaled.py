"""The definition of MXFP8, MXFP4 and NVFP4 activations."""

import pytest
import torch

from packmul.formats import get_activations
from packmul.formats.block_scaled import quantize_blocks, widen_blocks
from tests.block_scaled import BLOCKS, NAMES, Operand, awkward, rounded

KINDS = [*((name, "token") for name in NAMES), ("nvfp4", 0.013)]


def through(x, name, scale="token"):
    kind, static = get_activations(name, scale)
    return widen_blocks(quantize_blocks(x, kind, static), kind, x.shape[1], torch.float64)


@pytest.mark.parametrize(("name", "scale"), KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("k", [1, 333])
def test_it_matches_an_independent_one(name, scale, dtype, k):
    x = awkward(12, k, dtype)
    assert through(x, name, scale).equal(rounded(x, name, None if scale == "token" else scale))


@pytest.mark.parametrize(("name", "error"), [("mxfp8", 1 / 17), ("mxfp4", 1 / 5)])
def test_mx_never_clips_the_largest_value_of_a_block(name, error):
    sizes = torch.arange(0x0080, 0x7F80, dtype=torch.int16).view(torch.bfloat16)[:, None]
    assert ((through(sizes, name) / sizes.double() - 1).abs() <= error + 1e-12).all()


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_mx_values_stay_as_they_are(name):
    values = Operand(name, 9, 100).values
    assert through(values, name).equal(values)


@pytest.mark.parametrize(("name", "scale"), KINDS)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_what_is_not_finite_stays_in_its_token(name, scale, bad):
    x = torch.ones(2, 64)
    x[0, 40] = bad
    values = through(x, name, scale)
    assert values[1].equal(through(x[1:], name, scale)[0])
    if bad == -torch.inf and scale != "token":
        assert values[0, 40] == -6 * 448 * torch.tensor(scale).double()
    else:
        assert values[0, 32 : 32 + BLOCKS[name]].isnan().all()


def test_the_earlier_of_two_fp4_codes_is_the_low_nibble():
    codes, scales = quantize_blocks(torch.tensor([[1.0, -12, 4]]), get_activations("mxfp4")[0])
    assert (codes.tolist(), scales.tolist()) == ([[0xF1, 0x04]], [[128]])

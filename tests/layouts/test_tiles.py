"""The GPU layout, byte by byte, against the fragment layout of `mma.m16n8k16` in the PTX manual."""

from itertools import product

import pytest
import torch

from packmul.formats import FLOAT_DTYPES, FORMATS, Quantized, Scheme
from packmul.layouts.placement import Placement
from packmul.layouts.row_scales import has_wide_scales, headroom, split_scales
from packmul.layouts.text import layout_from_text, layout_to_text
from packmul.layouts.tiles import TiledLayout
from tests.weight.samples import BITS, sample


def tiles_of(format, group_size):
    """A sample of 2 by 2 weight tiles, those as `[k-tile][m16][byte]`, and its row scales."""
    s = sample(32, 256, format, group_size, torch.float16, zeros=True)
    layout = TiledLayout(Scheme(FORMATS[format], group_size, torch.float16, True), 32, 256)
    data = torch.empty(layout.nbytes, dtype=torch.uint8)
    layout.write(data, 0, Quantized(s.codes, s.scales, s.zeros))
    return s, data[: -4 * 32].view(2, 2, -1), data[-4 * 32 :].view(torch.float32)


@pytest.mark.parametrize(("format", "bits"), BITS.items())
def test_each_lane_finds_its_fragments_in_its_own_words(format, bits):
    s, tiles, _ = tiles_of(format, 128)
    codes = s.codes.tolist()
    words = tiles[..., : 256 * bits].contiguous().view(torch.int32).view(2, 2, -1, 32, 4).tolist()
    for k_tile, m16, lane, step, register, half in product(*map(range, (2, 2, 32, 8, 4, 2))):
        row = lane // 4 + 8 * (register % 2)
        column = 2 * (lane % 4) + 8 * (register // 2) + half
        channel, k = 16 * m16 + 2 * (row % 8) + row // 8, 128 * k_tile + 16 * step + column
        word, field = divmod(4 * step + register, 16 // bits)
        found = words[k_tile][m16][word // 4][lane][word % 4] >> (16 * half + bits * field)
        assert found % 2**bits == codes[channel][k]


def test_scales_and_zeros_follow_the_codes_by_pair_of_channels():
    s, tiles, row_scales = tiles_of("int4", 32)
    scales = tiles[..., 1024:1152].contiguous().view(torch.float16).view(2, 2, 8, 4, 2)
    zeros = tiles[..., 1152:].view(2, 2, 8, 4, 2)
    for place in product(*map(range, scales.shape)):
        k_tile, m16, pair, group, side = place
        source = 16 * m16 + 2 * pair + side, 4 * k_tile + group
        assert (scales[place], zeros[place]) == (s.scales[source], s.zeros[source])
    assert (row_scales == 1).all()


def test_the_scale_of_a_whole_row_is_its_row_scale():
    s, tiles, row_scales = tiles_of("int4", None)
    assert tiles.shape[-1] == 1024 + 16
    assert row_scales.equal(s.scales[:, 0].float())


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_bit_of_a_lanes_words_has_one_owner(format):
    places = [place for register in Placement(format, 16).places() for place in register]
    assert sorted(places) == list(product(range(2 * format.bits), range(16)))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_row_scales_bring_scales_of_any_size_into_float16_exactly(format, dtype):
    powers = torch.arange(-149, 127).double().exp2()[:, None]
    scales = (powers * torch.tensor([1.9921875, -1.0, 0.0, 0.013])).to(dtype)
    scales = scales[scales.isfinite().all(1)]
    rows = Quantized(torch.zeros(len(scales), 128, dtype=torch.uint8), scales)
    split = split_scales(Scheme(format, 32, dtype, False), rows)

    assert (split.rows.scales.double() * split.powers[:, None]).equal(scales.double())
    assert (torch.frexp(split.powers).mantissa == 0.5).all()
    ordinary = (scales[:, 0].double() > 2.0**-120) & (scales[:, 0].double() < 2.0**120)
    if format.name == "fp8_e5m2":  # its values alone span fp16, so no row scale may enlarge them
        ordinary &= scales[:, 0].double() < 1
    assert not split.wide[ordinary & (scales[:, 3].double() > 2.0**-14)].any()
    usable = split.rows.scales[~split.wide].double()
    assert (usable.abs() * 2.0 ** headroom(format) < 65504).all()
    assert ((usable.half() - usable).abs() <= usable.abs() * 2.0**-11 + 2.0**-25).all()


@pytest.mark.parametrize(("code", "wide"), [(0, False), (8, False), (1, True)])
def test_the_least_e8m0_scale_counts_only_if_its_group_holds_something(code, wide):
    scheme = Scheme(FORMATS["mxfp4"], 32, torch.float8_e8m0fnu, False)
    scales = torch.tensor([[120, 0]], dtype=torch.uint8).view(scheme.scale_dtype)
    codes = torch.tensor([[3] * 32 + [0] * 31 + [code]], dtype=torch.uint8)
    assert has_wide_scales(scheme, Quantized(codes, scales)) == wide


@pytest.mark.parametrize(
    ("row", "dtype", "wide"),
    [
        ([0.0, 0.0], torch.bfloat16, False),
        ([1.0, 2.0**-20], torch.bfloat16, False),
        ([1e30, 1e-30], torch.bfloat16, True),
        ([1.0, 1e-12], torch.float32, False),
        ([65504.0, 2.0**-24], torch.float16, True),
    ],
)
def test_a_row_that_no_row_scale_serves_is_wide_and_still_reads_back(row, dtype, wide):
    scheme, scales = Scheme(FORMATS["int4"], 32, dtype, False), torch.tensor([row], dtype=dtype)
    rows = Quantized(torch.zeros(1, 64, dtype=torch.uint8), scales)
    assert has_wide_scales(scheme, rows) == wide
    layout = TiledLayout(scheme, 1, 64)
    data = torch.empty(layout.nbytes, dtype=torch.uint8)
    layout.write(data, 0, rows)
    assert layout.read(data, 0, 1).scales.equal(scales)


def test_the_text_that_exported_programs_hold_still_names_this_layout():
    text = (
        "RecordLayout int4 float16 group_size=128 has_zeros=False zero_kind='integer' "
        "n=32 k=256 wide_scales=False widens_x=False"
    )
    layout = layout_from_text(text)
    assert (type(layout), layout.m16_tiles, layout.k_tiles) == (TiledLayout, 2, 2)
    assert layout.arrangement == "fragments"
    assert layout_to_text(layout).startswith(text)

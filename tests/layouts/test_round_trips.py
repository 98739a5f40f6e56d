from dataclasses import replace

import pytest
import torch

from packmul.formats import FLOAT_DTYPES, FORMATS, Quantized, Scheme
from packmul.layouts.base import Layout, row_ranges
from packmul.layouts.panels import PanelLayout, native_width, suits_panels
from packmul.layouts.rows import RowLayout
from packmul.layouts.text import layout_from_text, layout_to_text
from packmul.layouts.tiles import TiledLayout
from tests.weight.samples import sample
from tests.weight.variants import each_variant, variant

SCHEMES = [
    Scheme(format, size, dtype, zeros)
    for format in (FORMATS["int4"], FORMATS["int8"])
    for size in (32, 64, 128, None)
    for dtype in FLOAT_DTYPES
    for zeros in (False, True)
]


def layouts(scheme, n, k):
    panels = [PanelLayout(scheme, n, k, width) for width in (32, 64) if suits_panels(scheme)]
    return [RowLayout(scheme, n, k), TiledLayout(scheme, n, k), *panels]


def written(layout, rows, step, poison):
    data = torch.full((layout.nbytes,), poison, dtype=torch.uint8)
    for start in reversed(range(0, layout.n, step)):
        layout.write(data, start, rows.take(slice(start, start + step)))
    return data


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_reading_gives_back_what_was_written(scheme):
    for n, k in [(1, 1), (17, 33), (64, 128), (150, 300)]:
        s = sample(
            n, k, scheme.format.name, scheme.group_size, scheme.scale_dtype, scheme.has_zeros
        )
        rows = Quantized(s.codes, s.scales, s.zeros)
        for layout in layouts(scheme, n, k):
            data = written(layout, rows, n, poison=0)
            # Every byte is written, padding too, however the rows are cut up.
            assert data.equal(written(layout, rows, Layout.ROW_ALIGNMENT, poison=255))
            for start, stop in [(0, n), (0, min(64, n)), ((n - 1) // 64 * 64, n)]:
                expected = rows.take(slice(start, stop))
                torch.testing.assert_close(layout.read(data, start, stop), expected, rtol=0, atol=0)


@each_variant
def test_every_kind_of_scheme_is_read_back_and_has_a_text(name):
    for n, k in [(1, 1), (17, 33), (150, 300)]:
        w = variant(name, n, k).pack()
        rows = Quantized.cat(list(w._blocks()))
        for layout in layouts(w._layout.scheme, n, w._layout.k):
            assert layout_from_text(layout_to_text(layout)) == layout
            data = written(layout, rows, n, poison=0)
            assert data.equal(written(layout, rows, Layout.ROW_ALIGNMENT, poison=255))
            start = (n - 1) // 64 * 64
            found, expected = layout.read(data, start, n), rows.take(slice(start, n))
            for ours, right in zip(found, expected, strict=True):
                assert ours is right or (ours.dtype, ours.tolist()) == (right.dtype, right.tolist())


def test_text_names_each_layout_and_reads_back():
    plain = [layout for scheme in SCHEMES for layout in layouts(scheme, 17, 33)]
    every = plain + [replace(layout, wide_scales=True) for layout in plain]
    assert [layout_from_text(layout_to_text(layout)) for layout in every] == every


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (4104, 576), (130, 2**20), (65536, 4096)])
def test_row_ranges_are_aligned_and_cover_each_row_once(n, k, device):
    ranges = row_ranges(n, k, torch.device(device))
    assert [row for rows in ranges for row in range(rows.start, rows.stop)] == list(range(n))
    assert all(rows.start % Layout.ROW_ALIGNMENT == 0 for rows in ranges)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1024, 4096), (4096, 14336), (28672, 8192)])
def test_layouts_are_within_two_percent_of_codes_and_scales(n, k):
    for scheme in SCHEMES:
        per_group = scheme.scale_dtype.itemsize + scheme.has_zeros
        least = n * k * scheme.format.bits // 8 + n * scheme.groups(k) * per_group
        for layout in layouts(scheme, n, k):
            assert least <= layout.nbytes <= 1.02 * least, layout


def test_panels_are_recognised_wherever_aten_has_its_x86_kernel():
    widths = {"AVX512": 64, "AVX2": 32}
    assert native_width() == widths.get(torch.backends.cpu.get_cpu_capability())

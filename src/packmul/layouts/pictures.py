"""Draws a weight tile as SVG or LaTeX: its bytes, and the lane and bits that hold each code."""

import colorsys
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple
from xml.sax.saxutils import escape

from packmul.formats import Scheme
from packmul.layouts.row_scales import is_table
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, WeightTile, usual_arrangement

_SHOWN_K = 32  # later steps repeat the pattern in later words
_CELL_PIXELS = 32
_WIDTH = _SHOWN_K + 2


class Place(NamedTuple):
    """Where a code's lowest bit lies."""

    lane: int
    word: int  # of that lane's
    bit: int


class Box(NamedTuple):
    """A box is measured in cells, from the top left. One without a fill is a label."""

    x: float
    y: float
    width: float
    lines: tuple[str, ...]
    fill: str | None = None


def places(scheme: Scheme) -> dict[tuple[int, int], Place]:
    """Returns the place of each code, by its channel and its k."""
    found, placement = {}, WeightTile(scheme).placement
    for lane, (register, bits), cell in product(
        range(32), enumerate(placement.places()), range(placement.cells)
    ):
        channel, offset = (cell, register % 2) if is_table(scheme.format) else (register % 2, cell)
        k = (register // 2 * 4 + lane % 4) * placement.cells + offset
        word, bit = bits[0][0], placement.cell_bits * cell + bits[0][1]
        if usual_arrangement(scheme) in ("selectors", "folded"):
            word, bit = register // 4 * 2 + channel, 16 * (register // 2 % 2) + 4 * cell
        found[lane // 4 * 2 + channel, k] = Place(lane, word, bit)
    return found


def svg(scheme: Scheme) -> str:
    boxes, unit = list(_boxes(scheme)), _CELL_PIXELS
    size = f'width="{unit * _WIDTH}" height="{unit * (boxes[-1].y + 1.5):g}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
        'text-anchor="middle" dominant-baseline="central">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for x, y, width, texts, fill in boxes:
        if fill:
            lines.append(
                f'<rect x="{unit * x:g}" y="{unit * y:g}" width="{unit * width:g}" '
                f'height="{unit}" fill="#{fill}" stroke="white"/>'
            )
        for i, text in enumerate(texts, 1):
            centre = f'x="{unit * (x + width / 2):g}" y="{unit * (y + i / (len(texts) + 1)):.0f}"'
            lines.append(f'<text {centre} font-size="{10 if fill else 13}">{escape(text)}</text>')
    return "\n".join([*lines, "</svg>\n"])


def latex(scheme: Scheme) -> str:
    lines = [
        r"\documentclass[tikz,border=4pt]{standalone}",
        r"\begin{document}",
        r"\begin{tikzpicture}[x=8mm,y=-8mm,align=center]",
    ]
    for x, y, width, texts, fill in _boxes(scheme):
        if fill:
            lines.append(
                rf"\definecolor{{cell}}{{HTML}}{{{fill}}}"
                rf"\filldraw[fill=cell,draw=white] ({x:g},{y:g}) rectangle ++({width:g},1);"
            )
        font, text = r"\tiny" if fill else r"\small", r"\\".join(texts).replace("_", r"\_")
        lines.append(rf"\node[font={font}] at ({x + width / 2:g},{y + 0.5:g}) {{{text}}};")
    return "\n".join([*lines, r"\end{tikzpicture}", r"\end{document}", ""])


def _boxes(scheme: Scheme) -> Iterator[Box]:
    tile = WeightTile(scheme)
    title = f"A weight tile of {MMA_CHANNELS} channels by {TILE_K} of K: {scheme}"
    yield Box(0, 0.25, _WIDTH, (title,))
    starts = range(0, tile.code_bytes, 512)
    sections = [(f"codes, chunk {at // 512}", min(512, tile.code_bytes - at)) for at in starts]
    sections += [(name, section.nbytes) for name, section in tile.sections.items()]
    width, start = _SHOWN_K / len(sections), 0
    for i, (name, size) in enumerate(sections):
        span = f"bytes {start} to {start + size - 1}"
        yield Box(1.5 + i * width, 1.25, width, (name, span), "DDDDDD")
        start += size

    legend = "Channels run down and k across. A cell shows its lane, and below it word:bit."
    yield Box(0, 2.75, _WIDTH, (f"{legend} A lane has up to four words in each chunk.",))
    for k in range(_SHOWN_K):
        yield Box(1.5 + k, 3.6, 1, (str(k),))
    where = places(scheme)
    for channel in range(MMA_CHANNELS):
        yield Box(0.4, 4.5 + channel, 1, (str(channel),))
        for k in range(_SHOWN_K):
            lane, word, bit = where[channel, k]
            yield Box(1.5 + k, 4.5 + channel, 1, (f"T{lane}", f"{word}:{bit}"), _colour(lane))


def _colour(lane: int) -> str:
    """There is a hue for each pair of channels, and a shade for each of its four lanes."""
    shades = colorsys.hls_to_rgb(lane // 4 * 3 % 8 / 8, 0.9 - 0.06 * (lane % 4), 0.7)
    return "".join(f"{round(255 * shade):02X}" for shade in shades)

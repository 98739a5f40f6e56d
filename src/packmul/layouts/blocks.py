"""Finds the FP8 weights whose rows share their scales, and stores each such scale only once.

Block FP8 has a scale for every 128 by 128 weights. A scheme knows only groups within a row, so
that slicing and joining need no other case. What counts for a kernel is seen from the scales: in
each *span* of 64 channels, the even channels must share theirs, and so must the odd ones. That
still holds after gate and up have been interleaved, or a block has been cut in half.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from packmul.formats import FloatFormat, Quantized, Scheme
from packmul.layouts import row_scales
from packmul.layouts.base import Layout
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout

SPAN = 64
assert Layout.ROW_ALIGNMENT % SPAN == 0


def may_have_blocks(scheme: Scheme) -> bool:
    """Tells whether the codes are an MMA's operand as they lie, with one scale for a k-tile."""
    format, size = scheme.format, scheme.group_size
    is_operand = isinstance(format, FloatFormat) and format.bits == 8 and bool(scheme.activations)
    return is_operand and size is not None and size % TILE_K == 0 and scheme.outer is None


def rows_fit(scheme: Scheme, parts: Iterable[Quantized]) -> bool:
    """Tells whether these parts of a matrix, which each begin a span, can be stored in blocks."""
    splits = (row_scales.split_scales(scheme, rows) for rows in parts)
    return all(_shared(s.rows.scales.view(torch.uint8)) and _shared(s.powers) for s in splits)


def has_blocks(layout: TiledLayout, matrices: list[Tensor]) -> bool:
    """Tells whether these packed matrices should move into the arrangement `blocks`.

    A weight with one scale throughout is probably blank, and must keep room for any others.
    """
    varies = False
    for data in matrices:
        tiles, row_values = layout.views(data, 0, layout.n)
        entries = tiles[..., layout.weight_tile.code_bytes :].unflatten(2, (MMA_CHANNELS, -1))
        scales = entries.flatten(1, 2).movedim(1, 0)[: layout.n]  # [channel, k-tile, byte]
        powers = row_values.T[: layout.n]
        if not (_shared(scales) and _shared(powers)):
            return False
        varies = varies or bool((scales != scales[0, 0]).any() | (powers != powers[0]).any())
    return varies


def move(old: TiledLayout, source: Tensor, new: TiledLayout, target: Tensor) -> None:
    """Writes one matrix of such a weight in blocks, with no temporary."""
    (tiles, row_values), end = old.views(source, 0, old.n), old.weight_tile.code_bytes
    new_tiles, new_row_values = new.views(target, 0, new.n)
    # [step, lane, r] -> [step, r, lane]
    words = tiles[..., :end].view(torch.int32).unflatten(2, (-1, 32, 4)).transpose(3, 4)
    new_tiles[..., :end].view(torch.int32).view(words.shape).copy_(words)
    stop = end + 2 * old.scheme.scale_dtype.itemsize  # the scales of the first pair of channels
    new_tiles[..., end:stop], new_tiles[..., stop:] = tiles[..., end:stop], 0
    new_row_values.copy_(row_values)


def _shared(values: Tensor) -> bool:
    """Tells whether each row of `values` equals the first of its span that has its parity."""
    rows = torch.arange(len(values), device=values.device)
    return values.equal(values[rows - rows % SPAN + rows % 2])

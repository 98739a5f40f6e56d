"""Makes experts several at a time.

Packing or quantizing a matrix is a hundred or more small launches, whatever its size. One at a
time, the 12,000 matrices of a model with 128 experts a layer would take a GPU minutes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch

from packmul.layouts.blocks import SPAN
from packmul.layouts.tiles import MMA_CHANNELS, TiledLayout
from packmul.weight.storage import allocate, publish
from packmul.weight.tensor import LayoutCell, Weight

_CHUNK_ELEMENTS = 1 << 27  # each is a byte while it is unpacked


def stack_in_chunks(experts: int, n: int, k: int, make: Callable[[slice], Weight]) -> Weight:
    """`make` gives some of the experts as one matrix, each below the one before."""
    step = max(1, _CHUNK_ELEMENTS // (n * k))
    chunks = [slice(first, min(first + step, experts)) for first in range(0, experts, step)]
    first = make(chunks[0])

    def one_by_one() -> Weight:
        talls = [first, *map(make, chunks[1:])]
        matrices = [w[row : row + n] for w in talls for row in range(0, len(w), n)]
        return cast(Weight, torch.stack(matrices))

    if not isinstance(first._layout, TiledLayout) or first._order:
        return one_by_one()
    if n % (SPAN if first._layout.arrangement == "blocks" else MMA_CHANNELS):
        return one_by_one()

    # No weight tile holds rows of two experts, so they only need to be moved.
    layout, inner = replace(first._layout, n=n), first._inner()
    inner["_packed"] = packed = allocate(layout, (experts,), first.device)
    for chunk in chunks:
        tall = first if chunk is chunks[0] else make(chunk)
        source = cast(TiledLayout, tall._layout)
        if source.arrangement != layout.arrangement:  # only some experts have blocks
            return one_by_one()
        layout = replace(layout, wide_scales=layout.wide_scales or source.wide_scales)
        assert replace(source, n=n, wide_scales=layout.wide_scales) == layout
        count, end = chunk.stop - chunk.start, layout.row_scales_offset
        tiles, row_values = source.views(tall._packed, 0, source.n)
        tiles = tiles.reshape(layout.k_tiles, count, -1).transpose(0, 1)
        row_values = row_values.unflatten(1, (count, n)).transpose(0, 1)
        packed[chunk, :end].view(tiles.shape).copy_(tiles)
        packed[chunk, end : layout.nbytes] = row_values.flatten(1).contiguous().view(torch.uint8)
    publish(packed, layout)
    return Weight(inner, LayoutCell(layout, k), first.dtype)

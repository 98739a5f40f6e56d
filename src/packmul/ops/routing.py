"""Tells a grouped kernel which expert each row belongs to, without the host ever knowing."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from packmul.kernels.moe.routing import (
    M_TILE_WORDS,
    ROUTING,
    SORTING,
    SPREADING,
    Grouping,
    max_m_tiles,
    sort_program,
    sort_shape,
    spread_program,
    spread_shape,
)
from packmul.ops import calls
from packmul.ops.strides import COPY_BYTES, aligned_rows, padded
from packmul.runtime import Gpu

_WORD_BYTES = 4


class Routing(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def grouping(self) -> Grouping: ...

    def pack(self, gpu: Gpu, call: calls.Call, data: Tensor) -> bytes:
        """`Routing` in routing.cuh, for this call on these experts."""


class ByOffsets:
    """Rows that are in the order of their experts already."""

    def __init__(self, offsets: Tensor, rows: int) -> None:
        self.rows, self.grouping, self._offsets = rows, Grouping(len(offsets)), offsets.contiguous()

    def pack(self, gpu: Gpu, call: calls.Call, data: Tensor) -> bytes:
        """First launches the kernel that cuts the rows to suit the call's tile."""
        offsets, experts, kernel = self._offsets, self.grouping.experts, call.kernel
        self._list = offsets.new_empty(M_TILE_WORDS * (1 + call.m_tiles), dtype=torch.int32)
        pieces = self._list.data_ptr()
        # A reduction over tokens has a slot for every piece that there could be.
        least = call.m_tiles if kernel.types.epilogue.needs_empty_tiles() else 0
        lists = pieces, kernel.config.tokens, least, 0, 0, 0
        sizes = self.rows, experts, 1, 0
        sort, _ = _sorter(gpu, 0, experts)
        sort(SORTING.pack(offsets.data_ptr(), offsets.itemsize, 0, 0, *sizes, *lists))
        return ROUTING.pack(pieces, 0, 0, 0, data.stride(0), experts, 1)


def by_offsets(offsets: Tensor | None, x: Tensor) -> ByOffsets | None:
    return None if offsets is None else ByOffsets(offsets, len(x))


class ByIds(NamedTuple):
    """A row for each id. The matmul must have the tile that `route` was told of."""

    rows: int
    grouping: Grouping
    ids: Tensor
    top_k: int  # rows for each one of x
    workspace: Tensor | None = None
    pieces: int = 0  # its address in the workspace, as is the next
    sources: int = 0

    def pack(self, gpu: Gpu, call: calls.Call, data: Tensor) -> bytes:
        ids = self.ids.data_ptr(), self.ids.itemsize
        sizes = data.stride(0), self.grouping.experts, self.top_k
        return ROUTING.pack(self.pieces, self.sources, *ids, *sizes)


def route(
    gpu: Gpu, ids: Tensor, grouping: Grouping, tiles: tuple[int, int]
) -> tuple[ByIds, ByIds, int]:
    """For the two matmuls of a layer. `grouping` is the first one's; the second never gathers.

    Also returns the address of each id's row, or 0 if rows stay in the order of the ids.
    """
    rows, top_k, in_order = ids.numel(), ids.shape[-1], grouping._replace(gathers=False)
    if not grouping.sorted:
        return ByIds(rows, grouping, ids, top_k), ByIds(rows, in_order, ids, 1), 0

    words = [M_TILE_WORDS * (1 + max_m_tiles(rows, tile, grouping)) for tile in tiles]
    workspace = ids.new_empty(sum(words) + 2 * rows, dtype=torch.int32)
    first = workspace.data_ptr()
    second, places = first + _WORD_BYTES * words[0], first + _WORD_BYTES * sum(words)
    sources = places + _WORD_BYTES * rows
    sort, blocks = _sorter(gpu, rows, grouping.experts)
    sizes = rows, grouping.experts, top_k, -(-rows // blocks)
    lists = first, tiles[0], 0, second, tiles[1], 0
    sort(SORTING.pack(ids.data_ptr(), ids.itemsize, places, sources, *sizes, *lists))
    return (
        ByIds(rows, grouping, ids, top_k, workspace, first, sources),
        ByIds(rows, in_order, ids, 1, workspace, second),
        places,
    )


def spread(gpu: Gpu, x: Tensor, places: int, top_k: int) -> Tensor:
    """A copy of its token for each row. Those that no id was given are left as they are."""
    tokens, k = x.shape
    x, columns = aligned_rows(x, tokens, k), padded(k, x.itemsize)
    vectors = columns * x.itemsize // COPY_BYTES
    if (launch := calls.find(key := (gpu, spread, tokens, vectors))) is None:
        shape = spread_shape(gpu.hardware, tokens, vectors)
        launch = calls.keep(key, calls.helper(gpu, spread_program(), shape))
    rows, pitch = x.new_empty(tokens * top_k, columns), x.stride(0) * x.itemsize
    launch(SPREADING.pack(x.data_ptr(), rows.data_ptr(), places, pitch, vectors, top_k))
    return rows if columns == k else rows[:, :k]


def _sorter(gpu: Gpu, ids: int, experts: int) -> tuple[Callable[[bytes], None], int]:
    """The launch of sort.cuh, and its blocks."""
    key = gpu, _sorter, ids, experts
    sorter: tuple[Callable[[bytes], None], int] | None = calls.find(key)
    if sorter is None:
        shape = sort_shape(gpu.hardware, ids, experts)
        sorter = calls.keep(key, (calls.helper(gpu, sort_program(), shape), shape.blocks))
    return sorter

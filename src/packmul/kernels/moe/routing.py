"""Launches sort.cuh and permute.cuh, by which rows find their experts without the host knowing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from packmul.kernels.gemm.base import LENGTH_STEP
from packmul.kernels.launch import COPY_BYTES, Arguments, Buffer, Recipe, Struct, pack, small_kernel
from packmul.runtime import LaunchShape

# routing.cuh declares these two, since they have methods.
INDICES = Struct("Indices", data="const void*", bytes="i64")
ROUTING = Struct(
    "Routing",
    m_tiles="const MTiles*",
    sources="const int*",
    ids="Indices",
    expert_bytes="i64",
    experts="int",
    top_k="int",
    is_settled="int",
)

_LISTING = Struct(
    "Listing",
    m_tiles="MTiles*",  # or null
    tile_rows="int",
    least_count="int",  # to which the list is filled up with empty M-tiles
)
_SORTING = Struct(
    "Sorting",
    indices="Indices",
    places="int*",  # for each id, its row or -1; null if the indices are offsets
    sources="int*",  # for each row, its token
    rows="int",
    experts="int",
    top_k="int",
    share="int",  # of the ids, for each CTA
    listings="Listing[2]",
)
_PERMUTING = Struct(
    "Permuting",
    x="const u8*",
    rows="uint4*",
    places="const int*",  # for each id, its row or -1
    x_pitch="i64",  # in bytes
    vectors="u32",  # of 16 bytes, in a row
    top_k="u32",
)

_M_TILE_WORDS = 4  # a list has one more entry, for its count
_SORT_WARPS = 16
_GROUP_BYTES = 16
_PERMUTE_THREADS = 128


class Grouping(NamedTuple):
    """What the host knows of a grouped matmul's rows."""

    experts: int
    sorted: bool = True  # if not, each row is an M-tile of its own
    gathers: bool = False


class Routing(NamedTuple):
    """Where a grouped matmul learns the expert of each row. routing.cuh explains the fields."""

    m_tiles: Buffer | None = None
    sources: Buffer | None = None
    ids: Buffer | None = None
    top_k: int = 1
    is_settled: bool = False

    def pack(self, data: Buffer) -> Arguments:
        """`data` is the packed weight, with a row for each expert."""
        return ROUTING(
            m_tiles=self.m_tiles,
            sources=self.sources,
            ids=indices(self.ids),
            expert_bytes=data.strides[0],
            experts=data.shape[0],
            top_k=self.top_k,
            is_settled=self.is_settled,
        )


def indices(buffer: Buffer | None) -> Arguments:
    return INDICES(data=buffer, bytes=buffer.dtype.itemsize if buffer else 0)


NO_ROUTING = ROUTING(
    m_tiles=None, sources=None, ids=indices(None), expert_bytes=0, experts=0, top_k=0, is_settled=0
)


def max_m_tiles(m: int, tile_tokens: int, grouping: Grouping | None) -> int:
    """Returns the most M-tiles that `m` rows can fall into, whatever their routing."""
    if grouping is None:
        return -(-m // tile_tokens)
    if not grouping.sorted:
        return m
    groups = min(m, grouping.experts + 1)  # offsets may leave rows over
    return (m + groups * (tile_tokens - 1)) // tile_tokens


def cut_rows(
    recipe: Recipe, offsets: Buffer, rows: int, tile: int, fills_up: bool = False
) -> Routing:
    """Lists the M-tiles of rows that are in the order of their experts already.

    With `fills_up` the list has as many as there could be, which a reduction over tokens needs.
    """
    (m_tiles,) = _sort(recipe, offsets, None, None, rows, offsets.shape[0], [tile], fills_up)
    return Routing(m_tiles)


def sort_ids(
    recipe: Recipe, ids: Buffer, grouping: Grouping, tiles: Sequence[int]
) -> tuple[Routing, Routing, Buffer | None]:
    """Gives each id a row, and returns the routings of a layer's two matmuls, and those rows.

    The rows are None if they stay in the order of the ids. The second matmul never gathers.
    """
    top_k = ids.shape[-1]
    if not grouping.sorted:
        return Routing(ids=ids, top_k=top_k), Routing(ids=ids, is_settled=True), None
    rows = ids.rows * top_k
    places, sources = (recipe.temporary((rows,), torch.int32) for _ in range(2))
    first, second = _sort(recipe, ids, places, sources, rows, grouping.experts, tiles, False)
    return Routing(first, sources, ids, top_k), Routing(second, None, ids, is_settled=True), places


def permute(recipe: Recipe, x: Buffer, places: Buffer, top_k: int) -> Buffer:
    """Returns a copy of its token for each row. Rows that no id was given hold anything."""
    x, hardware = recipe.aligned_rows(x), recipe.hardware
    tokens, columns = x.shape
    rows = recipe.temporary((tokens * top_k, columns), x.dtype)
    vectors = rows.pitch // COPY_BYTES
    source = "ptx/types.cuh", _PERMUTING, "moe/permute.cuh"
    ctas = tokens * -(-vectors // _PERMUTE_THREADS)
    recipe.launch(
        small_kernel(hardware, "permute", {"kThreads": _PERMUTE_THREADS}, *source),
        LaunchShape(ctas, _PERMUTE_THREADS, dependent=hardware.has_tma),
        _PERMUTING(x=x, rows=rows, places=places, x_pitch=x.pitch, vectors=vectors, top_k=top_k),
    )
    return rows


def _sort(
    recipe: Recipe,
    given: Buffer,
    places: Buffer | None,
    sources: Buffer | None,
    rows: int,
    experts: int,
    tiles: Sequence[int],
    fills_up: bool,
) -> list[Buffer]:
    """Takes ids, or offsets if there are no `places`. Returns a list of M-tiles for each tile."""
    hardware, threads = recipe.hardware, 32 * _SORT_WARPS
    lists, listings = [], [_LISTING(m_tiles=None, tile_rows=0, least_count=0)] * 2
    for i, tile in enumerate(tiles):
        count = max_m_tiles(rows, tile, Grouping(experts))
        lists.append(recipe.temporary((1 + count, _M_TILE_WORDS), torch.int32))
        listings[i] = _LISTING(m_tiles=lists[i], tile_rows=tile, least_count=count * fills_up)
    # Every CTA reads all ids, so more CTAs only share the scattered writes.
    ctas = max(2, min(-(-rows // threads), hardware.sms // 4)) if places else 1
    source = "moe/routing.cuh", _LISTING, _SORTING, "moe/sort.cuh"
    recipe.launch(
        small_kernel(
            hardware, "sort", {"kWarps": _SORT_WARPS, "kLengthStep": LENGTH_STEP}, *source
        ),
        LaunchShape(ctas, threads, _GROUP_BYTES * (experts + 1), dependent=hardware.has_tma),
        _SORTING(
            indices=indices(given),
            places=places,
            sources=sources,
            rows=rows,
            experts=experts,
            top_k=given.shape[-1] if places else 1,
            share=-(-rows // ctas) if places else 0,
            listings=pack(("Listing", each) for each in listings),
        ),
    )
    return lists

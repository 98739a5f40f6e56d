"""Slices and concatenations. Both copy, and both keep every value exactly."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packmul.formats import GROUP_SIZES, Quantized
from packmul.layouts.base import row_ranges
from packmul.weight.checks import check_matrix
from packmul.weight.create import from_blocks
from packmul.weight.tensor import Weight, implements, unsupported


# Above the dispatcher, where torch would record the result as a view and keep its base alive.
@implements(Tensor.__getitem__)
def _slice(w: Tensor, index: object) -> Weight:
    if not isinstance(w, Weight):
        raise unsupported("use as an index")
    layout = w._layout
    rows, columns = _ranges(index, layout.n, layout.k)
    size = layout.scheme.group_size
    if size is not None and columns[0] // size != columns[-1] // size:
        size = _largest_group(size, [columns.start], f"the slice starts at column {columns.start}")

    def blocks() -> Iterator[Quantized]:
        for span in row_ranges(layout.n, layout.k, w.device):
            first = max(span.start + (rows.start - span.start) % rows.step, rows.start)
            stop = min(span.stop, rows.stop)
            if first < stop:
                block = layout.read(w._packed, span.start, span.stop)
                block = block.take(slice(first - span.start, stop - span.start, rows.step))
                yield _regroup(block, layout.scheme.group_size, size, columns)

    scheme = replace(layout.scheme, group_size=size)
    return from_blocks(scheme, len(rows), len(columns), blocks(), w.dtype, w.device)


@implements(torch.cat, torch.concat, torch.concatenate)
def _cat(tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Weight:
    dim = others.pop("axis", dim)
    if others.get("out") is not None:
        raise unsupported("cat with out")
    weights = [w for w in tensors if isinstance(w, Weight)]
    if len(weights) != len(tensors):
        raise unsupported("cat with a dense tensor")
    if dim not in (0, 1, -1, -2):
        raise IndexError(f"dim is {dim!r}; weights are joined along 0 (rows) or 1 (columns)")
    dim, first = dim % 2, weights[0]
    for i, w in enumerate(weights):
        if _kind(w, dim) != _kind(first, dim):
            raise ValueError(
                f"tensors[{i}] is {w!r} but tensors[0] is {first!r}; only their group sizes and "
                f"their sizes along dim {dim} may differ"
            )
    lengths = [w.shape[dim] for w in weights]
    n, k = (sum(lengths), first.shape[1]) if dim == 0 else (first.shape[0], sum(lengths))
    check_matrix("the result", (n, k))
    size = min(filter(None, (w._layout.scheme.group_size for w in weights)), default=None)
    if dim == 1 and len(weights) > 1:
        size = _largest_group(size, lengths[:-1], f"the weights have {lengths} columns")

    def read(w: Weight, span: slice) -> Quantized:
        block = w._layout.read(w._packed, span.start, span.stop)
        return _regroup(block, w._layout.scheme.group_size, size, range(w._layout.k))

    if dim == 0:
        blocks = (read(w, span) for w in weights for span in row_ranges(len(w), k, w.device))
    else:
        spans = row_ranges(n, k, first.device)
        blocks = (Quantized.cat([read(w, span) for w in weights], 1) for span in spans)
    scheme = replace(first._layout.scheme, group_size=size)
    return from_blocks(scheme, n, k, blocks, first.dtype, first.device)


def _kind(w: Weight, dim: int) -> tuple[object, ...]:
    """What weights must share to be joined along `dim`."""
    return replace(w._layout.scheme, group_size=None), w.shape[1 - dim], w.dtype, w.device


def _ranges(index: object, n: int, k: int) -> tuple[range, range]:
    parts: list[Any] = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    del parts[at : at + 1]
    parts[at:at] = [slice(None)] * (2 - len(parts))
    if len(parts) != 2 or not all(isinstance(part, slice) for part in parts):
        raise unsupported(f"the index {index!r}, only slices such as w[:512] and w[:, 128:]")
    rows, columns = range(*parts[0].indices(n)), range(*parts[1].indices(k))
    if rows.step < 1 or columns.step != 1:
        raise ValueError(f"index is {index!r}; rows need a positive step, and columns a step of 1")
    check_matrix("the slice", (len(rows), len(columns)))
    return rows, columns


def _largest_group(limit: int | None, cuts: Sequence[int], situation: str) -> int:
    """The largest group size, up to `limit`, that has a boundary at each of `cuts`."""
    for size in sorted(GROUP_SIZES, reverse=True):
        if size <= (limit or size) and all(cut % size == 0 for cut in cuts):
            return size
    raise ValueError(
        f"{situation}, which cuts a group; it can only be cut at a multiple of {min(GROUP_SIZES)}"
    )


def _regroup(block: Quantized, old: int | None, new: int | None, columns: range) -> Quantized:
    """These columns in groups of `new`, each of which lies inside one of the `old` groups."""
    starts = torch.arange(
        columns.start, columns.stop, new or len(columns), device=block.codes.device
    )
    groups = starts // (old or block.codes.shape[1])
    return Quantized(
        block.codes[:, columns.start : columns.stop],
        block.scales[:, groups],
        None if block.zeros is None else block.zeros[:, groups],
    )

"""Slices and concatenations. Both copy, and both keep every value exactly."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from packmul.formats import GROUP_MULTIPLE, Quantized, Scheme
from packmul.layouts.base import row_ranges
from packmul.weight.checks import check_matrix
from packmul.weight.create import assemble, from_blocks
from packmul.weight.order import same_order
from packmul.weight.regrouping import common_scheme, flattened, regroup
from packmul.weight.tensor import Weight, implements, unsupported


# Above the dispatcher, where torch would record the result as a view and keep its base alive.
@implements(Tensor.__getitem__)
def _slice(w: Tensor, index: object) -> Weight:
    if not isinstance(w, Weight):
        raise unsupported("use as an index")
    old, order = w._layout.scheme, w._order
    rows, columns = _ranges(index, *w.shape)
    n, k, blocks = len(rows), len(columns), _take_rows(w, rows)
    if k == w.shape[1]:
        return assemble(old, n, w._layout.k, blocks, w.dtype, w.device, order)
    if order is not None:
        places = _places(w)[columns.start : columns.stop]
        blocks = (block._replace(codes=block.codes.index_select(1, places)) for block in blocks)
        return from_blocks(old, n, k, blocks, w.dtype, w.device, _groups_of(w, places))

    size, start = old.group_size, columns.start
    if size is None:
        new = old
    else:
        # Columns inside one group need no boundary where they start.
        cut = start - start % size if start // size == columns[-1] // size else start
        new = common_scheme([old], [cut], f"the slice starts at column {start}")
    blocks = (regroup(block, old, new, columns) for block in blocks)
    return assemble(new, n, k, blocks, w.dtype, w.device)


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
        if dim == 0 and not same_order(w._order, first._order):
            raise ValueError(
                f"tensors[{i}] and tensors[0] group their columns differently; to join their rows, "
                "act-order weights must come from the same g_idx"
            )
    length = sum(w.shape[dim] for w in weights)
    check_matrix("the result", (length, first.shape[1]) if dim == 0 else (len(first), length))
    if dim == 0 or len(weights) == 1:
        return _join_rows(weights)
    if any(w._order is not None for w in weights):
        return _join_ordered_columns(weights)
    return _join_columns(weights)


def _join_rows(weights: list[Weight]) -> Weight:
    first, k = weights[0], weights[0]._layout.k
    new = common_scheme([w._layout.scheme for w in weights], [], "")
    blocks = (regroup(b, w._layout.scheme, new, range(k)) for w in weights for b in w._blocks())
    return assemble(new, sum(map(len, weights)), k, blocks, first.dtype, first.device, first._order)


def _join_columns(weights: list[Weight]) -> Weight:
    first, lengths = weights[0], [w.shape[1] for w in weights]
    schemes = [w._layout.scheme for w in weights]
    new = common_scheme(schemes, lengths[:-1], f"the weights have {lengths} columns")

    def read(w: Weight, rows: slice) -> Quantized:
        block = w._layout.read(w._packed, rows.start, rows.stop)
        return regroup(block, w._layout.scheme, new, range(w._layout.k))

    n, k = len(first), sum(lengths)
    spans = row_ranges(n, k, first.device)
    blocks = (_side_by_side(new, [read(w, rows) for w in weights]) for rows in spans)
    return assemble(new, n, k, blocks, first.dtype, first.device)


def _join_ordered_columns(weights: list[Weight]) -> Weight:
    first, places = weights[0], [_places(w) for w in weights]
    starts = accumulate((w._layout.scheme.groups(w._layout.k) for w in weights), initial=0)
    g_idx = torch.cat(
        [_groups_of(w, p) + s for w, p, s in zip(weights, places, starts, strict=False)]
    )
    size = max(w._layout.scheme.group_size or GROUP_MULTIPLE for w in weights)
    new = replace(flattened(first._layout.scheme), group_size=size)

    def read(w: Weight, places: Tensor, rows: slice) -> Quantized:
        old, block = w._layout.scheme, w._layout.read(w._packed, rows.start, rows.stop)
        block = regroup(block, old, flattened(old), range(w._layout.k))
        return block._replace(codes=block.codes.index_select(1, places))

    n, k = len(first), len(g_idx)
    blocks = (
        _side_by_side(new, [read(w, p, rows) for w, p in zip(weights, places, strict=True)])
        for rows in row_ranges(n, k, first.device)
    )
    return from_blocks(new, n, k, blocks, first.dtype, first.device, g_idx)


def _side_by_side(scheme: Scheme, blocks: list[Quantized]) -> Quantized:
    joined = Quantized.cat(blocks, 1)
    if scheme.outer is None or scheme.outer.group_size is not None:
        return joined
    assert joined.outer_scales is not None
    shared = joined.outer_scales[:, :1]
    if (joined.outer_scales != shared).any():
        raise ValueError("the weights' outer scales differ, and a row can have only one")
    return joined._replace(outer_scales=shared)


def _kind(w: Weight, dim: int) -> tuple[object, ...]:
    """What weights must share to be joined along `dim`."""
    scheme = flattened(w._layout.scheme)
    outer = scheme.outer and (scheme.outer.dtype, scheme.outer.divides)
    numbers = scheme.format, scheme.scale_dtype, scheme.has_zeros, scheme.zero_kind, outer
    return *numbers, w.shape[1 - dim], w.dtype, w.device


def _places(w: Weight) -> Tensor:
    """For each logical column, the stored one."""
    if w._order is None:
        return torch.arange(w.shape[1], device=w.device)
    if w.is_meta:
        raise NotImplementedError("on the meta device, an act-order weight's groups are unknown")
    return w._order.places()


def _groups_of(w: Weight, places: Tensor) -> Tensor:
    return places // (w._layout.scheme.group_size or w._layout.k)


def _take_rows(w: Weight, rows: range) -> Iterator[Quantized]:
    layout = w._layout
    for span in row_ranges(layout.n, layout.k, w.device):
        first = max(span.start + (rows.start - span.start) % rows.step, rows.start)
        stop = min(span.stop, rows.stop)
        if first < stop:
            block = layout.read(w._packed, span.start, span.stop)
            yield block.take(slice(first - span.start, stop - span.start, rows.step))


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

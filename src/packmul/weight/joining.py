"""`torch.cat` and `torch.stack`. Both copy, and both keep every value exactly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from packmul.formats import Quantized, Scheme
from packmul.layouts.base import row_ranges
from packmul.weight.checks import check_same_x_scale, check_shape
from packmul.weight.create import assemble
from packmul.weight.order import Order, same_order
from packmul.weight.regrouping import common_scheme, flattened, regroup
from packmul.weight.slicing import groups_of, places_of
from packmul.weight.streams import Lead, Resident, Source
from packmul.weight.tensor import Weight, implements, unsupported

_EXPERTS, _ROWS, _COLUMNS = -3, -2, -1


@implements(torch.cat, torch.concat, torch.concatenate)
def _cat(tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Weight:
    weights, dim = _weights("cat", tensors, others), others.get("axis", dim)
    first = weights[0]
    if dim not in range(-first.dim(), first.dim()):
        names = ("experts", "rows", "columns")[-first.dim() :]
        allowed = " or ".join(f"{i} ({name})" for i, name in enumerate(names))
        raise IndexError(f"dim is {dim!r}; weights are joined along {allowed}")
    axis = dim % first.dim() - first.dim()
    _check_alike(weights, axis)
    shape = list(first.shape)
    shape[axis] = sum(w.shape[axis] for w in weights)
    check_shape("the result", shape)
    if len(weights) == 1:
        source = first._source()
    elif axis == _EXPERTS:
        source = _join_experts(weights)
    else:
        source = _join_rows(weights) if axis == _ROWS else _join_columns(weights)
    return assemble(source._replace(x_scale=first._x_scale), first.dtype, first.device)


@implements(torch.stack)
def _stack(tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Weight:
    weights, dim = _weights("stack", tensors, others), others.get("axis", dim)
    first = weights[0]
    if dim not in (0, _EXPERTS):
        raise unsupported(f"stack along dim {dim!r}, only along 0")
    check_shape("the result", (len(weights), *first.shape))
    _check_alike(weights, None)
    source = _join_experts(weights)
    return assemble(source._replace(x_scale=first._x_scale), first.dtype, first.device)


def _weights(operation: str, tensors: Sequence[Tensor], others: dict[str, Any]) -> list[Weight]:
    if others.get("out") is not None:
        raise unsupported(f"{operation} with out")
    weights = [w for w in tensors if isinstance(w, Weight)]
    if len(weights) != len(tensors):
        raise unsupported(f"{operation} with a dense tensor")
    return weights


def _check_alike(weights: list[Weight], axis: int | None) -> None:
    first = weights[0]
    sizes = "" if axis is None else f" and their sizes along dim {axis % first.dim()}"
    for i, w in enumerate(weights):
        if _kind(w, axis) != _kind(first, axis):
            raise ValueError(
                f"tensors[{i}] is {w!r} but tensors[0] is {first!r}; only their group sizes"
                f"{sizes} may differ"
            )
        if axis == _ROWS and not same_order(w._order, first._order):
            raise ValueError(
                f"tensors[{i}] and tensors[0] group their columns differently; to join their rows, "
                "act-order weights must come from the same g_idx"
            )
        check_same_x_scale(f"tensors[{i}] and tensors[0]", w, first)


def _kind(w: Weight, axis: int | None) -> tuple[object, ...]:
    """Returns what weights must share to be joined along `axis`, which counts from the end."""
    scheme = flattened(w._layout.scheme)
    outer = scheme.outer and (scheme.outer.dtype, scheme.outer.divides)
    numbers = scheme.format, scheme.scale_dtype, scheme.has_zeros, scheme.zero_kind, outer
    sizes = [None if i == axis else size for i, size in enumerate(w.shape, -w.dim())]
    return *numbers, scheme.activations, sizes, w.dtype, w.device


def _join_experts(weights: list[Weight]) -> Source:
    matrices = [matrix for w in weights for matrix in w._matrices()]
    lead, first = (len(matrices),), matrices[0].layout
    orders = [matrix.order for matrix in matrices if matrix.order is not None]
    alike = len({(w._layout.scheme, w._layout.k) for w in weights}) == 1
    if orders and not (alike and len(orders) == len(matrices)):
        return _sorted_anew(lead, [[matrix] for matrix in matrices])
    new = common_scheme([w._layout.scheme for w in weights], [], "")
    order = Order(torch.stack([o.columns for o in orders]), orders[0].k) if orders else None
    return Source(new, lead, first.n, first.k, [_regrouped(m, new) for m in matrices], order)


def _join_rows(weights: list[Weight]) -> Source:
    new = common_scheme([w._layout.scheme for w in weights], [], "")
    first, n = weights[0], sum(w._layout.n for w in weights)
    matrices = [(b for m in parts for b in _regrouped(m, new)) for parts in _by_expert(weights)]
    return Source(new, first._lead, n, first._layout.k, matrices, first._order)


def _join_columns(weights: list[Weight]) -> Source:
    first, lengths = weights[0], [w.shape[-1] for w in weights]
    if any(w._order is not None for w in weights):
        return _sorted_anew(first._lead, _by_expert(weights))
    schemes = [w._layout.scheme for w in weights]
    new = common_scheme(schemes, lengths[:-1], f"the weights have {lengths} columns")
    n, k = first._layout.n, sum(lengths)

    def blocks(parts: Sequence[Resident]) -> Iterator[Quantized]:
        for rows in row_ranges(n, k, first.device, experts=parts[0].experts):
            yield _side_by_side(new, [_read_as(new, part, rows) for part in parts])

    return Source(new, first._lead, n, k, [blocks(parts) for parts in _by_expert(weights)])


def _sorted_anew(lead: Lead, matrices: Sequence[Sequence[Resident]]) -> Source:
    """Puts each matrix's parts side by side, whatever their groups and their orders."""
    schemes = [part.layout.scheme for parts in matrices for part in parts]
    size = max(scheme.group_size or scheme.group_multiple for scheme in schemes)
    new = replace(flattened(schemes[0]), group_size=size)

    def groups(parts: Sequence[Resident]) -> Tensor:
        starts = accumulate((p.layout.scheme.groups(p.layout.k) for p in parts), initial=0)
        return torch.cat([groups_of(p) + start for p, start in zip(parts, starts, strict=False)])

    def read(part: Resident, places: Tensor, rows: slice) -> Quantized:
        block = _read_as(flattened(part.layout.scheme), part, rows)
        return block._replace(codes=block.codes.index_select(1, places))

    def blocks(parts: Sequence[Resident]) -> Iterator[Quantized]:
        placed = [(part, places_of(part)) for part in parts]
        for rows in row_ranges(n, k, g_idx.device, experts=len(matrices)):
            yield _side_by_side(new, [read(part, places, rows) for part, places in placed])

    g_idx = torch.stack([groups(parts) for parts in matrices])
    n, k = matrices[0][0].layout.n, g_idx.shape[1]
    return Source(new, lead, n, k, [blocks(parts) for parts in matrices]).sorted(g_idx)


def _by_expert(weights: list[Weight]) -> list[tuple[Resident, ...]]:
    return list(zip(*(w._matrices() for w in weights), strict=True))


def _read_as(scheme: Scheme, matrix: Resident, rows: slice) -> Quantized:
    return regroup(matrix.read(rows), matrix.layout.scheme, scheme, range(matrix.layout.k))


def _regrouped(matrix: Resident, scheme: Scheme) -> Iterable[Quantized]:
    if scheme == matrix.layout.scheme:
        return matrix
    return (_read_as(scheme, matrix, rows) for rows in matrix.ranges())


def _side_by_side(scheme: Scheme, blocks: list[Quantized]) -> Quantized:
    joined = Quantized.cat(blocks, 1)
    if scheme.outer is None or scheme.outer.group_size is not None:
        return joined
    assert joined.outer_scales is not None
    shared = joined.outer_scales[:, :1]
    if (joined.outer_scales != shared).any():
        raise ValueError("the weights' outer scales differ, and a row can have only one")
    return joined._replace(outer_scales=shared)

"""Indexing a weight. The result is a copy, and keeps every value exactly, but writes go through."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from packmul._torch import EnableTorchFunction, make_wrapper_subclass
from packmul.formats import Quantized
from packmul.weight.checks import check_shape
from packmul.weight.create import assemble
from packmul.weight.order import Order
from packmul.weight.regrouping import CutError, common_scheme, in_scheme, regroup
from packmul.weight.streams import Lead, Resident, Source
from packmul.weight.tensor import Place, Weight, implements, unsupported


# Above the dispatcher, where torch would record the result as a view and keep its base alive.
@implements(Tensor.__getitem__)
def _slice(w: Tensor, index: object) -> Weight:
    if not isinstance(w, Weight):
        raise unsupported("use as an index")
    lead, experts, rows, columns = _parse(index, w.shape)
    matrices = [w._matrix(expert) for expert in experts]
    if len(columns) == w.shape[-1]:
        source = _whole_rows(lead, matrices, rows)
    elif w._order is not None:
        source = _ordered_columns(lead, matrices, rows, columns)
    else:
        source = _adjacent_columns(lead, matrices, rows, columns)
    part = assemble(source._replace(x_scale=w._x_scale), w.dtype, w.device)
    wholes = WeakKeyDictionary({w._cell: Place(w._inner(), experts, rows, columns)})
    for cell, (inner, *spans) in w._cell.wholes.items():
        wholes[cell] = Place(inner, *map(_within, spans, (experts, rows, columns)))
    part._cell.wholes = wholes
    return part


def disown(part: Weight) -> Weight:
    """Makes a new slice a weight of its own, so that writes to it go no further."""
    part._cell.wholes, part._cell.is_window = {}, False
    return part


def _within(outer: range, inner: range) -> range:
    return outer[inner.start : inner.stop : inner.step]


@implements(torch.unbind, Tensor.unbind)
def _unbind(input: Weight, dim: int = 0) -> tuple[Tensor, ...]:
    if dim not in (0, -3):
        raise unsupported(f"unbind along dim {dim!r}, only along that of experts")
    return tuple(input)


def any_columns(w: Weight, columns: range) -> Weight:
    """Returns `w[..., a:b]`, even where indexing refuses a result that is slower or rounded.

    Columns that cannot start a group are stored as act-order's are, with the first group padded.
    """
    scheme = w._layout.scheme
    with suppress(CutError):
        return _slice(w, (..., slice(columns.start, columns.stop)))
    if scheme.scale_dtype == torch.int8:
        # The new scales are the float32 products that `dequantize` makes of the two levels.
        flat = in_scheme(w, replace(scheme, scale_dtype=torch.float32, outer=None))
        return any_columns(flat, columns)
    source = _ordered_columns(w._lead, w._matrices(), range(w._layout.n), columns)
    return assemble(source._replace(x_scale=w._x_scale), w.dtype, w.device)


def _whole_rows(lead: Lead, matrices: list[Resident], rows: range) -> Source:
    layout, orders = matrices[0].layout, [m.order for m in matrices if m.order is not None]
    order = None
    if orders:
        order = Order(torch.stack([o.columns for o in orders]).view(*lead, -1), orders[0].k)
    blocks = [take_rows(matrix, rows) for matrix in matrices]
    return Source(layout.scheme, lead, len(rows), layout.k, blocks, order)


def _adjacent_columns(lead: Lead, matrices: list[Resident], rows: range, columns: range) -> Source:
    old = new = matrices[0].layout.scheme
    size, start = old.group_size, columns.start
    if size is not None:
        # Columns inside one group need no boundary where they start.
        cut = start - start % size if start // size == columns[-1] // size else start
        new = common_scheme([old], [cut], f"the slice starts at column {start}")
    blocks = [(regroup(block, old, new, columns) for block in take_rows(m, rows)) for m in matrices]
    return Source(new, lead, len(rows), len(columns), blocks)


def _ordered_columns(lead: Lead, matrices: list[Resident], rows: range, columns: range) -> Source:
    span = slice(columns.start, columns.stop)

    def blocks(matrix: Resident) -> Iterator[Quantized]:
        places = places_of(matrix)[span]
        for block in take_rows(matrix, rows):
            yield block._replace(codes=block.codes.index_select(1, places))

    scheme, g_idx = matrices[0].layout.scheme, torch.stack([groups_of(m)[span] for m in matrices])
    source = Source(scheme, lead, len(rows), len(columns), [blocks(m) for m in matrices])
    return source.sorted(g_idx)


def places_of(matrix: Resident) -> Tensor:
    """Returns the stored column of each logical one."""
    if matrix.order is None:
        return torch.arange(matrix.layout.k, device=matrix.data.device)
    if matrix.data.is_meta:
        raise NotImplementedError("on the meta device, an act-order weight's groups are unknown")
    return matrix.order.places()


def groups_of(matrix: Resident) -> Tensor:
    """Returns the stored group of each logical column."""
    return places_of(matrix) // (matrix.layout.scheme.group_size or matrix.layout.k)


def take_rows(matrix: Resident, rows: range) -> Iterable[Quantized]:
    def blocks() -> Iterator[Quantized]:
        for span in matrix.ranges():
            first = max(span.start + (rows.start - span.start) % rows.step, rows.start)
            stop = min(span.stop, rows.stop)
            if first < stop:
                block = matrix.read(span)
                yield block.take(slice(first - span.start, stop - span.start, rows.step))

    return matrix if len(rows) == matrix.layout.n else blocks()


def _parse(index: object, shape: Sequence[int]) -> tuple[Lead, range, range, range]:
    """Returns the result's leading shape, and the matrices, rows and columns that it takes."""
    parts: list[Any] = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    del parts[at : at + 1]
    parts[at:at] = [slice(None)] * (len(shape) - len(parts))
    stacked, sizes = len(shape) == 3, [1, *shape][-3:]
    if not stacked:
        parts.insert(0, slice(None))
    elif isinstance(parts[0], Integral) and not isinstance(parts[0], bool):
        expert, count = int(parts[0]), sizes[0]
        if not -count <= expert < count:
            raise IndexError(f"the expert is {expert}; it must be from {-count} to {count - 1}")
        stacked, parts[0] = False, slice(expert % count, expert % count + 1)
    if len(parts) != 3 or not all(isinstance(part, slice) for part in parts):
        examples = "w[:512] and w[:, 128:]" if len(shape) == 2 else "w[:, :512], and one expert"
        raise unsupported(f"the index {index!r}, only slices such as {examples}")
    experts, rows, columns = (range(size)[part] for size, part in zip(sizes, parts, strict=True))
    if min(experts.step, rows.step) < 1 or columns.step != 1:
        raise ValueError(
            f"index is {index!r}; experts and rows need a positive step, and columns a step of 1"
        )
    lead = (len(experts),) if stacked else ()
    check_shape("the slice", (*lead, len(rows), len(columns)))
    return lead, experts, rows, columns


_CONTENTS = ("_packed", "_columns", "_x_scale", "_cell")


def window(whole: Weight, rows: slice) -> Weight:
    """Returns `whole[rows]` as a frozen parameter, through which writes reach `whole`."""
    n, k = whole.shape
    shape = len(range(n)[rows]), k
    unread = make_wrapper_subclass(_Unread, shape, dtype=whole.dtype, device=whole.device)
    vars(unread).update(_is_param=True, _origin=(whole, rows))
    return unread


class _Unread(Weight):
    """Copies only once its contents are needed: PEFT asks each layer for its dtype many times."""

    def __getattr__(self, name: str) -> Any:
        if name not in _CONTENTS:
            raise AttributeError(name)
        whole, rows = self._origin
        with EnableTorchFunction():  # slices need it, and an operator has turned it off
            copy = whole[rows]
        copy._cell.is_window = True
        self._hold(copy._inner(), copy._cell)
        del self._origin
        self.__class__ = Weight  # type: ignore[assignment]
        return getattr(self, name)

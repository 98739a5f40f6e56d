"""Gives a weight new contents at its present addresses, and so too the weights it is a slice of.

Captured CUDA graphs then stay valid, unless the new contents need another kernel, which is refused.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from packmul._torch import EnableTorchFunction
from packmul.formats import Quantized
from packmul.layouts.row_scales import has_wide_scales
from packmul.layouts.tiles import TiledLayout
from packmul.weight.checks import check_same_x_scale
from packmul.weight.create import assemble
from packmul.weight.header import Header
from packmul.weight.hooks import at_first_use
from packmul.weight.order import same_order
from packmul.weight.slicing import take_rows
from packmul.weight.state import header_of
from packmul.weight.storage import fill, has_room
from packmul.weight.streams import Resident, Source
from packmul.weight.tensor import LayoutCell, Place, Weight

REMEDY = "delete the process's CUDA graphs first, and capture them again afterwards"

_graphs: WeakSet[object] = WeakSet()


def _watch_graphs() -> None:
    """torch keeps no list of graphs, and asking the stream would slow each eager launch."""
    capture_begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(capture_begin)
    def note(graph: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
        _graphs.add(graph)
        capture_begin(graph, *args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = note  # type: ignore[method-assign, assignment]


at_first_use(_watch_graphs)


def ignore_graph(graph: object) -> None:
    """Takes a graph whose owner notices by itself when a weight moves or needs another kernel."""
    _graphs.discard(graph)


def graphs_exist() -> bool:
    return bool(_graphs)


def check_kernel_stays(cell: LayoutCell, source: Callable[[], Source]) -> None:
    """Raises if these rows lack room, or if a graph's kernel might be wrong for them.

    The rows are meant for the weight of this cell, and for those that it is a slice of.
    """
    _check_room(cell, source())
    if not graphs_exist():
        return
    for target in (*cell.wholes, *(() if cell.is_window else (cell,))):
        layout = target.layout
        if type(layout) is not TiledLayout or layout.wide_scales:
            continue
        if _needs_wide_scales(layout, source()):
            raise ValueError(
                "the new scales span a wider range than the old, and need another kernel than a "
                f"captured graph would run; {REMEDY}"
            )
        return


def _check_room(cell: LayoutCell, source: Source) -> None:
    if not has_room(cell.layout, source):
        raise ValueError(
            "the weight has room for one scale for each block of rows, and the new scales differ "
            "within a block; replace the weight itself, as load_state_dict(..., assign=True) does"
        )


def _needs_wide_scales(layout: TiledLayout, source: Source) -> bool:
    if layout.weight_tile.scheme.is_block_scaled:
        return False
    return any(
        has_wide_scales(source.scheme, block)
        for matrix in source.matrices
        if not (isinstance(matrix, Resident) and matrix.layout == layout)
        for block in matrix
    )


def check_same_kind(w: Weight, source: Header) -> None:
    """Raises unless such a weight can be written over `w`."""
    if source != header_of(w):
        raise ValueError(
            f"the source is {source}; it must match the weight that it overwrites: {header_of(w)}"
        )


def overwrite(w: Weight, source: Source) -> None:
    """Follows `check_same_kind` and `check_kernel_stays`. If it raises, no weight has changed."""
    if w.is_meta:
        return
    if places := [*w._cell.wholes.items()]:
        new = assemble(source, w.dtype, w.device)
        with EnableTorchFunction():  # slices need it, and `copy_` has turned it off
            patches = [_patch(Weight(at.inner, cell, w.dtype), at, new) for cell, at in places]
        for patch in patches:
            patch.apply()
        source = new._source()
    for name, part in source.companions().items():
        getattr(w, name).copy_(part)
    increment_version(w._packed)  # autograd sees no write that is made inside `copy_`
    w._cell.set(fill(w._packed, w._layout, source.matrices))


class _Patch(NamedTuple):
    """Holds some of a weight's matrices, as they will be."""

    whole: Weight
    experts: range
    matrices: list[Weight]
    x_scale: Tensor | None

    def apply(self) -> None:
        whole = self.whole
        increment_version(whole._packed)
        if whole._x_scale is not None and self.x_scale is not None:
            whole._x_scale.copy_(self.x_scale)
        for expert, matrix in zip(self.experts, self.matrices, strict=True):
            at = expert if whole._lead else slice(None)
            if whole._columns is not None and matrix._columns is not None:
                whole._columns[at] = matrix._columns
            whole._cell.set(fill(whole._packed[at], whole._layout, matrix._matrices()))


def _patch(whole: Weight, place: Place, new: Weight) -> _Patch:
    if new.numel() < whole.numel():
        check_same_x_scale("the source and the weight that it goes into", new, whole)
    matrices = []
    for index, expert in enumerate(place.experts):
        old = _matrix_of(whole, expert)
        part = _with_other_columns(old, place, _matrix_of(new, index))
        matrices.append(matrix := _with_other_rows(old, place.rows, part))
        if len(place.columns) < whole.shape[-1]:  # new scales may be far from the row's others
            check_kernel_stays(whole._cell, matrix._source)
        else:
            _check_room(whole._cell, matrix._source())
    return _Patch(whole, place.experts, matrices, new._x_scale)


def _with_other_columns(old: Weight, place: Place, part: Weight) -> Weight:
    """Widens `part` to whole rows. Joining is exact, so only its kind can be amiss."""
    k, rows = old.shape[1], slice(place.rows.start, place.rows.stop, place.rows.step)
    start, stop = place.columns.start, place.columns.stop
    if stop - start == k:
        return part
    problem = ValueError(
        f"the slice has columns {start} to {stop} of {old!r}, which cannot change without the "
        "others; write to whole groups, or to a clone() of the slice"
    )
    try:
        left = [old[rows, :start]] if start else []
        right = [old[rows, stop:]] if stop < k else []
        joined = cast(Weight, torch.cat([*left, part, *right], 1))
    except ValueError as error:
        raise problem from error
    if header_of(joined)._replace(shape=tuple(old.shape)) != header_of(old):
        raise problem
    return joined


def _with_other_rows(old: Weight, rows: range, part: Weight) -> Weight:
    if len(rows) == len(old):
        return part
    if not same_order(old._order, part._order):
        raise ValueError(
            "the source groups its columns differently from the other rows of the weight that it "
            "goes into; they need the same g_idx"
        )
    source = old._source()._replace(matrices=[_blocks(old._matrix(0), rows, part._matrix(0))])
    return assemble(source, old.dtype, old.device)


def _blocks(old: Resident, rows: range, new: Resident) -> Iterator[Quantized]:
    for span in old.ranges():
        block = old.read(span)
        if inside := range(bisect_left(rows, span.start), bisect_left(rows, span.stop)):
            at = slice(rows[inside[0]] - span.start, rows[inside[-1]] - span.start + 1, rows.step)
            block = block.map(torch.clone)
            for own, values in zip(block, Quantized.cat([*take_rows(new, inside)]), strict=True):
                if own is not None and values is not None:
                    own[at] = values
        yield block


def _matrix_of(w: Weight, index: int) -> Weight:
    """Unlike `w[index]`, this copies nothing."""
    if not w._lead:
        return w
    inner = {name: part if name == "_x_scale" else part[index] for name, part in w._inner().items()}
    return Weight(inner, w._cell, w.dtype)

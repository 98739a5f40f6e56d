"""Keeps writes from outdating CUDA graphs. A graph fixes its kernels as well as its addresses."""

import functools
from typing import Any
from weakref import WeakSet

import torch

from packmul.layouts.row_scales import has_wide_scales
from packmul.layouts.tiles import TiledLayout
from packmul.weight.hooks import at_first_use
from packmul.weight.streams import Resident, Source
from packmul.weight.tensor import LayoutCell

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


def graphs_exist() -> bool:
    return bool(_graphs)


def check_kernel_stays(cell: LayoutCell, source: Source) -> None:
    """Raises if a graph's kernel might be wrong for these rows. It may use up the source.

    The rows are meant for the weight of this cell, and for those that it is a slice of.
    """
    if not graphs_exist():
        return
    for target in (*cell.wholes, *(() if cell.is_window else (cell,))):
        layout = target.layout
        if type(layout) is not TiledLayout or layout.wide_scales:
            continue
        if _needs_wide_scales(layout, source):
            raise ValueError(
                "the new scales span a wider range than the old, and need another kernel than a "
                f"captured graph would run; {REMEDY}"
            )
        return


def _needs_wide_scales(layout: TiledLayout, source: Source) -> bool:
    if layout.weight_tile.scheme.is_block_scaled:
        return False
    return any(
        has_wide_scales(source.scheme, block)
        for matrix in source.matrices
        if not (isinstance(matrix, Resident) and matrix.layout == layout)
        for block in matrix
    )

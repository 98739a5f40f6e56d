"""`torch.nn.functional.embedding` for a weight: it decodes only the rows that are asked for."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from packmul.formats import Quantized, decode
from packmul.kernels.launch import Buffer, Recipe
from packmul.kernels.quantize.lookup import look_up
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops.prepared import Choose, is_direct, run
from packmul.weight.checks import check_dense, check_float
from packmul.weight.order import Order
from packmul.weight.tensor import Weight, implements, unsupported


@implements(torch.nn.functional.embedding)
def _embedding(
    input: Tensor,
    weight: Weight,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Apart from `max_norm`, the options concern only a gradient, which a weight never has."""
    if max_norm is not None:
        raise unsupported("an embedding's max_norm, which rewrites rows")
    if check_dense("input", input).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input.dtype is {input.dtype}; it must be torch.int32 or torch.int64")
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; it must be [N, K]")
    if input.device != weight.device:
        raise ValueError(f"input is on {input.device}; it must be on {weight.device}, as weight")
    if type(weight._layout) is TiledLayout:
        check_float("weight.dtype", weight.dtype)
    function = _rows if is_direct([input]) and not input.is_meta else _operator
    cell = weight._cell
    return function(input, weight._packed, cell.text, weight._columns, cell.k, weight.dtype)


def _rows(
    ids: Tensor, data: Tensor, layout: str, columns: Tensor | None, k: int, dtype: torch.dtype
) -> Tensor:
    if not ids.numel():
        return data.new_empty(*ids.shape, k, dtype=dtype)
    if type(parsed := layout_from_text(layout)) is TiledLayout:
        return cast(Tensor, run(_LookupCall(layout, k, dtype), (ids, data, columns)))
    distinct, places = ids.unique(return_inverse=True)
    values = _decode_rows(parsed, data, distinct, torch.promote_types(dtype, torch.float32))
    if columns is not None:
        values = values.index_select(1, Order(columns, k).places())
    return values.to(dtype)[places]


_operator = torch.library.custom_op("packmul::embedding", _rows, mutates_args=())


@_operator.register_fake
def _(ids: Tensor, data: Tensor, layout: str, _: object, k: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty(*ids.shape, k, dtype=dtype)


def _decode_rows(layout: Layout, data: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes sorted ids, and reads each aligned range that holds any of them once."""
    for end in ids[[0, -1]].tolist():
        if not 0 <= end < layout.n:
            raise IndexError(f"input holds {end}; ids must be from 0 to {layout.n - 1}")
    step, blocks = layout.ROW_ALIGNMENT, []
    ranges, counts = (ids // step).unique_consecutive(return_counts=True)
    for index, rows in zip(ranges.tolist(), (ids % step).split(counts.tolist()), strict=True):
        block = layout.read(data, index * step, min(index * step + step, layout.n))
        blocks.append(block.map(lambda part, rows=rows: part.index_select(0, rows)))  # type: ignore[misc]
    return decode(layout.scheme, Quantized.cat(blocks), dtype)


class _LookupCall(NamedTuple):
    layout: str
    k: int
    dtype: torch.dtype

    def record(
        self, recipe: Recipe, _: Choose, ids: Buffer, data: Buffer, columns: Buffer | None
    ) -> None:
        layout = cast(TiledLayout, layout_from_text(self.layout))
        y = recipe.output((*ids.shape, self.k), self.dtype)
        look_up(recipe, layout, data, columns, recipe.contiguous(ids), y)

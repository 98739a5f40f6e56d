"""Aliases, copies and moves of a weight."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from packmul._torch import DisableTorchFunctionSubclass, to_copy
from packmul.formats import FLOAT_DTYPES, IntegerFormat, Quantized
from packmul.layouts.base import Layout, row_ranges
from packmul.weight.create import assemble
from packmul.weight.overwriting import check_kernel_stays, check_same_kind, overwrite
from packmul.weight.state import header_of
from packmul.weight.storage import allocate, choose_layout, fill, publish
from packmul.weight.tensor import LayoutCell, Weight, check_dtype, implements, unsupported

aten = torch.ops.aten


@implements(aten.detach.default, aten.alias.default)
def _alias(w: Weight) -> Weight:
    inner = {name: part.detach() for name, part in w._inner().items()}
    # torch gives a view its base's version counter, which an inference tensor cannot take.
    with torch.inference_mode(w.is_inference()):
        return Weight(inner, w._cell, w.dtype, w.shape)


@implements(aten.clone.default, to_copy.default)
def _copy(
    w: Weight, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> Weight:
    dtype, layout = dtype or w.dtype, w._layout
    check_dtype(dtype)
    if device is None or device == w.device:
        inner = {name: part.clone() for name, part in w._inner().items()}
        publish(inner["_packed"], layout)
        return Weight(inner, LayoutCell(layout, w._cell.k), dtype, w.shape)
    if w.is_meta:
        raise NotImplementedError("a weight on the meta device has no data to move; use to_empty()")
    return assemble(w._source(), dtype, device)


@implements(aten.empty_like.default)
def _empty_like(
    w: Weight, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> Weight:
    """Serves `Module.to_empty`. The result is blank, as arbitrary bytes may not be a weight."""
    dtype, device, k = dtype or w.dtype, device or w.device, w._cell.k
    check_dtype(dtype)
    layout = choose_layout(w._layout.scheme, w._layout.n, w._layout.k, device)
    scheme, lead = layout.scheme, w._lead
    inner = {"_packed": (packed := allocate(layout, lead, device).zero_())}
    if w._columns is not None:
        columns = torch.arange(layout.k, dtype=torch.int32, device=device).clamp_(max=k)
        inner["_columns"] = columns.repeat(*lead, 1)
    if w._x_scale is not None:
        inner["_x_scale"] = torch.ones(1, dtype=torch.float32, device=device)
    if scheme.outer or scheme.scale_dtype not in FLOAT_DTYPES:
        layout = fill(packed, layout, [_blank_rows(layout, device) for _ in range(math.prod(lead))])
    else:
        publish(packed, layout)
    return Weight(inner, LayoutCell(layout, k), dtype)


def _blank_rows(layout: Layout, device: torch.device) -> Iterator[Quantized]:
    """Yields zeros for schemes whose zero bytes are none: a divisor cannot be 0, nor can e8m0."""
    scheme, format = layout.scheme, layout.scheme.format
    code = min(range(len(format.values)), key=lambda code: abs(format.values[code]))
    if isinstance(format, IntegerFormat) and scheme.has_zeros:
        code = 0
    for rows in row_ranges(layout.n, layout.k, device):
        count = rows.stop - rows.start
        parts = {
            name: torch.full((count, columns), float("scales" in name), device=device).to(dtype)
            for name, (columns, dtype) in scheme.group_parts(layout.k).items()
        }
        codes = torch.full((count, layout.k), code, dtype=torch.uint8, device=device)
        yield Quantized(codes, **parts)


@implements(aten.copy_.default)
def _copy_into(w: Tensor, source: Tensor, non_blocking: bool = False) -> Weight:
    if not isinstance(w, Weight) or not isinstance(source, Weight):
        raise unsupported("copy_ to or from a dense tensor")
    check_same_kind(w, header_of(source))
    if source.is_meta and not w.is_meta:
        raise NotImplementedError("the source is on the meta device, so it has no data to copy")
    check_kernel_stays(w._cell, source._source)
    overwrite(w, source._source())
    return w


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(w: Tensor, source: Tensor) -> None:
    """Serves `w.data = source`, where torch would move the shape but not the contents."""
    if not isinstance(w, Weight) or not isinstance(source, Weight):
        raise unsupported("assigning .data to or from a dense tensor")
    if w._cell.is_window:
        raise unsupported("assigning .data in a fused layer, only copy_ or a new layer.weight")
    with DisableTorchFunctionSubclass():
        w.data = source
    w._hold(source._inner(), source._cell)


@implements(Tensor.share_memory_)
def _share_memory(w: Weight) -> Weight:
    for part in w._inner().values():
        part.share_memory_()
    return w


@implements(Tensor.data_ptr)
def _address(w: Weight) -> int:
    """A wrapper's address is 0, and accelerate takes tensors with one address for the same."""
    return w._packed.data_ptr()


@implements(Tensor.is_shared)
def _is_shared(w: Weight) -> bool:
    return bool(w._packed.is_shared())


@implements(Tensor.__deepcopy__)
def _deepcopy(w: Weight, memo: dict[int, object]) -> Tensor:
    twin = w.clone()
    return torch.nn.Parameter(twin, False) if isinstance(w, torch.nn.Parameter) else twin

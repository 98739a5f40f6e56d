"""Aliases, copies and moves of a weight."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from packmul.formats import Quantized, Scheme
from packmul.layouts.records import RecordLayout
from packmul.weight.create import from_blocks
from packmul.weight.storage import choose_layout, fill, publish
from packmul.weight.tensor import LayoutCell, Weight, check_dtype, implements, unsupported

aten = torch.ops.aten


@implements(aten.detach.default, aten.alias.default)
def _alias(w: Weight) -> Weight:
    packed = w._packed.detach()
    # torch gives a view its base's version counter, which an inference tensor cannot take.
    with torch.inference_mode(w.is_inference()):
        return Weight(packed, w._cell, w.dtype, w.shape)


@implements(aten.clone.default, aten._to_copy.default)
def _copy(
    w: Weight, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> Weight:
    dtype, layout = dtype or w.dtype, w._layout
    check_dtype(dtype)
    if device is None or device == w.device:
        packed = w._packed.clone()
        publish(packed, layout)
        return Weight(packed, LayoutCell(layout), dtype, w.shape)
    if w.is_meta:
        raise NotImplementedError("a weight on the meta device has no data to move; use to_empty()")
    return from_blocks(layout.scheme, layout.n, layout.k, w._blocks(), dtype, device)


@implements(aten.empty_like.default)
def _empty_like(
    w: Weight, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> Weight:
    """For `Module.to_empty`. The result is all zeros, as arbitrary bytes may not be a weight."""
    dtype, device = dtype or w.dtype, device or w.device
    check_dtype(dtype)
    layout = choose_layout(w._layout.scheme, w._layout.n, w._layout.k, device)
    packed = torch.zeros(layout.nbytes, dtype=torch.uint8, device=device)
    publish(packed, layout)
    return Weight(packed, LayoutCell(layout), dtype)


@implements(aten.copy_.default)
def _copy_into(w: Tensor, source: Tensor, non_blocking: bool = False) -> Weight:
    if not isinstance(w, Weight) or not isinstance(source, Weight):
        raise unsupported("copy_ to or from a dense tensor")
    check_same_kind(w, source._layout.scheme, source._layout.n, source._layout.k)
    if source.is_meta and not w.is_meta:
        raise NotImplementedError("the source is on the meta device, so it has no data to copy")
    if source._layout == w._layout:
        w._packed.copy_(source._packed)
        publish(w._packed, w._layout)
    else:
        overwrite(w, source._blocks())
    return w


def check_same_kind(w: Weight, scheme: Scheme, n: int, k: int) -> None:
    """Raises unless a weight of this scheme and shape can be written over `w`."""
    own = w._layout
    if (scheme, n, k) != (own.scheme, own.n, own.k):
        raise ValueError(
            f"the source is [{n}, {k}], {scheme}; it must match the weight that it overwrites: "
            f"[{own.n}, {own.k}], {own.scheme}"
        )


def overwrite(w: Weight, blocks: Iterable[Quantized]) -> None:
    """Gives `w` new contents at its present address."""
    if w.is_meta:
        return
    before = w._layout
    w._cell.set(fill(w._packed, before, blocks))
    if w._layout != before and isinstance(before, RecordLayout):
        warnings.warn(
            "the new scales span a wider range than the old, and need another kernel; "
            "CUDA graphs that use this weight must be captured again",
            RuntimeWarning,
            stacklevel=2,
        )


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(w: Tensor, source: Tensor) -> None:
    """`w.data = source`. By itself torch would move the shape and device, but not the contents."""
    if not isinstance(w, Weight) or not isinstance(source, Weight):
        raise unsupported("assigning .data to or from a dense tensor")
    with torch._C.DisableTorchFunctionSubclass():
        w.data = source
    w._packed, w._cell = source._packed, source._cell


@implements(Tensor.share_memory_)
def _share_memory(w: Weight) -> Weight:
    w._packed.share_memory_()
    return w


@implements(Tensor.is_shared)
def _is_shared(w: Weight) -> bool:
    return bool(w._packed.is_shared())


@implements(Tensor.__deepcopy__)
def _deepcopy(w: Weight, memo: dict[int, object]) -> Tensor:
    twin = w.clone()
    return torch.nn.Parameter(twin, False) if isinstance(w, torch.nn.Parameter) else twin

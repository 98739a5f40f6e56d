"""Checks x and its scales, and brings them into the form that the operators take."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul._torch import is_any_autocast_enabled
from packmul.formats import ACTIVATION_GROUP, FLOAT_DTYPES, Activations
from packmul.formats.activations import FP4
from packmul.formats.block_scaled import with_outer
from packmul.layouts.tiles import TiledLayout
from packmul.ops.offsets import experts_of_rows
from packmul.ops.prepared import autocast_dtype
from packmul.weight.checks import HALF_DTYPES, check_dense, check_operand
from packmul.weight.order import gather
from packmul.weight.tensor import LayoutCell

XScales = Tensor | tuple[Tensor, Tensor] | None


class Packed(Protocol):
    """What a call needs of a `Weight`. vLLM keeps these parts in a layer's own parameters."""

    _packed: Tensor
    _columns: Tensor | None
    _x_scale: Tensor | None
    _cell: LayoutCell

    @property
    def dtype(self) -> torch.dtype: ...


def autocast(x: Tensor) -> Tensor:
    if is_any_autocast_enabled() and x.dtype in FLOAT_DTYPES:
        return x.to(autocast_dtype(x.device) or x.dtype)
    return x


def stored_columns(x: Tensor, columns: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Puts each row of x into the order of its matrix, for a weight with act-order."""
    if x.itemsize == 1 and x.dtype != torch.uint8:  # torch cannot gather 8-bit floats
        return stored_columns(x.view(torch.uint8), columns, offsets).view(x.dtype)
    if offsets is None:
        return gather(x, columns, x.shape[-1])
    experts = experts_of_rows(offsets, x.shape[0])
    return pad(x, (0, 1)).gather(1, columns[experts.clamp(max=len(columns) - 1)].long())


def check_width(x: Tensor, w: Packed) -> None:
    """Leaves block-scaled codes to `check_scales`."""
    k, activations = w._cell.k, w._cell.layout.scheme.activations
    if (not x.dim() or x.shape[-1] != k) and not _holds_codes(x, activations):
        raise ValueError(f"x has shape {list(x.shape)}; for this weight it must be [..., {k}]")


def check_scales(x: Tensor, w: Packed, x_scales: XScales) -> Tensor | None:
    """Checks x's dtype too. Returns the scales as the operators take them."""
    layout = w._cell.layout
    activations = layout.scheme.activations
    if _holds_codes(x, activations):
        return _check_codes(x, w, x_scales)
    if activations is None or x.dtype != activations.dtype:
        takes = "" if activations is None else f", or {activations.dtype} with x_scales"
        if x.dtype not in HALF_DTYPES and isinstance(layout, TiledLayout):
            raise TypeError(
                f"x.dtype is {x.dtype}; on a GPU it must be torch.float16 or torch.bfloat16{takes}"
                + (". Run a float32 model under torch.autocast" if x.dtype == torch.float32 else "")
            )
        if x.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"x.dtype is {x.dtype}; for this weight it must be torch.float16, torch.bfloat16 "
                f"or torch.float32{takes}"
            )
        if x_scales is not None:
            raise TypeError(
                f"x_scales is given, but x.dtype is {x.dtype}; it goes with a quantized x, and a "
                "weight that was made with activations= for that type"
            )
        return w._x_scale

    x_scales = w._x_scale if x_scales is None else x_scales
    if x_scales is None:
        raise TypeError(f"x.dtype is {x.dtype}, so x_scales must say what it is multiplied by")
    x_scales = check_dense("x_scales", x_scales)
    check_operand("x_scales", x_scales, list(x_scales.shape), x.device)
    *lead, k = x.shape
    shape, m, groups = list(x_scales.shape), x.numel() // k, -(-k // ACTIVATION_GROUP)
    if all(size == 1 for size in shape):
        return x_scales.float().reshape(1, 1).expand(m, 1)
    if shape == lead or shape == [*lead, 1]:
        return x_scales.float().reshape(m, 1)
    if shape != [*lead, groups]:
        raise ValueError(
            f"x_scales has shape {shape}; it must be [], {[*lead, 1]} or {[*lead, groups]}"
        )
    if w._columns is not None:
        raise ValueError("x_scales has groups, but act-order regroups x; give one for each token")
    return x_scales.float().reshape(m, groups)


def _holds_codes(x: Tensor, activations: Activations | None) -> bool:
    """Tells whether x comes in these block-scaled activations. FP4 may come as its bytes."""
    if activations is None or not activations.block:
        return False
    return x.dtype == activations.dtype or (x.dtype, activations.dtype) == (torch.uint8, FP4)


def _check_codes(x: Tensor, w: Packed, x_scales: object) -> Tensor:
    """Returns the scales of a block-scaled x, as in `BlockScaled`."""
    activations, k = w._cell.layout.scheme.activations, w._cell.k
    assert activations is not None
    name, columns = activations.name, -(-k // 2) if activations.dtype == FP4 else k
    if not x.dim() or x.shape[-1] != columns:
        raise ValueError(f"x has shape {list(x.shape)}; in {name} it must be [..., {columns}]")
    if w._columns is not None:
        raise ValueError(f"x is in {name}, but act-order regroups x; it must come in 16 bits")
    if x_scales is None:
        raise TypeError(f"x.dtype is {x.dtype}, so x_scales must hold the scales of its blocks")
    outer = w._x_scale
    if activations.has_outer and isinstance(x_scales, tuple) and len(x_scales) == 2:
        x_scales, outer = x_scales[0], check_dense("x_scales[1]", x_scales[1])
    scales = _check_blocks(check_dense("x_scales", x_scales), x, activations, k)
    if torch.is_grad_enabled() and (x.requires_grad or (outer is not None and outer.requires_grad)):
        raise ValueError(
            f"x or x_scales requires grad; for that, x must come in 16 bits, not {name}"
        )
    if not activations.has_outer:
        return scales

    lead, m = list(x.shape[:-1]), scales.shape[0]
    if outer is None:
        raise TypeError(
            "x_scales is one tensor, and the weight has no static scale; for nvfp4 it must be "
            "the pair (scales of the blocks, second level)"
        )
    check_operand("x_scales[1]", outer, shape := list(outer.shape), x.device)
    if shape not in ([], [1], [1, 1], lead, [*lead, 1]):
        raise ValueError(f"x_scales[1] has shape {shape}; it must be [] or {[*lead, 1]}")
    return with_outer(outer.detach().float().reshape(-1).expand(m), scales)


def _check_blocks(scales: Tensor, x: Tensor, activations: Activations, k: int) -> Tensor:
    dtype, shape = activations.block_scale_dtype, [*x.shape[:-1], activations.groups(k)]
    if scales.dtype not in (dtype, torch.uint8):
        raise TypeError(
            f"x_scales.dtype is {scales.dtype}; for {activations.name} it must be {dtype}, "
            "or its bytes as torch.uint8"
        )
    if list(scales.shape) != shape:
        raise ValueError(f"x_scales has shape {list(scales.shape)}; it must be {shape}")
    if scales.device != x.device:
        raise ValueError(f"x_scales is on {scales.device}; it must be with x, on {x.device}")
    return scales.view(torch.uint8).reshape(-1, shape[-1])

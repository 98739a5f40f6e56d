"""Checks of arguments that several entry points share."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from packmul._torch import is_in_dual_level, is_tracked_by_func
from packmul.formats import (
    FLOAT_DTYPES,
    FloatFormat,
    Format,
    IntegerFormat,
    Quantized,
    Scheme,
    group_scales,
    group_zeros,
)
from packmul.formats.activations import get_static_scale
from packmul.weight.tensor import Weight

MAX_DIMENSION = 2**31 - 1
"""Kernels count channels, K and tokens in int32."""
MAX_EXPERTS = 4096
HALF_DTYPES = (torch.float16, torch.bfloat16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
"""A tensor of any other type has to see the operators that are called on it."""


def needs_grad(*values: object) -> bool:
    """Refuses a tangent, which both the kernels and the operators would drop."""
    if is_in_dual_level() and any(map(_has_tangent, values)):
        raise NotImplementedError(
            "an argument has a forward-mode tangent; packmul has only backward gradients"
        )
    wanted = [each for each in values if isinstance(each, Tensor) and each.requires_grad]
    if not (wanted and torch.is_grad_enabled()):
        return False
    if any(map(is_tracked_by_func, wanted)):  # custom operators would fail, with an obscure message
        raise NotImplementedError(
            "torch.func cannot differentiate packmul's layers; use backward or torch.autograd.grad"
        )
    return True


def _has_tangent(value: object) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, Weight)
    return is_plain and unpack_dual(cast(Tensor, value)).tangent is not None


def check_weight(name: str, value: object) -> None:
    if not isinstance(value, Weight):
        raise TypeError(
            f"{name} is a {type(value).__name__}; it must be a Weight, from quantize or pack"
        )


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")


def check_dense(name: str, value: object) -> Tensor:
    if type(value) is not Tensor and (isinstance(value, Weight) or not isinstance(value, Tensor)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a dense torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be a dense torch.Tensor")
    return value


def check_operand(name: str, value: Tensor, shape: list[int], device: torch.device) -> None:
    """Checks a float tensor that goes with a weight on `device`."""
    if list(check_dense(name, value).shape) != shape:
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be {shape}")
    check_float(f"{name}.dtype", value.dtype)
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be with the weight, on {device}")


def check_float(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} is {dtype!r}; it must be torch.float16, torch.bfloat16 or torch.float32"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def check_shape(name: str, shape: Sequence[int]) -> None:
    """Checks that a weight can have it."""
    if (
        len(shape) not in (2, 3)
        or not all(1 <= size <= MAX_DIMENSION for size in shape)
        or any(size > MAX_EXPERTS for size in shape[:-2])
    ):
        raise ValueError(
            f"{name} has shape {list(shape)}; it must be [N, K], each from 1 to {MAX_DIMENSION}, "
            f"or [E, N, K] with 1 to {MAX_EXPERTS} experts"
        )


def check_finite(name: str, values: Tensor, first_row: int = 0) -> None:
    if values.dtype.itemsize == 1:
        values = values.float()  # torch has no reductions of 8-bit floats
    # The extremes carry any NaN or Inf, and cost no mask.
    if not torch.stack([values.amin(), values.amax()]).isfinite().all():
        row, column = (~values.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"{name}[{first_row + row}, {column}] is {values[row, column].item()}; "
            "it must be finite, not NaN or Inf"
        )


def check_scales(scheme: Scheme, rows: Quantized, first_row: int = 0, prefix: str = "") -> None:
    """Checks the values of everything but the codes."""
    for name, part in rows._asdict().items():
        if part is not None and part.is_floating_point():
            check_finite(prefix + name, part, first_row)
    if scheme.is_block_scaled and scheme.scale_dtype == torch.float8_e4m3fn:
        _check_unsigned(f"{prefix}scales", rows.scales, first_row)
    if rows.zeros is not None and scheme.zero_kind == "integer":
        check_codes(f"{prefix}zeros", rows.zeros, scheme.format)
    if scheme.outer is None or rows.outer_scales is None:
        return
    if scheme.outer.divides and not rows.outer_scales.all():
        raise ValueError(f"{prefix}outer_scales holds 0; it divides the scales, so it must not")
    name = f"({prefix}scales {'/' if scheme.outer.divides else '*'} {prefix}outer_scales)"
    check_finite(name, group_scales(scheme, rows, torch.float32), first_row)
    if (
        scheme.has_outer_offsets
        and (offsets := group_zeros(scheme, rows, torch.float32)) is not None
    ):
        check_finite(f"({prefix}offsets * {prefix}outer_offsets)", offsets, first_row)


def _check_unsigned(name: str, scales: Tensor, first_row: int) -> None:
    if (negative := scales.view(torch.int8) < 0).any():
        row, column = negative.nonzero()[0].tolist()
        raise ValueError(
            f"{name}[{first_row + row}, {column}] is {scales[row, column].item()}; "
            "with nvfp4 activations it must have no sign"
        )


def check_codes(name: str, codes: Tensor, format: Format, first_row: int = 0) -> None:
    for extreme in (codes.amin().item(), codes.amax().item()):
        if not 0 <= extreme <= format.max_code:
            raise ValueError(
                f"{name} holds {extreme}; for {format.name} it must be from 0 to {format.max_code}"
            )
    if isinstance(format, FloatFormat) and format.reserved:
        top = format.max_code >> 1
        magnitudes = codes & top
        if magnitudes.amax() > top - format.reserved:
            row, column = (magnitudes > top - format.reserved).nonzero()[0].tolist()
            raise ValueError(
                f"{name}[{first_row + row}, {column}] is {codes[row, column].item():#x}, which in "
                f"{format.name} stands for NaN or Inf; it must be finite"
            )


def check_takes_zeros(situation: str, format: Format) -> None:
    if not isinstance(format, IntegerFormat):
        raise ValueError(
            f"{situation}, but {format.name} takes no zero points or offsets; only integers do"
        )


def check_takes_order(situation: str, scheme: Scheme) -> None:
    if scheme.scale_dtype == torch.int8:
        raise ValueError(f"{situation}, but int8 scales need groups of adjacent columns")


def check_g_idx(g_idx: Tensor, lead: Sequence[int], k: int, scheme: Scheme) -> Tensor:
    """Returns it as int64 `[matrices, K]` on the CPU."""
    if list(check_dense("g_idx", g_idx).shape) not in ([k], [*lead, k]):
        allowed = f"[{k}] or {[*lead, k]}" if lead else f"[{k}]"
        raise ValueError(f"g_idx has shape {list(g_idx.shape)}; it must be {allowed}")
    if g_idx.is_floating_point() or g_idx.is_complex() or g_idx.dtype == torch.bool:
        raise TypeError(f"g_idx.dtype is {g_idx.dtype}; it must be an integer type")
    if g_idx.is_meta:
        raise ValueError("g_idx is on the meta device; the weight's size depends on its values")
    check_takes_order("g_idx is given", scheme)
    g_idx = g_idx.cpu().long()
    if (lowest := int(g_idx.min())) < 0:
        raise ValueError(f"g_idx holds {lowest}; it must not be negative")
    return g_idx.expand(*lead, k).reshape(-1, k)


def check_x_scale(x_scale: Tensor | None, scheme: Scheme, device: torch.device) -> Tensor | None:
    """Returns it as float32 `[1]`, if the scheme has a static scale."""
    if (x_scale is not None) != scheme.has_static_scale:
        state = "missing" if x_scale is None else "given"
        raise ValueError(f"x_scale is {state}; static activations need it, and nothing else does")
    if x_scale is None:
        return None
    scale = get_static_scale("x_scale", x_scale)
    if scale.is_meta and device.type != "meta":
        raise ValueError("the static activation scale is on the meta device, but the weight is not")
    return scale


def check_same_x_scale(names: str, a: Weight, b: Weight) -> None:
    """The weights must have one scheme, and be on one device."""
    if a._x_scale is None or b._x_scale is None or a.is_meta or a._x_scale.equal(b._x_scale):
        return
    raise ValueError(
        f"{names} have the static activation scales {a._x_scale.item():.9g} and "
        f"{b._x_scale.item():.9g}; to be joined they need the same activation_scale"
    )

"""`pack`: makes a weight from codes and scales that were chosen elsewhere."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import torch
from torch import Tensor

from packmul.formats import (
    FLOAT_DTYPES,
    SCALE_DTYPES,
    Activations,
    ActivationScale,
    Codebook,
    Format,
    GroupSize,
    Outer,
    Quantized,
    Scheme,
    ZeroKind,
    dtype_name,
    get_activations,
    get_format,
    get_group_shape,
)
from packmul.formats.activations import ROUNDINGS, Rounding
from packmul.layouts.base import row_ranges
from packmul.weight import checks
from packmul.weight.create import OUTER_GROUP_SIZE, from_source
from packmul.weight.streams import Lead, Source, each_matrix, naming_expert
from packmul.weight.tensor import Weight, check_dtype

_gpu_parts = ContextVar("gpu_parts", default=64)


@contextmanager
def hurried() -> Iterator[None]:
    """Makes `pack` take an eighth of its launches. Its temporaries grow to the result's size."""
    token = _gpu_parts.set(8)
    try:
        yield
    finally:
        _gpu_parts.reset(token)


def pack(
    codes: Tensor,
    format: str | Codebook,
    *,
    scales: Tensor,
    zeros: Tensor | None = None,
    offsets: Tensor | None = None,
    group_size: GroupSize = "auto",
    outer_scales: Tensor | None = None,
    outer_offsets: Tensor | None = None,
    g_idx: Tensor | None = None,
    activations: str | None = None,
    activation_scale: ActivationScale = "token",
    activation_rounding: Rounding | None = None,
    activation_bound: float | None = None,
    outer_divisors: Tensor | None = None,
    outer_group_size: int = OUTER_GROUP_SIZE,
    zero_kind: Literal["auto", "float"] = "auto",
    dtype: torch.dtype | None = None,
) -> Weight:
    """Makes a weight of exactly these codes and scales, on the device of `codes`.

    A value is the code's number times its scale. For integers that is `(code - zero) * scale`, or
    `code * scale + offset`. For experts, each tensor gains a leading `E`. See docs/formats.md.

    Args:
        codes: uint8 `[N, K]` or `[E, N, K]`, one unsigned code an element.
        format: A name such as `"int4"`, `"fp8"` or `"nf4"`, or a `Codebook`.
        scales: One for each group, so usually `[N, ceil(K / group_size)]`. float16, bfloat16 and
            float32 give the weight its dtype; with 8-bit scales it is bfloat16.
        zeros: Shaped like `scales`, whole or not. The default is `2 ** (bits - 1)`.
        offsets: Shaped like `scales`, in place of `zeros`.
        group_size: What shares a scale: a multiple of 16 columns, `(rows, columns)` for a block,
            None for a row, `"tensor"` for a matrix, or `"auto"` for the format's usual size.
        outer_scales: Multiply the scales: one number, or `[N, 1]`. int8 scales need one for every
            `outer_group_size` columns.
        outer_offsets: Multiply int8 offsets. Shaped like `outer_scales`.
        g_idx: `[K]`, the group of each column, where groups are not runs of adjacent ones. Experts
            may share it.
        activations: `"fp8"`, `"int8"`, `"mxfp8"`, `"mxfp4"` or `"nvfp4"` makes every product round
            `x` to that type first. `"fp8_folded"` also rounds int4 weights to FP8, which is lossy.
        activation_scale: One for each `"token"`, one for each `"group"` of 128 columns, or a
            positive number that serves all of `x`. For nvfp4 it is the second level; MX has none.
        activation_rounding: A producer's rule for scales of `x` that are powers of two.
        activation_bound: Clips `x` to this magnitude before its scales are found.
        outer_divisors: Divide the scales, in place of `outer_scales`. `quantize` gives nvfp4 these.
        outer_group_size: With int8 scales, the columns under an outer one: a multiple of 128.
        zero_kind: `"float"` keeps `zeros` as floats even if all are whole numbers.
        dtype: The weight's, in place of the one that `scales` gives.
    """
    checks.check_shape("codes", checks.check_dense("codes", codes).shape)
    if codes.dtype != torch.uint8:
        raise TypeError(f"codes.dtype is {codes.dtype}; it must be torch.uint8")
    checks.check_dense("scales", scales)
    others = {"zeros": zeros, "offsets": offsets}
    others |= {"outer_scales": outer_scales, "outer_offsets": outer_offsets}
    others["outer_divisors"] = outer_divisors
    for name, values in {"scales": scales, **others}.items():
        if values is not None and checks.check_dense(name, values).device != codes.device:
            raise ValueError(
                f"{name} is on {values.device}; it must be on {codes.device}, as codes"
            )
    numbers, lead, (n, k) = get_format(format), tuple(codes.shape[:-2]), codes.shape[-2:]
    rounding, x_scale = get_activations(activations, activation_scale)
    rounding = _with_rules(rounding, activation_rounding, activation_bound)
    height, size = get_group_shape(numbers, group_size)

    scales = _typed_scales(scales, numbers)
    if dtype is None:
        dtype = scales.dtype if scales.dtype in FLOAT_DTYPES else torch.bfloat16
    check_dtype(dtype)
    kind, scales, zeros = _typed_zeros(numbers, scales, zeros, offsets, zero_kind)
    if divides := outer_divisors is not None:
        if outer_scales is not None:
            raise ValueError("outer_scales and outer_divisors are both given; choose one")
        outer_scales = outer_divisors
    outer = _outer(scales, kind, outer_scales, outer_offsets, outer_group_size, divides)
    scheme = Scheme(numbers, size, scales.dtype, zeros is not None, kind, outer, rounding)

    groups = scheme.groups(k) if g_idx is None or scales.dim() != codes.dim() else scales.shape[-1]
    if height is None or (size is None and height == 1 and _is_one_a_matrix(scales, lead)):
        height = n
    grouping = f"for a {list(codes.shape)} weight with group_size={group_size!r}"
    parts = {"scales": _Rows("scales", scales, lead, n, height, max(groups, 1), grouping)}
    if zeros is not None:
        name = "zeros" if offsets is None else "offsets"
        parts["zeros"] = _Rows(name, zeros, lead, n, height, groups, grouping)
    for name, values in (("outer_scales", outer_scales), ("outer_offsets", outer_offsets)):
        if outer is not None and values is not None:
            shared = n if outer.group_size is None and _is_one_a_matrix(values, lead) else 1
            situation = f"for {list(codes.shape)} codes"
            parts[name] = _Rows(name, values, lead, n, shared, outer.groups(k), situation)

    def blocks(index: int, matrix: Tensor) -> Iterator[Quantized]:
        for rows in row_ranges(n, k, codes.device, _gpu_parts.get(), math.prod(lead)):
            others = {name: part.take(index, rows) for name, part in parts.items()}
            yield Quantized(matrix[rows], **others)

    matrices = [blocks(*pair) for pair in enumerate(each_matrix(codes, lead))]
    source = Source(scheme, lead, n, k, matrices, None, x_scale)
    return from_source(source, dtype, codes.device, g_idx)


class _Rows:
    """Holds a checked tensor, each of whose rows serves `height` rows of a matrix."""

    def __init__(
        self,
        name: str,
        values: Tensor,
        lead: Lead,
        n: int,
        height: int,
        columns: int,
        situation: str,
    ) -> None:
        shape = [*lead, -(-n // height), columns]
        if shape[-2:] == [1, 1] and _is_one_a_matrix(values, lead):
            values = values.reshape(-1).expand(math.prod(lead)).reshape(shape)
        if list(values.shape) != shape:
            raise ValueError(
                f"{name} has shape {list(values.shape)}; {situation} it must be {shape}"
            )
        self._matrices, self._height = each_matrix(values.detach(), lead), min(height, n)
        if values.is_floating_point() and not values.is_meta:
            for index, matrix in enumerate(self._matrices):
                with naming_expert(index, lead):
                    checks.check_finite(name, matrix)

    def take(self, index: int, rows: slice) -> Tensor:
        matrix = self._matrices[index]
        places = torch.arange(rows.start, rows.stop, device=matrix.device) // self._height
        return matrix.index_select(0, places)


def _is_one_a_matrix(values: Tensor, lead: Lead) -> bool:
    """Tells whether `values` is one number for each expert, or one for everything."""
    for_each = values.shape[: len(lead)] == lead and values.numel() == math.prod(lead)
    return for_each or values.numel() == 1


def _with_rules(
    kind: Activations | None, rule: Rounding | None, bound: float | None
) -> Activations | None:
    if kind is None and bound is not None:
        raise ValueError(f"activation_bound is {bound!r}; it needs activations")
    if rule is not None and (kind is None or rule not in ROUNDINGS):
        raise ValueError(
            f"activation_rounding is {rule!r}; it needs activations, and must be one of "
            f"{', '.join(ROUNDINGS)}"
        )
    return kind and Activations.named(kind.name, kind.scaling, rule, bound)


def _typed_scales(scales: Tensor, format: Format) -> Tensor:
    # Checkpoints hold 8-bit scales as plain bytes.
    if scales.dtype == torch.uint8 and format.usual_scale_dtype is not None:
        return scales.view(format.usual_scale_dtype)
    if scales.dtype not in SCALE_DTYPES:
        names = ", ".join(map(dtype_name, SCALE_DTYPES))
        raise TypeError(f"scales.dtype is {scales.dtype}; it must be one of {names}")
    return scales


def _typed_zeros(
    format: Format, scales: Tensor, zeros: Tensor | None, offsets: Tensor | None, zero_kind: str
) -> tuple[ZeroKind, Tensor, Tensor | None]:
    """Returns the kind of zeros, and the scales and zeros in dtypes that hold them exactly."""
    if zero_kind not in ("auto", "float") or (zero_kind == "float" and zeros is None):
        raise ValueError(f"zero_kind is {zero_kind!r}; it must be 'auto', or 'float' with zeros")
    if zeros is not None and offsets is not None:
        raise ValueError("zeros and offsets are both given; a weight has one or the other")
    name, values = ("zeros", zeros) if offsets is None else ("offsets", offsets)
    if values is None:
        return "integer", scales, None
    checks.check_takes_zeros(f"{name} is given", format)
    kind: ZeroKind = "float" if offsets is None else "offset"
    if offsets is None and zero_kind == "auto" and _are_codes(values, format):
        return "integer", scales, values.to(torch.uint8)
    if offsets is not None and torch.int8 in (scales.dtype, values.dtype):
        if scales.dtype != values.dtype:
            raise TypeError(
                f"offsets.dtype is {values.dtype} and scales.dtype is {scales.dtype}; "
                "both must be torch.int8, or neither"
            )
        return kind, scales, values
    checks.check_float(f"{name}.dtype", values.dtype)
    if scales.dtype in FLOAT_DTYPES and scales.dtype != values.dtype:
        return kind, scales.float(), values.float()
    return kind, scales, values


def _are_codes(zeros: Tensor, format: Format) -> bool:
    """Tells whether these are whole numbers in the range of the codes. Integers must be."""
    if zeros.is_complex() or (zeros.is_floating_point() and zeros.itemsize == 1):
        checks.check_float("zeros.dtype", zeros.dtype)
    if zeros.is_meta or not zeros.numel():
        return not zeros.is_floating_point()
    if zeros.is_floating_point():
        return zeros.equal(zeros.round().clamp(0, format.max_code))
    checks.check_codes("zeros", zeros if zeros.itemsize == 1 else zeros.long(), format)
    return True


def _outer(
    scales: Tensor,
    kind: ZeroKind,
    outer_scales: Tensor | None,
    outer_offsets: Tensor | None,
    size: int,
    divides: bool,
) -> Outer | None:
    grouped = scales.dtype == torch.int8
    if size != OUTER_GROUP_SIZE and not grouped:
        raise ValueError(f"outer_group_size is {size!r}, which needs int8 scales")
    if (outer_offsets is not None) != (grouped and kind == "offset"):
        state = "missing" if outer_offsets is None else "given"
        raise ValueError(f"outer_offsets is {state}; int8 offsets need it, and nothing else does")
    if outer_scales is None:
        if grouped:
            raise TypeError("scales.dtype is torch.int8; such scales need outer_scales")
        return None
    checks.check_float("outer_scales.dtype", outer_scales.dtype)
    if outer_offsets is not None and outer_offsets.dtype != outer_scales.dtype:
        raise TypeError(
            f"outer_offsets.dtype is {outer_offsets.dtype}; it must be {outer_scales.dtype}, "
            "as outer_scales"
        )
    return Outer(size if grouped else None, outer_scales.dtype, divides)

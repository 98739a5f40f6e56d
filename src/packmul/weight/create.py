"""`pack` and `quantize`: the two ways to make a weight."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from packmul.formats import (
    GroupSize,
    Quantized,
    Scheme,
    get_format,
    get_group_size,
    quantize_rows,
)
from packmul.layouts.base import row_ranges
from packmul.weight import checks
from packmul.weight.storage import store
from packmul.weight.tensor import LayoutCell, Weight


def pack(
    codes: Tensor,
    format: str,
    *,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_size: GroupSize = "auto",
) -> Weight:
    """Makes a weight whose values are `(codes - zeros) * scales`, on the device of `codes`.

    Args:
        codes: uint8 `[N, K]`, one unsigned code an element.
        format: `"int4"` or `"int8"`.
        scales: `[N, ceil(K / group_size)]` in float16, bfloat16 or float32. They are kept exactly,
            and give the weight its dtype.
        zeros: Whole numbers in the range of the codes, shaped like `scales`. The default is
            `2 ** (bits - 1)`.
        group_size: 32, 64, 128, None for one group a row, or `"auto"` for the format's usual size.
    """
    checks.check_matrix("codes", checks.check_dense("codes", codes).shape)
    if codes.dtype != torch.uint8:
        raise TypeError(f"codes.dtype is {codes.dtype}; it must be torch.uint8")
    checks.check_float("scales.dtype", checks.check_dense("scales", scales).dtype)
    for name, values in (("scales", scales), ("zeros", zeros)):
        if values is not None and checks.check_dense(name, values).device != codes.device:
            raise ValueError(
                f"{name} is on {values.device}; it must be on {codes.device}, as codes"
            )
    scheme = make_scheme(format, group_size, scales.dtype, symmetric=zeros is None)
    n, k = codes.shape
    checks.check_groups(scheme, n, k, Quantized(codes, scales, zeros))
    if not codes.is_meta:
        if zeros is not None:
            checks.check_codes("zeros", zeros, scheme.format)
        if zeros is not None and zeros.is_floating_point() and zeros.frac().any():
            raise ValueError("zeros holds a fraction; zero points must be whole numbers")

    whole = Quantized(codes, scales.detach(), None if zeros is None else zeros.to(torch.uint8))
    blocks = (whole.take(rows) for rows in row_ranges(n, k, codes.device))
    return from_blocks(scheme, n, k, blocks, scales.dtype, codes.device)


def quantize(
    dense: Tensor, format: str, *, group_size: GroupSize = "auto", symmetric: bool = True
) -> Weight:
    """Quantizes a matrix, searching each group's scale for the least squared error.

    Args:
        dense: `[N, K]` in float16, bfloat16 or float32, without NaN or Inf. The weight takes its
            device, and the scales its dtype.
        format: `"int4"` or `"int8"`.
        group_size: 32, 64, 128, None for one group a row, or `"auto"` for the format's usual size.
        symmetric: False gives each group a zero point.
    """
    checks.check_matrix("dense", checks.check_dense("dense", dense).shape)
    checks.check_float("dense.dtype", dense.dtype)
    scheme = make_scheme(format, group_size, dense.dtype, symmetric)
    n, k = dense.shape

    def blocks() -> Iterator[Quantized]:
        # The search is hundreds of small launches a range, so a GPU gets few, large ones.
        for rows in row_ranges(n, k, dense.device, gpu_parts=8):
            block = dense.detach()[rows]
            checks.check_finite("dense", block, rows.start)
            yield quantize_rows(scheme, block)

    return from_blocks(scheme, n, k, blocks(), dense.dtype, dense.device)


def make_scheme(
    format: str, group_size: GroupSize, scale_dtype: torch.dtype, symmetric: bool
) -> Scheme:
    """The scheme that a user's arguments name."""
    checks.check_flag("symmetric", symmetric)
    numbers = get_format(format)
    return Scheme(numbers, get_group_size(numbers, group_size), scale_dtype, not symmetric)


def from_blocks(
    scheme: Scheme,
    n: int,
    k: int,
    blocks: Iterable[Quantized],
    dtype: torch.dtype,
    device: torch.device,
    g_idx: Tensor | None = None,
) -> Weight:
    """Makes a weight from its rows, and raises unless every one of its values is a number."""
    if g_idx is not None and not g_idx.cpu().long().equal(
        torch.arange(k) // (scheme.group_size or k)
    ):
        raise NotImplementedError("g_idx must put consecutive columns in each group")

    def checked() -> Iterator[Quantized]:
        first_row = 0
        for block in blocks:
            checks.check_values(scheme, block, first_row)
            first_row += len(block.codes)
            yield block

    data, layout = store(scheme, n, k, device, checked())
    return Weight(data, LayoutCell(layout), dtype)

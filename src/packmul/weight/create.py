"""Makes weights: from a dense matrix, or from blocks of quantized rows."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from packmul.formats import (
    SCALE_DTYPES,
    Codebook,
    Format,
    GroupSize,
    Outer,
    Quantized,
    Quantizer,
    Scheme,
    TableFormat,
    ZeroKind,
    dtype_name,
    get_format,
    get_group_shape,
)
from packmul.layouts.base import row_ranges
from packmul.weight import checks
from packmul.weight.order import Order, sort_columns
from packmul.weight.storage import store
from packmul.weight.tensor import LayoutCell, Weight

OUTER_GROUP_SIZE = 256
"""Columns under one outer scale, where scales are int8. It is that of GGUF's K-quants."""


def quantize(
    dense: Tensor,
    format: str | Codebook,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
) -> Weight:
    """Quantizes a matrix, searching each group's scale for the least squared error.

    Args:
        dense: `[N, K]` in float16, bfloat16 or float32, without NaN or Inf. The weight takes its
            device and dtype.
        format: A name such as `"int4"`, `"fp8"` or `"nf4"`, or a `Codebook`. See docs/formats.md.
        group_size: What shares a scale: a multiple of 16 columns, `(rows, columns)` for a block,
            None for a row, `"tensor"` for everything, or `"auto"` for the format's usual size.
        symmetric: False gives each group of an integer format a zero point.
        zero_kind: With `symmetric=False`: an `"integer"` or `"float"` zero point, or an `"offset"`.
        scale_dtype: The default is the format's own, or else that of `dense`. float8_e4m3fn and
            int8 bring a second level of scales.
    """
    checks.check_matrix("dense", checks.check_dense("dense", dense).shape)
    checks.check_float("dense.dtype", dense.dtype)
    scheme = make_scheme(format, group_size, dense.dtype, symmetric, zero_kind, scale_dtype)
    group_rows, _ = get_group_shape(scheme.format, group_size)
    (n, k), dense = dense.shape, dense.detach()

    def blocks() -> Iterator[Quantized]:
        # The search is hundreds of small launches a range, so a GPU gets few, large ones.
        ranges = row_ranges(n, k, dense.device, gpu_parts=8)
        for rows in ranges:
            checks.check_finite("dense", dense[rows], rows.start)
        quantizer = Quantizer(scheme, dense, group_rows)
        height = min(group_rows or 1, n)
        whole, step = n - n % height, max(ranges[0].stop // height, 1) * height
        for block in (*dense[:whole].split(step), dense[whole:]):
            if len(block):
                yield quantizer.rows(block)

    return assemble(scheme, n, k, blocks(), dense.dtype, dense.device)


def make_scheme(
    format: str | Codebook,
    group_size: GroupSize,
    dtype: torch.dtype,
    symmetric: bool,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
) -> Scheme:
    """The scheme that `quantize` gives a matrix of `dtype` for these arguments."""
    checks.check_flag("symmetric", symmetric)
    numbers = get_format(format)
    _, size = get_group_shape(numbers, group_size)
    if not isinstance(zero_kind, str) or zero_kind not in ("integer", "float", "offset"):
        raise ValueError(f"zero_kind is {zero_kind!r}; it must be 'integer', 'float' or 'offset'")
    if symmetric and zero_kind != "integer":
        raise ValueError(f"zero_kind is {zero_kind!r}, which needs symmetric=False")
    if not symmetric:
        checks.check_takes_zeros("symmetric is False", numbers)
    if scale_dtype is None:
        scale_dtype = numbers.usual_scale_dtype or _scale_dtype_for(numbers, dtype)
    elif scale_dtype not in SCALE_DTYPES:
        names = ", ".join(map(dtype_name, SCALE_DTYPES))
        raise TypeError(f"scale_dtype is {scale_dtype!r}; it must be None, or torch's {names}")
    outer = {
        torch.float8_e4m3fn: Outer(None, torch.float32, divides=True),
        torch.int8: Outer(OUTER_GROUP_SIZE, dtype),
    }.get(scale_dtype)
    return Scheme(numbers, size, scale_dtype, not symmetric, zero_kind, outer)


def _scale_dtype_for(format: Format, dtype: torch.dtype) -> torch.dtype:
    """A table far from 1 would send the scales of ordinary weights out of float16's range."""
    far = isinstance(format, TableFormat) and not 2.0**-4 <= format.largest <= 2.0**8
    return torch.float32 if far and dtype == torch.float16 else dtype


def from_blocks(
    scheme: Scheme,
    n: int,
    k: int,
    blocks: Iterable[Quantized],
    dtype: torch.dtype,
    device: torch.device,
    g_idx: Tensor | None = None,
) -> Weight:
    """Makes a weight from its rows, and raises unless every one of its values is a number.

    `g_idx` names each column's group, of which the blocks may then have any number.
    """
    sorting, last_group = None, 0
    if g_idx is not None:
        g_idx = checks.check_g_idx(g_idx, k, scheme)
        sorting, last_group = sort_columns(scheme, g_idx), int(g_idx.max())

    def checked() -> Iterator[Quantized]:
        first_row = 0
        for block in blocks:
            checks.check_codes("codes", block.codes, scheme.format, first_row)
            checks.check_scales(scheme, block, first_row)
            if last_group >= (groups := block.scales.shape[1]):
                raise ValueError(f"g_idx holds {last_group}; it must be from 0 to {groups - 1}")
            first_row += len(block.codes)
            yield block if sorting is None else sorting.apply(block.to(device))

    if sorting is None:
        return assemble(scheme, n, k, checked(), dtype, device)
    checks.check_matrix("the weight with its groups padded", (n, sorting.k))
    return assemble(sorting.scheme, n, sorting.k, checked(), dtype, device, sorting.order)


def assemble(
    scheme: Scheme,
    n: int,
    k: int,
    blocks: Iterable[Quantized],
    dtype: torch.dtype,
    device: torch.device,
    order: Order | None = None,
) -> Weight:
    """Makes a weight from rows that are known to be sound, with `k` columns as they are stored."""
    data, layout = store(scheme, n, k, device, blocks)
    if order is None:
        return Weight(data, None, LayoutCell(layout, k), dtype)
    columns = order.columns.to(device, memory_format=torch.contiguous_format, copy=True)
    return Weight(data, columns, LayoutCell(layout, order.k), dtype)

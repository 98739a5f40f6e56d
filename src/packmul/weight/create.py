"""Makes weights: from a dense tensor, or from blocks of quantized rows."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.formats import (
    SCALE_DTYPES,
    Activations,
    ActivationScale,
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
    get_activations,
    get_format,
    get_group_shape,
)
from packmul.formats.moments import Moments
from packmul.layouts.base import row_ranges
from packmul.weight import checks
from packmul.weight.storage import allocate, choose_layout, compacted, fill
from packmul.weight.streams import Resident, Source, each_matrix
from packmul.weight.tensor import LayoutCell, Weight

OUTER_GROUP_SIZE = 256
"""Columns under one outer scale, where scales are int8. It is that of GGUF's K-quants."""

# Feedback launches as much for one row as for all, so it takes as many numbers as memory allows.
_FEEDBACK_SIZE = 1 << 26


class Measured(NamedTuple):
    """What calibration has found out about a matrix."""

    moments: Moments | None = None  # of its inputs, unless it had none
    peak: float = 0.0  # the largest magnitude in the matrices whose divisor it must share


UNMEASURED = Measured()


def quantize(
    dense: Tensor,
    format: str | Codebook,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
    activations: str | None = None,
    activation_scale: ActivationScale = "token",
) -> Weight:
    """Quantizes a matrix or experts, searching each group's scale for the least squared error.

    Args:
        dense: `[N, K]` or `[E, N, K]` in float16, bfloat16 or float32, without NaN or Inf. The
            weight takes its device and dtype. Each expert is quantized as if it were alone. Of a
            `Weight` it takes the values that `dequantize` gives, one matrix at a time.
        format: A name such as `"int4"`, `"fp8"` or `"nf4"`, or a `Codebook`. See docs/formats.md.
        group_size: What shares a scale: a multiple of 16 columns, `(rows, columns)` for a block,
            None for a row, `"tensor"` for a matrix, or `"auto"` for the format's usual size.
        symmetric: False gives each group of an integer format a zero point.
        zero_kind: With `symmetric=False`: an `"integer"` or `"float"` zero point, or an `"offset"`.
        scale_dtype: The default is the format's own, or else that of `dense`. float8_e4m3fn and
            int8 bring a second level of scales.
        activations: `"fp8"`, `"int8"`, `"mxfp8"`, `"mxfp4"` or `"nvfp4"` makes every product round
            `x` to that type first. `"fp8_folded"` also rounds int4 weights to FP8, which is lossy.
        activation_scale: One for each `"token"`, one for each `"group"` of 128 columns, or a
            positive number that serves all of `x`. For nvfp4 it is the second level; MX has none.
    """
    options = symmetric, zero_kind, scale_dtype, activations, activation_scale
    return quantize_measured(dense, UNMEASURED, format, group_size, *options)


def quantize_measured(
    dense: Tensor,
    measured: Measured,
    format: str | Codebook,
    group_size: GroupSize,
    symmetric: bool,
    zero_kind: ZeroKind,
    scale_dtype: torch.dtype | None,
    activations: str | None,
    activation_scale: ActivationScale,
) -> Weight:
    """Does the work of `quantize`, and makes use of whatever has been `measured`."""
    if not isinstance(dense, Weight):
        checks.check_dense("dense", dense)
    checks.check_shape("dense", dense.shape)
    checks.check_float("dense.dtype", dense.dtype)
    kind, x_scale = get_activations(activations, activation_scale)
    scheme = make_scheme(format, group_size, dense.dtype, symmetric, zero_kind, scale_dtype, kind)
    group_rows, _ = get_group_shape(scheme.format, group_size)
    lead, (n, k) = tuple(dense.shape[:-2]), dense.shape[-2:]
    # The search is hundreds of small launches a range, so a GPU gets few, large ones.
    ranges = row_ranges(n, k, dense.device, gpu_parts=8, experts=math.prod(lead))

    def blocks(source: Tensor | Resident) -> Iterator[Quantized]:
        if isinstance(source, Tensor):
            matrix = source
        else:
            matrix = torch.empty(n, k, dtype=dense.dtype, device=dense.device)
            source.decode_into(matrix)
        for rows in ranges:
            checks.check_finite("dense", matrix[rows], rows.start)
        quantizer = Quantizer(scheme, matrix, group_rows, *measured)
        height = min(group_rows or 1, n)
        at_once = ranges[0].stop if measured.moments is None else _FEEDBACK_SIZE // k
        whole, step = n - n % height, max(at_once // height, 1) * height
        for block in (*matrix[:whole].split(step), matrix[whole:]):
            if len(block):
                yield quantizer.rows(block)

    sources = dense._matrices() if isinstance(dense, Weight) else each_matrix(dense.detach(), lead)
    matrices = [blocks(source) for source in sources]
    x_scale = checks.check_x_scale(x_scale, scheme, dense.device)
    return assemble(Source(scheme, lead, n, k, matrices, None, x_scale), dense.dtype, dense.device)


def make_scheme(
    format: str | Codebook,
    group_size: GroupSize,
    dtype: torch.dtype,
    symmetric: bool,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
    activations: Activations | None = None,
) -> Scheme:
    """Returns the scheme that `quantize` gives a matrix of `dtype` for these arguments."""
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
    return Scheme(numbers, size, scale_dtype, not symmetric, zero_kind, outer, activations)


def _scale_dtype_for(format: Format, dtype: torch.dtype) -> torch.dtype:
    """A table far from 1 would send the scales of ordinary weights out of float16's range."""
    far = isinstance(format, TableFormat) and not 2.0**-4 <= format.largest <= 2.0**8
    return torch.float32 if far and dtype == torch.float16 else dtype


def from_source(
    source: Source, dtype: torch.dtype, device: torch.device, g_idx: Tensor | None = None
) -> Weight:
    """Makes a weight from unchecked rows, and raises unless every one of its values is a number.

    `g_idx` names each column's group, of which the blocks may then have any number.
    """
    scheme, lead, n, k = source[:4]
    checks.check_shape("the weight", (*lead, n, k))
    last_groups = [0] * len(source.matrices)
    if g_idx is not None:
        g_idx = checks.check_g_idx(g_idx, lead, k, scheme)
        last_groups = g_idx.amax(1).tolist()

    def checked(blocks: Iterable[Quantized], last_group: int) -> Iterator[Quantized]:
        first_row = 0
        for block in blocks:
            checks.check_codes("codes", block.codes, scheme.format, first_row)
            checks.check_scales(scheme, block, first_row)
            if last_group >= (groups := block.scales.shape[1]):
                raise ValueError(f"g_idx holds {last_group}; it must be from 0 to {groups - 1}")
            first_row += len(block.codes)
            yield block.to(device)

    source = source._replace(
        matrices=[*map(checked, source.matrices, last_groups)],
        x_scale=checks.check_x_scale(source.x_scale, scheme, device),
    )
    return assemble(source if g_idx is None else source.sorted(g_idx), dtype, device)


def assemble(source: Source, dtype: torch.dtype, device: torch.device) -> Weight:
    """Makes a weight from rows that are known to be sound. It shares no memory with `source`."""
    checks.check_shape("the weight with its groups padded", (source.n, source.k))
    layout = choose_layout(source.scheme, source.n, source.k, device)
    inner = {
        name: part.to(device, memory_format=torch.contiguous_format, copy=True)
        for name, part in source.companions().items()
    }
    packed = allocate(layout, source.lead, device)
    inner["_packed"], layout = compacted(packed, fill(packed, layout, source.matrices))
    k = source.k if source.order is None else source.order.k
    return Weight(inner, LayoutCell(layout, k), dtype)

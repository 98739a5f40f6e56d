"""The reference decoder: the definition of what codes mean."""

from collections.abc import Iterator

import torch
from torch import Tensor

from packmul.formats.numbers import IntegerFormat
from packmul.formats.scheme import Quantized, Scheme


def decode(scheme: Scheme, rows: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Applies the formulas of `Scheme`, with every step in `dtype`.

    The two levels of scales are combined first, as the producers of checkpoints do.
    """
    if scheme.folds:
        return _decode_folded(scheme, rows, dtype)
    format = scheme.format
    if isinstance(format, IntegerFormat):
        values = rows.codes.to(dtype, memory_format=torch.contiguous_format)
        if rows.zeros is None:
            values -= format.default_zero
    else:
        table = format.table_on(rows.codes.device, dtype)
        values = table.index_select(0, rows.codes.int().flatten()).view(rows.codes.shape)
    scales, zeros = group_scales(scheme, rows, dtype), group_zeros(scheme, rows, dtype)
    for part, groups in _by_group(values, scheme.group_size):
        if zeros is not None and scheme.zero_kind != "offset":
            part -= zeros[:, groups, None]
        part *= scales[:, groups, None]
        if zeros is not None and scheme.zero_kind == "offset":
            part += zeros[:, groups, None]
    return values


def group_scales(scheme: Scheme, rows: Quantized, dtype: torch.dtype) -> Tensor:
    """Returns `[rows, groups]` with the outer scales applied, perhaps as a view of `rows`."""
    scales = rows.scales.to(dtype)
    if scheme.outer is None or rows.outer_scales is None:
        return scales
    outer = _for_each_group(scheme, rows.outer_scales.to(dtype), scales.shape[1])
    return scales / outer if scheme.outer.divides else scales * outer


def group_zeros(scheme: Scheme, rows: Quantized, dtype: torch.dtype) -> Tensor | None:
    """Returns `[rows, groups]` of zero points, or of offsets with the outer ones applied."""
    if rows.zeros is None:
        return None
    zeros = rows.zeros.to(dtype)
    if rows.outer_offsets is None:
        return zeros
    return zeros * _for_each_group(scheme, rows.outer_offsets.to(dtype), zeros.shape[1])


def _decode_folded(scheme: Scheme, rows: Quantized, dtype: torch.dtype) -> Tensor:
    """Only a scale's mantissa goes through e4m3, so a weight depends on no other group's scale."""
    assert isinstance(scheme.format, IntegerFormat)
    levels = rows.codes.to(torch.float32, memory_format=torch.contiguous_format)
    levels -= scheme.format.default_zero
    scales = rows.scales.float()
    mantissas = 2 * scales.frexp().mantissa  # their sizes are from 1 to 2, or 0
    for part, groups in _by_group(levels, scheme.group_size):
        part *= mantissas[:, groups, None]
    values = levels.to(torch.float8_e4m3fn).to(dtype)
    powers = (scales / mantissas).nan_to_num(0).to(dtype)
    for part, groups in _by_group(values, scheme.group_size):
        part *= powers[:, groups, None]
    return values


def _for_each_group(scheme: Scheme, outer: Tensor, groups: int) -> Tensor:
    if scheme.outer is None or scheme.outer.group_size is None or scheme.group_size is None:
        return outer
    repeats = min(scheme.outer.group_size // scheme.group_size, groups)
    return outer.repeat_interleave(repeats, 1)[:, :groups]


def _by_group(values: Tensor, size: int | None) -> Iterator[tuple[Tensor, slice]]:
    """Returns the whole groups and then the short one, as `[row, group, element]` views."""
    size = size or values.shape[1]
    whole, rest = divmod(values.shape[1], size)
    if whole:
        yield values[:, : whole * size].unflatten(1, (whole, size)), slice(whole)
    if rest:
        yield values[:, None, whole * size :], slice(whole, None)

"""Keeps decoded weights inside fp16's range.

Kernels multiply a code's value by its scale in x's dtype, and a packed weight serves both fp16 and
bf16. So a row whose products would overflow fp16, or whose scales would lose bits to its
subnormals, hands a power of two to an fp32 *row scale* that is applied to the finished sums. That
also takes whatever else is the same for a whole row.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import (
    FloatFormat,
    Format,
    IntegerFormat,
    Quantized,
    Scheme,
    TableFormat,
    group_scales,
    group_zeros,
)

TOP_EXPONENT = 15  # values under 2**15 round to a finite fp16
_FP16_MIN_EXPONENT = -14  # of the smallest normal number
# bf16 kernels decode weights up to 2**20 too small and correct the sums afterwards, so a scale
# needs room above bf16's smallest normal number, 2**-126.
_SMALLEST_SCALE = 2.0**-100
_E4M3_EXPONENT = 9  # it ends at 448
# With FP8 activations, MXFP4's scales are folded into e4m3 weights. A row's largest scale, which
# `split_scales` makes 2**11, multiplies them by 2**6, so that 6 becomes 384. Its smallest may be
# 2**0, under which 0.5 becomes 2**-6, the least normal e4m3.
FOLD_EXPONENT = 5
# int4's scales are folded as they are stored. The largest lies under 2**5, so that 8 times it is at
# most 256. The smallest may be that least normal e4m3.
_SMALLEST_FOLDED_SCALE = 2.0**-6
_TABLE_EXPONENT = 8  # leaves a table's values and its scales each a range of 2**21


class SplitScales(NamedTuple):
    """`scaled(scheme, rows, powers)` gives back the original rows exactly.

    Unless its row is wide, a scale is 0 or has a size from `2**-100` to `2**(15 - headroom)`.
    """

    rows: Quantized
    powers: Tensor  # float32, for each row
    wide: Tensor  # for each row: no power of two brings all of it into range


def headroom(format: Format) -> int:
    """Whatever a kernel multiplies by a scale is smaller than 2 to this power."""
    if isinstance(format, IntegerFormat):
        return format.bits
    return _TABLE_EXPONENT if isinstance(format, TableFormat) else _largest_exponent(format)


def table_unit(format: Format) -> float:
    """Kernels know a table's values in this unit, a power of two that the row scale holds."""
    return 2.0 ** (_largest_exponent(format) - headroom(format)) if is_table(format) else 1.0


def scale_unit(scheme: Scheme) -> float:
    """Kernels know e4m3 scales in this unit, as those are too narrow to give up a power of two."""
    if scheme.scale_dtype != torch.float8_e4m3fn or not has_group_scales(scheme):
        return 1.0
    if scheme.is_block_scaled:  # the MMA applies them as they are
        return 1.0
    return 2.0 ** max(0, _E4M3_EXPONENT + headroom(scheme.format) - TOP_EXPONENT)


def is_table(format: Format) -> bool:
    return isinstance(format, TableFormat)


def is_affine(scheme: Scheme) -> bool:
    """Whether a weight of 0 may fall between two codes."""
    return scheme.has_zeros and scheme.zero_kind != "integer"


def has_group_scales(scheme: Scheme) -> bool:
    """Without them, a row's one scale joins its row scale. An offset needs it sooner than that."""
    return scheme.group_size is not None or is_affine(scheme)


def may_fold(scheme: Scheme) -> bool:
    """Whether scales can go into 8-bit weights exactly, unless they are wide: see FOLD_EXPONENT."""
    format, is_bytewise = scheme.format, scheme.activations and not scheme.is_block_scaled
    is_e2m1 = isinstance(format, FloatFormat) and (format.bits, format.mantissa_bits) == (4, 1)
    has_powers = scheme.scale_dtype == torch.float8_e8m0fnu and scheme.group_size is not None
    return bool(is_bytewise) and is_e2m1 and has_powers


def has_row_outer(scheme: Scheme) -> bool:
    return scheme.outer is not None and scheme.outer.group_size is None


def are_powers(scheme: Scheme) -> bool:
    """Whether every row scale is a power of two."""
    return has_group_scales(scheme) and not has_row_outer(scheme)


def row_multipliers(scheme: Scheme, rows: Quantized) -> Tensor:
    """Returns what each row scale holds beside its power of two, in float64."""
    unit = table_unit(scheme.format) * scale_unit(scheme)
    if rows.outer_scales is None or scheme.outer is None or not has_row_outer(scheme):
        return torch.full([len(rows.codes)], unit, dtype=torch.float64, device=rows.codes.device)
    outer = rows.outer_scales[:, 0].double()
    return unit / outer if scheme.outer.divides else unit * outer


def scaled(scheme: Scheme, rows: Quantized, powers: Tensor) -> Quantized:
    """Multiplies each row's weights by a power of two, through the floats that set their size."""
    return rows._replace(
        **{
            name: (part.double() * powers.double()[:, None]).to(part.dtype)
            for name, part in _carriers(scheme, rows).items()
        }
    )


def split_scales(scheme: Scheme, rows: Quantized) -> SplitScales:
    room, (size, reach) = headroom(scheme.format), _sizes(scheme, rows)
    # frexp gives the e with 2**(e - 1) <= size < 2**e.
    top = _E4M3_EXPONENT if scheme.folds else TOP_EXPONENT
    needed = torch.frexp(reach.amax(1)).exponent - top
    if scheme.scale_dtype == torch.float8_e4m3fn:  # see `scale_unit`
        shift = torch.zeros_like(needed)
    elif isinstance(scheme.format, IntegerFormat) and not (has_row_outer(scheme) or scheme.folds):
        # The smallest shift that does the job; where both ends cannot fit, the top wins.
        bottom = torch.frexp(size.masked_fill(size == 0, 1).amin(1)).exponent - 1
        shift = (bottom - _FP16_MIN_EXPONENT).clamp(max=0).maximum(needed)
    else:  # a product can be far smaller than its scale, so it gets all the room that there is
        shift = needed
    powers = ((shift.clamp(-126, 127) + 127) << 23).view(torch.float32)

    moved, power = scaled(scheme, rows, powers.double().reciprocal()), powers.double()[:, None]
    lossless = torch.ones_like(powers, dtype=torch.bool)
    for name, part in _carriers(scheme, rows).items():
        lossless &= (getattr(moved, name).double() * power == part.double()).all(1)
    # One ulp of a weight's two is spent here: relative, or a subnormal step at the largest code.
    multiplier = row_multipliers(scheme, rows).abs()[:, None]
    step = 2.0 ** (-24 - room) / multiplier
    accurate = ((size / power).half() * power - size).abs() <= (size * 2.0**-11).maximum(step)
    # A weight may be subnormal in the kernel only if the row scale keeps its error that small.
    stays_normal = size / power * _least_value(scheme.format) >= 2.0**_FP16_MIN_EXPONENT
    accurate &= (size == 0) | stays_normal | (power * multiplier <= 2)
    accurate &= (size == 0) | (size / power >= _SMALLEST_SCALE)
    if may_fold(scheme):
        accurate &= (size / power >= 1) | _is_blank(scheme, rows)
    if scheme.folds:  # these weights never pass through 16 bits
        accurate = (size / power >= _SMALLEST_FOLDED_SCALE) | (size == 0) | _is_blank(scheme, rows)
    wide = ~(lossless & accurate.all(1)) | (needed > shift.clamp(max=127))
    powers = powers.where(lossless, 1.0)
    return SplitScales(scaled(scheme, rows, powers.double().reciprocal()), powers, wide)


def has_wide_scales(scheme: Scheme, rows: Quantized) -> bool:
    """Whether `TiledLayout.wide_scales` must be set for these rows. Waits for the device."""
    return has_group_scales(scheme) and bool(split_scales(scheme, rows).wide.any())


def _largest_exponent(format: Format) -> int:
    return math.frexp(format.largest)[1]


def _least_value(format: Format) -> float:
    return min(abs(value) for value in format.values if abs(value) > 0) / table_unit(format)


def _carriers(scheme: Scheme, rows: Quantized) -> dict[str, Tensor]:
    has_offsets = scheme.has_zeros and scheme.zero_kind == "offset"
    grouped_outer = scheme.outer is not None and not has_row_outer(scheme)
    names = ("outer_scales", "outer_offsets") if grouped_outer else ("scales", "zeros")
    return {name: getattr(rows, name) for name in names[: 1 + has_offsets]}


def _is_blank(scheme: Scheme, rows: Quantized) -> Tensor:
    """Tells for each group of floats or symmetric integers whether all of them are zero."""
    format, group_size = scheme.format, scheme.group_size
    assert group_size is not None
    if isinstance(format, IntegerFormat):
        magnitudes = rows.codes ^ format.default_zero
    else:
        magnitudes = rows.codes & format.max_code >> 1
    padded = pad(magnitudes, (0, -magnitudes.shape[1] % group_size))
    return torch.unflatten(padded, 1, (-1, group_size)).amax(2).eq(0)


def _sizes(scheme: Scheme, rows: Quantized) -> tuple[Tensor, Tensor]:
    """Returns the size of each group's scale, and a bound on that of its weights, in float64."""
    if has_row_outer(scheme):  # it is part of the row scale
        rows = rows._replace(outer_scales=None)
    size = group_scales(scheme, rows, torch.float64).abs() / scale_unit(scheme)
    if scheme.scale_dtype == torch.float8_e8m0fnu and isinstance(scheme.format, FloatFormat):
        # This type has no 0, so a group of zeros often gets 2**-127, which must not count.
        size = size.masked_fill(_is_blank(scheme, rows) & (size < _SMALLEST_SCALE), 0)
    reach = size * 2.0 ** headroom(scheme.format)
    if is_affine(scheme) and (zeros := group_zeros(scheme, rows, torch.float64)) is not None:
        reach += zeros.abs() if scheme.zero_kind == "offset" else zeros.abs() * size
    return size, reach

"""Keeps decoded weights inside fp16's range.

Kernels multiply `code - zero` by its scale in x's dtype, and a packed weight serves both fp16 and
bf16. So a row whose products would overflow fp16, or whose scales would lose bits to its
subnormals, hands a power of two to an fp32 factor that is applied to the finished sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packmul.formats import Scheme

_FP16_MIN_EXPONENT = -14  # of the smallest normal number
_FP16_MAX_EXPONENT = 15  # values under 2**15 round to a finite number
# bf16 kernels decode weights 2**17 too small and lift the sums afterwards, so a scale needs room
# above bf16's smallest normal number, 2**-126.
_SMALLEST_SCALE = 2.0**-100


class SplitScales(NamedTuple):
    """`scales * factors[:, None]` equals the original scales exactly.

    Unless its row is wide, a scale is 0 or has a size from `2**-100` to `2**(15 - bits)`.
    """

    scales: Tensor
    factors: Tensor
    wide: Tensor  # for each row: no power of two brings all of it into range


def split_scales(scheme: Scheme, scales: Tensor) -> SplitScales:
    exact = scales.double()
    size = exact.abs()
    # frexp gives the e with 2**(e - 1) <= size < 2**e.
    top = torch.frexp(size.amax(1)).exponent + scheme.format.bits
    bottom = torch.frexp(size.masked_fill(size == 0, 1).amin(1)).exponent - 1
    # The smallest shift that does the job; where both ends cannot fit, the top wins.
    shift = (bottom - _FP16_MIN_EXPONENT).clamp(min=-126, max=0).maximum(top - _FP16_MAX_EXPONENT)
    factors = ((shift + 127) << 23).view(torch.float32)

    moved = (exact / factors[:, None]).to(scales.dtype)
    # One ulp of a weight's two is spent here: relative, or a subnormal step at the largest code.
    allowed = (size * 2.0**-11).clamp(min=2.0 ** (-24 - scheme.format.bits))
    accurate = (moved.half().double() * factors[:, None] - exact).abs() <= allowed
    accurate &= (moved == 0) | (moved.abs().float() >= _SMALLEST_SCALE)
    lossless = (moved.double() * factors[:, None] == exact).all(1)
    return SplitScales(
        scales=moved.where(lossless[:, None], scales),
        factors=factors.where(lossless, 1.0),
        wide=~(lossless & accurate.all(1)),
    )


def has_wide_scales(scheme: Scheme, scales: Tensor) -> bool:
    """Whether `RecordLayout.wide_scales` must be set for these rows. Waits for the device."""
    return scheme.group_size is not None and bool(split_scales(scheme, scales).wide.any())

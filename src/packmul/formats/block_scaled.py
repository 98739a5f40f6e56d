"""Block-scaled activations: the reference for rounding `x` to MXFP8, MXFP4 or NVFP4."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats.activations import MANTISSA_BITS, SMALLEST_SCALE, Activations
from packmul.formats.numbers import FORMATS

OUTER_BYTES = 4
_E4M3 = torch.float8_e4m3fn
_LARGEST_E4M3 = 448
_E8M0_NAN = 255


class BlockScaled(NamedTuple):
    """Rows of `x`, in the form that operators pass around."""

    codes: Tensor  # float8_e4m3fn [M, K], or uint8 [M, ceil(K / 2)] with even k in the low nibble
    scales: Tensor  # uint8, a byte for each block; in NVFP4, after the token's own float32


def quantize_blocks(
    x: Tensor, activations: Activations, static_scale: Tensor | None = None
) -> BlockScaled:
    """Rounds `[M, K]`. This is the definition, which kernels match bit for bit.

    Every step is in float32, and rounds to the nearest with ties to even. For MX:

        scale = the least power of two, from 2**-127, with amax(block) / scale <= largest
        code  = round(clamp(x / scale, -largest, largest))

    A checkpoint may bring another rule for the scale, in `activations.rounding`.
    A block that holds a NaN or an infinity has the scale NaN and codes of 0. For NVFP4:

        outer = max(amax(token) / (6 * 448), 2**-126), or the static one
        y     = x * min(1 / outer, 2**126)
        scale = e4m3(min(amax(block of y) * (1 / 6), 448))
        code  = round(clamp(y * (1 / scale), -6, 6)), or 0 if the scale is

    A token that holds a NaN has an `outer` of NaN. Unless `outer` is finite, all else is 0.
    """
    k = x.shape[1]
    blocks = pad(x.float(), (0, -k % activations.block)).unflatten(1, (-1, activations.block))
    if activations.has_outer:
        steps, scales = _two_levels(blocks, activations.largest, static_scale)
    else:
        steps, scales = _powers_of_two(blocks, activations.exponent_offset)
    steps = steps.flatten(1).clamp(-activations.largest, activations.largest)
    if activations.dtype == _E4M3:
        return BlockScaled(steps[:, :k].to(_E4M3).contiguous(), scales)
    nibbles = _nearest_e2m1(steps[:, : k + k % 2])
    return BlockScaled(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales)


def widen_blocks(rows: BlockScaled, activations: Activations, k: int, dtype: torch.dtype) -> Tensor:
    """Returns the `[M, k]` values, in float32 or float64."""
    codes, scales = rows
    if activations.dtype == _E4M3:
        values = codes.to(dtype)
    else:
        nibbles = torch.stack([codes & 15, codes >> 4], 2).flatten(1)[:, :k]
        values = FORMATS["fp4"].table_on(codes.device, dtype)[nibbles.int()]
    if not activations.has_outer:
        sizes = scales.view(torch.float8_e8m0fnu).float()
        return values * sizes.to(dtype).repeat_interleave(activations.block, 1)[:, :k]
    sizes = scales[:, OUTER_BYTES:].view(_E4M3).to(dtype).abs()  # the tensor cores read no sign
    outer = scales[:, :OUTER_BYTES].flatten().clone().view(torch.float32)[:, None]
    return values * sizes.repeat_interleave(activations.block, 1)[:, :k] * outer


def with_outer(outer: Tensor, scales: Tensor) -> Tensor:
    """Makes NVFP4's `BlockScaled.scales` from float32 `[M]` and the blocks' bytes."""
    dense = outer.clone(memory_format=torch.contiguous_format)
    return torch.cat([dense.view(torch.uint8).view(-1, OUTER_BYTES), scales], 1)


def _powers_of_two(blocks: Tensor, exponent_offset: int) -> tuple[Tensor, Tensor]:
    amax = blocks.abs().amax(2, keepdim=True)
    unusable = ~amax.isfinite()
    bits = amax.masked_fill(unusable, 0).view(torch.int32)
    codes = (bits + exponent_offset >> MANTISSA_BITS).clamp(min=0)
    reciprocals = (254 - codes << MANTISSA_BITS).view(torch.float32)
    steps = (blocks * reciprocals).masked_fill(unusable, 0)
    return steps, codes.masked_fill(unusable, _E8M0_NAN)[..., 0].to(torch.uint8)


def _two_levels(blocks: Tensor, largest: float, static: Tensor | None) -> tuple[Tensor, Tensor]:
    amax = blocks.abs().amax((1, 2), keepdim=True)
    if static is None:
        # By a Python number, CUDA would multiply with the reciprocal and round twice.
        outer = (amax / amax.new_full((), largest * _LARGEST_E4M3)).clamp(min=SMALLEST_SCALE)
    else:
        outer = static.expand_as(amax).masked_fill(amax.isnan(), math.nan)
    y = blocks * outer.reciprocal().clamp(max=1 / SMALLEST_SCALE)
    y = y.masked_fill(~outer.isfinite(), 0)
    scales = (y.abs().amax(2, keepdim=True) * (1 / largest)).clamp(max=_LARGEST_E4M3).to(_E4M3)
    sizes = scales.float()
    steps = y * sizes.reciprocal().masked_fill(sizes == 0, 0)
    return steps, with_outer(outer.flatten(), scales[..., 0].view(torch.uint8))


def _nearest_e2m1(steps: Tensor) -> Tensor:
    """Sizes step by 0.5 up to 2, then by 1 up to 4, and then by 2."""
    size = steps.abs()
    above_two = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    magnitudes = torch.where(size < 2, (2 * size).round(), above_two)
    return magnitudes.to(torch.uint8) | steps.signbit().to(torch.uint8) << 3

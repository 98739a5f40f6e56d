"""ggml's lattice types, in which a code stands for a point of 4 or 8 dimensions.

No kernel looks points up. But their coordinates take at most 16 values, so each type is exactly a
table of those under float32 scales. The `gguf` package, which knows the points, decodes a block.
Dividing by the scales then tells which entry of the table each weight is.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from packmul.checkpoints.gguf.blocks import BlockFormat, half
from packmul.formats import Quantized, Scheme, table_format
from packmul.formats.bits import unpack_bits

_WEIGHTS = 256


def _lattice(
    name: str, size: int, table: Sequence[float], group: int, scales_of: Callable[[Tensor], Tensor]
) -> BlockFormat:
    """`table` must be sorted. `scales_of` finds the scale of each `group` weights in blocks."""

    def split(blocks: Tensor) -> Quantized:
        import gguf

        values = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]))
        scales, levels = scales_of(blocks), values.new_tensor(table)
        # Under a scale of 0 this is NaN, and any code will do.
        numbers = values.view(len(blocks), -1, group).div_(scales[..., None])
        codes = torch.bucketize(numbers, (levels[1:] + levels[:-1]) / 2, out_int32=True)
        return Quantized(codes.byte().flatten(1), scales)

    scheme = Scheme(table_format(table), group, torch.float32, False)
    return BlockFormat(name, _WEIGHTS, size, scheme, split)


def _odd(factor: Tensor, fields: Tensor) -> Tensor:
    """Every type scales a group by an odd multiple of its block's factor."""
    return factor.float() * (2 * fields + 1)


def _nibbles(blocks: Tensor, start: int) -> Tensor:
    return _odd(half(blocks, 0), unpack_bits(blocks[:, start:], 4, 2 * (blocks.shape[1] - start)))


def _iq2_xxs(blocks: Tensor) -> Tensor:
    return _odd(half(blocks, 0), blocks[:, 9::8] >> 4) / 8


def _iq3_xxs(blocks: Tensor) -> Tensor:
    return _odd(half(blocks, 0), blocks[:, 69::4] >> 4) / 4


def _iq1_s(blocks: Tensor) -> Tensor:
    """-1, 0 and 1 are shifted up by 1/8, or down under a group's top bit, which is a negation."""
    tops = blocks[:, 35::2]
    return _odd(half(blocks, 0), tops >> 4 & 7) * (1 - 2 * (tops >> 7).float())


def _iq1_m(blocks: Tensor) -> Tensor:
    """Each of the last four words has four 3-bit scales, and a nibble of the factor on top."""
    words = blocks[:, 48:].contiguous().view(torch.int16)
    fields = torch.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], 2).flatten(1)
    tops = blocks[:, 49::2] >> 4
    return _odd(half(tops[:, 0::2] | tops[:, 1::2] << 4, 0), fields)


def _signed(*sizes: float) -> list[float]:
    return sorted([*sizes, *(-size for size in sizes)])


_IQ2, _IQ3 = _signed(8, 25, 43), _signed(4, 12, 20, 28, 36, 44, 52, 62)

# The keys are ggml's numbers for the types.
LATTICE_FORMATS = {
    19: _lattice("IQ1_S", 50, [-7 / 8, 1 / 8, 9 / 8], 32, _iq1_s),
    29: _lattice("IQ1_M", 56, _signed(1 / 8, 7 / 8, 9 / 8), 16, _iq1_m),
    16: _lattice("IQ2_XXS", 66, _IQ2, 32, _iq2_xxs),
    17: _lattice("IQ2_XS", 74, _IQ2, 16, lambda blocks: _nibbles(blocks, 66) / 8),
    22: _lattice("IQ2_S", 82, _IQ2, 16, lambda blocks: _nibbles(blocks, 74) / 8),
    18: _lattice("IQ3_XXS", 98, _IQ3, 32, _iq3_xxs),
    21: _lattice("IQ3_S", 110, _signed(*range(1, 16, 2)), 32, lambda blocks: _nibbles(blocks, 106)),
}

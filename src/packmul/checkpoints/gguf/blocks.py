"""Splits ggml's blocks into codes and scales.

A block is 32 to 256 weights of a row, stored together with their scales. The function of each
format takes uint8 `[blocks, bytes]`, and returns one row for each block.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from packmul.formats import FORMATS, Outer, Quantized, Scheme, table_format
from packmul.formats.bits import unpack_bits


@dataclass(frozen=True)
class BlockFormat:
    name: str
    weights: int  # in a block
    bytes: int  # of a block in the file
    scheme: Scheme
    split: Callable[[Tensor], Quantized]

    def rows(self, stored: Tensor) -> Quantized:
        blocks = self.split(stored.view(-1, self.bytes))
        return blocks.map(lambda part: part.reshape(len(stored), -1))

    @property
    def held_bytes(self) -> int:
        """A block takes this many bytes once packmul holds it."""
        parts = self.scheme.group_parts(self.weights).values()
        codes = self.weights * self.scheme.format.bits // 8
        return codes + sum(count * dtype.itemsize for count, dtype in parts)


def half(blocks: Tensor, start: int) -> Tensor:
    """Reads the float16 at byte `start` of each block."""
    return blocks[:, start : start + 2].contiguous().view(torch.float16)


def _planes(data: Tensor, bits: int, width: int) -> Tensor:
    """Unpacks each `width` bytes: the lowest fields of all of them, then the next, and so on."""
    spans = data.unflatten(1, (-1, 1, width))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    fields: Tensor = spans >> shifts & (1 << bits) - 1
    return fields.flatten(1)


def _q4_0(blocks: Tensor) -> Quantized:
    return Quantized(_planes(blocks[:, 2:], 4, 16), half(blocks, 0))


def _q4_1(blocks: Tensor) -> Quantized:
    return Quantized(_planes(blocks[:, 4:], 4, 16), half(blocks, 0), half(blocks, 2))


def _five_bits(data: Tensor) -> Tensor:
    """The 32 high bits come first, and then the nibbles."""
    return _planes(data[:, 4:], 4, 16) | unpack_bits(data[:, :4], 1, 32) << 4


def _q5_0(blocks: Tensor) -> Quantized:
    return Quantized(_five_bits(blocks[:, 2:]), half(blocks, 0))


def _q5_1(blocks: Tensor) -> Quantized:
    return Quantized(_five_bits(blocks[:, 4:]), half(blocks, 0), half(blocks, 2))


def _q8_0(blocks: Tensor) -> Quantized:
    return Quantized(blocks[:, 2:] ^ 0x80, half(blocks, 0))


def _with_k_scales(blocks: Tensor, codes: Tensor) -> Quantized:
    """A block starts with `d` and `dmin`, and 12 bytes with eight 6-bit scales and eight minima.

    The first four of each fill the low bits of a byte. The last four have their low nibbles in
    the last four bytes, and their high bits above the first four.
    """
    first_scales, first_minima, low = blocks[:, 4:16].chunk(3, 1)
    scales = torch.cat([first_scales & 63, low & 15 | first_scales >> 6 << 4], 1)
    minima = torch.cat([first_minima & 63, low >> 4 | first_minima >> 6 << 4], 1)
    return Quantized(
        codes, scales.view(torch.int8), minima.view(torch.int8), half(blocks, 0), -half(blocks, 2)
    )


def _q4_k(blocks: Tensor) -> Quantized:
    return _with_k_scales(blocks, _planes(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Tensor) -> Quantized:
    codes = _planes(blocks[:, 48:], 4, 32) | _planes(blocks[:, 16:48], 1, 32) << 4
    return _with_k_scales(blocks, codes)


def _q6_k(blocks: Tensor) -> Quantized:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return Quantized(codes, blocks[:, 192:208].view(torch.int8), None, half(blocks, 208))


def _q2_k(blocks: Tensor) -> Quantized:
    """Each of the first 16 bytes holds a scale and, above it, a minimum."""
    pairs, codes = blocks[:, :16], _planes(blocks[:, 16:80], 2, 32)
    scales, minima = (pairs & 15).view(torch.int8), (pairs >> 4).view(torch.int8)
    return Quantized(codes, scales, minima, half(blocks, 80), -half(blocks, 82))


def _q3_k(blocks: Tensor) -> Quantized:
    codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
    scales = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
    return Quantized(codes, scales.view(torch.int8) - 32, None, half(blocks, 108))


def _iq4_xs(blocks: Tensor) -> Quantized:
    """A table cannot have two levels of scales, so they are multiplied: exactly, in float32."""
    scales = unpack_bits(blocks[:, 4:8], 4, 8) | unpack_bits(blocks[:, 2:4], 2, 8) << 4
    return Quantized(_planes(blocks[:, 8:], 4, 16), half(blocks, 0) * (scales.float() - 32))


def _trits(data: Tensor, count: int) -> Tensor:
    """A byte is a fraction of 256 whose first `count` digits in base 3 are codes."""
    return torch.cat([(data * 3**digit).short() * 3 >> 8 for digit in range(count)], 1).byte()


def _tq1_0(blocks: Tensor) -> Quantized:
    parts = _trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)
    return Quantized(torch.cat(parts, 1), half(blocks, 52))


def _tq2_0(blocks: Tensor) -> Quantized:
    """TQ2_0's codes stand for -1 to 2, which are int2's numbers with the other sign."""
    return Quantized(3 - _planes(blocks[:, :64], 2, 32), -half(blocks, 64))


def _q2_0(blocks: Tensor) -> Quantized:
    """Q2_0's codes mean what TQ2_0's do."""
    return Quantized(3 - unpack_bits(blocks[:, 2:], 2, 64), -half(blocks, 0))


def _q1_0(blocks: Tensor) -> Quantized:
    return Quantized(unpack_bits(blocks[:, 2:], 1, 128), half(blocks, 0))


def _mxfp4(blocks: Tensor) -> Quantized:
    return Quantized(_planes(blocks[:, 1:], 4, 16), blocks[:, :1].view(torch.float8_e8m0fnu))


def _nvfp4(blocks: Tensor) -> Quantized:
    """ggml's NVFP4 scales have no sign, and e4m3's NaN stands for 0."""
    scales = blocks[:, :4].masked_fill(blocks[:, :4] == 0x7F, 0) & 0x7F
    return Quantized(_planes(blocks[:, 4:], 4, 8), scales.view(torch.float8_e4m3fn))


def _simple(bits: int, offsets: bool) -> Scheme:
    return Scheme(FORMATS[f"int{bits}"], 32, torch.float16, offsets, "offset")


def _two_levels(bits: int, group_size: int, offsets: bool) -> Scheme:
    outer = Outer(256, torch.float16)
    return Scheme(FORMATS[f"int{bits}"], group_size, torch.int8, offsets, "offset", outer)


def _plain(format: str, group_size: int, scale_dtype: torch.dtype) -> Scheme:
    return Scheme(FORMATS[format], group_size, scale_dtype, False)


_SIGNS = table_format([-1, 1])
_IQ4 = table_format([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])

# The keys are ggml's numbers for the types.
BLOCK_FORMATS = {
    2: BlockFormat("Q4_0", 32, 18, _simple(4, False), _q4_0),
    3: BlockFormat("Q4_1", 32, 20, _simple(4, True), _q4_1),
    6: BlockFormat("Q5_0", 32, 22, _simple(5, False), _q5_0),
    7: BlockFormat("Q5_1", 32, 24, _simple(5, True), _q5_1),
    8: BlockFormat("Q8_0", 32, 34, _simple(8, False), _q8_0),
    10: BlockFormat("Q2_K", 256, 84, _two_levels(2, 16, True), _q2_k),
    11: BlockFormat("Q3_K", 256, 110, _two_levels(3, 16, False), _q3_k),
    12: BlockFormat("Q4_K", 256, 144, _two_levels(4, 32, True), _q4_k),
    13: BlockFormat("Q5_K", 256, 176, _two_levels(5, 32, True), _q5_k),
    14: BlockFormat("Q6_K", 256, 210, _two_levels(6, 16, False), _q6_k),
    20: BlockFormat("IQ4_NL", 32, 18, Scheme(_IQ4, 32, torch.float16, False), _q4_0),
    23: BlockFormat("IQ4_XS", 256, 136, Scheme(_IQ4, 32, torch.float32, False), _iq4_xs),
    34: BlockFormat("TQ1_0", 256, 54, _plain("ternary", 256, torch.float16), _tq1_0),
    35: BlockFormat("TQ2_0", 256, 66, _plain("int2", 256, torch.float16), _tq2_0),
    39: BlockFormat("MXFP4", 32, 17, _plain("mxfp4", 32, torch.float8_e8m0fnu), _mxfp4),
    40: BlockFormat("NVFP4", 64, 36, _plain("nvfp4", 16, torch.float8_e4m3fn), _nvfp4),
    41: BlockFormat("Q1_0", 128, 18, Scheme(_SIGNS, 128, torch.float16, False), _q1_0),
    42: BlockFormat("Q2_0", 64, 18, _plain("int2", 64, torch.float16), _q2_0),
}

"""ggml's block formats. Each function takes uint8 `[blocks, bytes]` and gives a row a block."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from packmul.formats import FORMATS, Outer, Quantized, Scheme
from packmul.formats.bits import unpack_bits


@dataclass(frozen=True)
class BlockFormat:
    name: str
    weights: int
    bytes: int
    scheme: Scheme
    split: Callable[[Tensor], Quantized]

    def rows(self, stored: Tensor) -> Quantized:
        blocks = self.split(stored.view(-1, self.bytes))
        return blocks.map(lambda part: part.reshape(len(stored), -1))


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].contiguous().view(torch.float16)


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """In each `run` bytes, the lowest fields of all bytes come first, then the next, and so on."""
    runs = data.unflatten(1, (-1, 1, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    fields: Tensor = runs >> shifts & (1 << bits) - 1
    return fields.flatten(1)


def _q4_0(blocks: Tensor) -> Quantized:
    return Quantized(_planes(blocks[:, 2:], 4, 16), _half(blocks, 0))


def _q4_1(blocks: Tensor) -> Quantized:
    return Quantized(_planes(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))


def _five_bits(data: Tensor) -> Tensor:
    """32 high bits, then the nibbles."""
    return _planes(data[:, 4:], 4, 16) | unpack_bits(data[:, :4], 1, 32) << 4


def _q5_0(blocks: Tensor) -> Quantized:
    return Quantized(_five_bits(blocks[:, 2:]), _half(blocks, 0))


def _q5_1(blocks: Tensor) -> Quantized:
    return Quantized(_five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: Tensor) -> Quantized:
    return Quantized(blocks[:, 2:] ^ 0x80, _half(blocks, 0))


def _with_k_scales(blocks: Tensor, codes: Tensor) -> Quantized:
    """`d`, `dmin`, then eight scales and eight minima of six bits in twelve bytes.

    The first four of each fill the low bits of a byte. The last four have their low nibbles in
    the last four bytes, and their high bits above the first four.
    """
    first_scales, first_minima, low = blocks[:, 4:16].chunk(3, 1)
    scales = torch.cat([first_scales & 63, low & 15 | first_scales >> 6 << 4], 1)
    minima = torch.cat([first_minima & 63, low >> 4 | first_minima >> 6 << 4], 1)
    return Quantized(
        codes, scales.view(torch.int8), minima.view(torch.int8), _half(blocks, 0), -_half(blocks, 2)
    )


def _q4_k(blocks: Tensor) -> Quantized:
    return _with_k_scales(blocks, _planes(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Tensor) -> Quantized:
    codes = _planes(blocks[:, 48:], 4, 32) | _planes(blocks[:, 16:48], 1, 32) << 4
    return _with_k_scales(blocks, codes)


def _q6_k(blocks: Tensor) -> Quantized:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return Quantized(codes, blocks[:, 192:208].view(torch.int8), None, _half(blocks, 208))


def _simple(bits: int, offsets: bool) -> Scheme:
    return Scheme(FORMATS[f"int{bits}"], 32, torch.float16, offsets, "offset")


def _two_levels(bits: int, group_size: int, offsets: bool) -> Scheme:
    outer = Outer(256, torch.float16)
    return Scheme(FORMATS[f"int{bits}"], group_size, torch.int8, offsets, "offset", outer)


# By ggml's number for the type.
DENSE_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
BLOCK_FORMATS = {
    2: BlockFormat("Q4_0", 32, 18, _simple(4, False), _q4_0),
    3: BlockFormat("Q4_1", 32, 20, _simple(4, True), _q4_1),
    6: BlockFormat("Q5_0", 32, 22, _simple(5, False), _q5_0),
    7: BlockFormat("Q5_1", 32, 24, _simple(5, True), _q5_1),
    8: BlockFormat("Q8_0", 32, 34, _simple(8, False), _q8_0),
    12: BlockFormat("Q4_K", 256, 144, _two_levels(4, 32, True), _q4_k),
    13: BlockFormat("Q5_K", 256, 176, _two_levels(5, 32, True), _q5_k),
    14: BlockFormat("Q6_K", 256, 210, _two_levels(6, 16, False), _q6_k),
}
OTHER_TYPES = {
    9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16",
    26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
}  # fmt: skip

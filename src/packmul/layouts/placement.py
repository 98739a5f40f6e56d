"""Where in a lane's words each bit of each code lies.

A lane has 32 fragment registers in a record, and each takes two codes: one from the low halves of
the lane's words, and one from the same place in the high halves. A decoder wants a code's bits at
certain places in a 16-bit float, its *targets*. So codes are stored, wherever there is room, in
the pattern of their targets, and one shift and one mask deliver both. Those for which no such room
is left fill the gaps, in several *pieces*. No bit is wasted.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import product, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.formats import FloatFormat, Format

REGISTERS = 32
_HALF_BITS = 16
_BF16_MANTISSA_BITS = 7


class Piece(NamedTuple):
    """Some bits of a code, at their targets: `words[word] >> shift & mask`, in each half."""

    word: int
    shift: int  # to the left if it is negative
    mask: int


class _Run(NamedTuple):
    """Moves bits between bytes: `(bytes[index] >> down & mask) << up`."""

    index_: int
    down: int
    mask: int
    up: int


def targets(format: Format, channel: int, mantissa_bits: int = _BF16_MANTISSA_BITS) -> list[int]:
    """For each bit of a code, from the lowest. The layout suits bf16."""
    if isinstance(
        format, FloatFormat
    ):  # the sign on the sign, the exponent's end on the exponent's
        lowest = mantissa_bits - format.mantissa_bits
        return [*range(lowest, lowest + format.bits - 1), _HALF_BITS - 1]
    # In the low byte. If two fit there, the second channel's takes no shift of its own.
    lowest = channel * format.bits if format.bits <= 4 else 0
    return list(range(lowest, lowest + format.bits))


def pieces(format: Format, register: int, wanted: Sequence[int]) -> list[Piece]:
    """What must be ORed together to bring a register's codes to the targets `wanted`."""
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for (word, place), target in zip(placement(format)[register], wanted, strict=True):
        masks[word, place - target] |= 1 << target
    return [Piece(*source, mask) for source, mask in masks.items()]


@functools.cache
def placement(format: Format) -> list[list[tuple[int, int]]]:
    """For each register and each bit of its code: the word, and the place in that word's halves."""
    words = REGISTERS * format.bits // _HALF_BITS
    free = set(product(range(words), range(_HALF_BITS)))
    moves = list(product(range(words), range(1 - _HALF_BITS, _HALF_BITS)))
    placed = []
    for register in range(REGISTERS):
        wanted = targets(format, register % 2)
        found: dict[int, tuple[int, int]] = {}
        while missing := [target for target in wanted if target not in found]:
            # The first of the moves that place the most bits.
            word, shift = max(
                moves, key=lambda move: sum((move[0], bit + move[1]) in free for bit in missing)
            )
            found |= {bit: (word, bit + shift) for bit in missing if (word, bit + shift) in free}
            free -= set(found.values())
        placed.append([found[target] for target in wanted])
    return placed


def to_bytes(format: Format, codes: Tensor) -> Tensor:
    """uint8 `[..., register]` -> `[..., (word, byte of the half)]`."""
    # The way back is prepared now, as a backward pass may neither wait for a copy nor capture one.
    _rounds(format, codes.device, unpack=True)
    return _move(codes, _rounds(format, codes.device, unpack=False))


def to_codes(format: Format, packed: Tensor) -> Tensor:
    """The inverse of `to_bytes`."""
    return _move(packed, _rounds(format, packed.device, unpack=True))


def _move(source: Tensor, rounds: list[tuple[Tensor, ...]]) -> Tensor:
    result = None
    for index, down, mask, up in rounds:
        part = source[..., index].bitwise_right_shift_(down).bitwise_and_(mask)
        part <<= up
        result = part if result is None else result.bitwise_or_(part)
    assert result is not None
    return result


@functools.cache
def _rounds(format: Format, device: torch.device, unpack: bool) -> list[tuple[Tensor, ...]]:
    """In round `i`, every byte of the result takes its `i`-th run of bits."""
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for register, bits in enumerate(placement(format)):
        for bit, (word, place) in enumerate(bits):
            ends = [(register, bit), (2 * word + place // 8, place % 8)]
            (origin, start), (destination, end) = reversed(ends) if unpack else ends
            masks[destination, origin, end - start] |= 1 << min(start, end)
    runs = defaultdict(list)
    for (destination, origin, rise), mask in sorted(masks.items()):
        runs[destination].append(_Run(origin, max(-rise, 0), mask, max(rise, 0)))
    return [
        tuple(
            torch.tensor(column, dtype=torch.uint8 if i else torch.int64, device=device)
            for i, column in enumerate(zip(*round_, strict=True))
        )
        for round_ in zip_longest(*runs.values(), fillvalue=_Run(0, 0, 0, 0))
    ]

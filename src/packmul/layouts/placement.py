"""Where in a lane's words each bit of each code lies.

A word has two 16-bit *cells*, or narrower ones if the activations are. A fragment register takes
one code for each, from the same place in every cell of the lane's words. A decoder wants a code's
bits at certain places in its cell, its *targets*. So codes are stored, wherever there is room, in
the pattern of their targets, and one shift and one mask deliver a whole register. Those for which
no such room is left fill the gaps, in several *pieces*. No bit is wasted.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.formats import FloatFormat, Format

_LANE_CODES = 64  # of a weight tile
_BF16_MANTISSA_BITS = 7
_E4M3_MANTISSA_BITS = 3


class Piece(NamedTuple):
    """Some bits of a code, at their targets: `words[word] >> shift & mask`, in each cell."""

    word: int
    shift: int  # to the left if it is negative
    mask: int


class _Move(NamedTuple):
    """Moves bits between bytes: `(bytes[index] >> down & mask) << up`."""

    index_: int
    down: int
    mask: int
    up: int


@dataclass(frozen=True)
class Placement:
    format: Format
    cell_bits: int

    @property
    def cells(self) -> int:
        """The cells in a word."""
        return 32 // self.cell_bits

    @property
    def registers(self) -> int:
        """The fragment registers that a lane fills from one weight tile."""
        return _LANE_CODES // self.cells

    def targets(self, channel: int, mantissa_bits: int = _BF16_MANTISSA_BITS) -> list[int]:
        """Returns the target of each bit of a code, from the lowest. 16-bit cells suit bf16."""
        format = self.format
        if self.cell_bits == format.bits:
            return list(range(format.bits))
        if self.cell_bits == 8:
            channel, mantissa_bits = 0, _E4M3_MANTISSA_BITS
        # The sign goes on the sign, and the exponent's end on the exponent's.
        if isinstance(format, FloatFormat):
            lowest = mantissa_bits - format.mantissa_bits
            return [*range(lowest, lowest + format.bits - 1), self.cell_bits - 1]
        # In the low byte. If two fit there, the second channel's takes no shift of its own.
        lowest = channel * format.bits if format.bits <= 4 else 0
        return list(range(lowest, lowest + format.bits))

    def places(self) -> list[list[tuple[int, int]]]:
        """Returns the word, and the place in its cells, of each bit of each register's code."""
        return _places(self)

    def pieces(self, register: int, wanted: Sequence[int]) -> list[Piece]:
        """Returns what must be ORed to bring a register's codes to the targets `wanted`."""
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for (word, place), target in zip(self.places()[register], wanted, strict=True):
            masks[word, place - target] |= 1 << target
        return [Piece(*source, mask) for source, mask in masks.items()]

    def to_bytes(self, codes: Tensor) -> Tensor:
        """Packs uint8 `[..., register]` into `[..., (word, byte of the cell)]`."""
        # The way back is prepared now: a backward pass may neither wait for a copy nor capture one.
        _rounds(self, codes.device, unpack=True)
        return _move(codes, _rounds(self, codes.device, unpack=False))

    def to_codes(self, packed: Tensor) -> Tensor:
        """Undoes `to_bytes`."""
        return _move(packed, _rounds(self, packed.device, unpack=True))


@functools.cache
def _places(placement: Placement) -> list[list[tuple[int, int]]]:
    cell_bits = placement.cell_bits
    words = placement.registers * placement.format.bits // cell_bits
    free = set(product(range(words), range(cell_bits)))
    moves = list(product(range(words), range(1 - cell_bits, cell_bits)))
    placed = []
    for register in range(placement.registers):
        wanted = placement.targets(register % 2)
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


def _move(source: Tensor, rounds: list[tuple[Tensor, ...]]) -> Tensor:
    result = None
    for index, down, mask, up in rounds:
        part = source[..., index].bitwise_right_shift_(down).bitwise_and_(mask)
        part <<= up
        result = part if result is None else result.bitwise_or_(part)
    assert result is not None
    return result


@functools.cache
def _rounds(placement: Placement, device: torch.device, unpack: bool) -> list[tuple[Tensor, ...]]:
    """In round `i`, every byte of the result takes its `i`-th field of bits."""
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for register, bits in enumerate(placement.places()):
        for bit, (word, place) in enumerate(bits):
            ends = [(register, bit), divmod(word * placement.cell_bits + place, 8)]
            (origin, start), (destination, end) = reversed(ends) if unpack else ends
            masks[destination, origin, end - start] |= 1 << min(start, end)
    fields = defaultdict(list)
    for (destination, origin, rise), mask in sorted(masks.items()):
        fields[destination].append(_Move(origin, max(-rise, 0), mask, max(rise, 0)))
    return [
        tuple(
            torch.tensor(column, dtype=torch.uint8 if i else torch.int64, device=device)
            for i, column in enumerate(zip(*round_, strict=True))
        )
        for round_ in zip_longest(*fields.values(), fillvalue=_Move(0, 0, 0, 0))
    ]

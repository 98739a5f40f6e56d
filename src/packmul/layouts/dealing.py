"""Deals codes out into weight tiles, and gathers them again. tiles.py describes each order."""

from typing import Literal

import torch
from torch import Tensor

from packmul.formats import Format
from packmul.layouts.placement import Placement
from packmul.layouts.row_scales import is_table

Arrangement = Literal["fragments", "blocks", "selectors", "folded"]

# Each order starts from `[m16, pair, channel, k-tile, step, r / 2, c, byte or cell]`.
_AS_FRAGMENTS = 3, 0, 4, 1, 6, 5, 2, 7  # [k-tile, m16, step, lane, r, byte]
_AS_CORE_MATRICES = 3, 0, 4, 5, 2, 1, 6, 7  # [k-tile, m16, step, r, lane, byte]
_BY_STEP = 3, 0, 1, 6, 4, 2, 5, 7  # [k-tile, m16, lane, step, channel, r / 2, byte]


def deal(codes: Tensor, placement: Placement, arrangement: Arrangement) -> Tensor:
    """Reorders `[m16, channel, k-tile, k]` into `[k-tile, m16, byte]`."""
    m16_tiles, _, k_tiles, _ = codes.shape
    cells, steps = placement.cells, placement.registers // 4
    if placement.cell_bits == 4:
        pairs = _join_nibbles(codes).reshape(m16_tiles, 8, 2, k_tiles, steps, 2, 4, 4)
        return pairs.permute(_AS_FRAGMENTS).flatten(2)
    by_k = codes.reshape(m16_tiles, 8, 2, k_tiles, steps, 2, 4, cells)
    if arrangement == "blocks":
        return by_k.permute(_AS_CORE_MATRICES).flatten(2)
    if arrangement in ("selectors", "folded"):
        by_step = by_k.permute(_BY_STEP)
        if arrangement == "folded":
            words = _join_nibbles(_to_folded(by_step).flatten(-2))
        else:
            first, second = (by_step & 8).unbind(-2)
            words = _join_nibbles((by_step & 7).flatten(-2)) | first << 4 | second
        words = words.flatten(4, 6).flatten(2, 3).unflatten(3, (-1, 4))
    else:
        registers = by_k.permute(_by_cell(placement.format))
        by_cell = placement.to_bytes(registers.reshape(k_tiles, m16_tiles, 32, cells, -1))
        words = by_cell.unflatten(4, (-1, 4 // cells)).transpose(3, 4)
    # `words` is [k-tile, m16, lane, word, ...].
    return torch.cat([chunk.flatten(2) for chunk in words.split(4, 3)], 2)


def gather(dealt: Tensor, placement: Placement, arrangement: Arrangement) -> Tensor:
    """Undoes `deal`, and returns `[channel, k]`."""
    (k_tiles, m16_tiles, _), cells, steps = dealt.shape, placement.cells, placement.registers // 4

    def undo(codes: Tensor, order: tuple[int, ...]) -> Tensor:
        sizes = m16_tiles, 8, 2, k_tiles, steps, 2, 4, -1
        by_k = codes.reshape([sizes[dim] for dim in order]).movedim(tuple(range(8)), order)
        return by_k.flatten(3).flatten(0, 2)

    if placement.cell_bits == 4:
        return _split_nibbles(undo(dealt, _AS_FRAGMENTS))
    if arrangement == "blocks":
        return undo(dealt, _AS_CORE_MATRICES)
    words = torch.cat([chunk.unflatten(2, (32, -1, 4)) for chunk in dealt.split(512, 2)], 3)
    if arrangement == "selectors":
        signs = torch.cat([words >> 4, words], -1) & 8
        return undo(_split_nibbles(words) & 7 | signs, _BY_STEP)
    if arrangement == "folded":
        return undo(_from_folded(_split_nibbles(words)), _BY_STEP)
    by_cell = words.unflatten(4, (cells, -1)).transpose(3, 4).flatten(4)
    return undo(placement.to_codes(by_cell), _by_cell(placement.format))


def _by_cell(format: Format) -> tuple[int, ...]:
    """Returns the order `[k-tile, m16, lane, cell, register]`."""
    cell, parity = (2, 7) if is_table(format) else (7, 2)
    return 3, 0, 1, 6, cell, 4, 5, parity


def _to_folded(codes: Tensor) -> Tensor:
    is_negative = codes < 8
    less_one = torch.where(is_negative, 7 - codes, codes - 1 & 7)  # than its size, modulo 8
    return (codes & 1) << 3 | is_negative.to(torch.uint8) << 2 | less_one >> 1


def _from_folded(nibbles: Tensor) -> Tensor:
    sizes = 2 * (nibbles & 3) + 2 - (nibbles >> 3)
    return torch.where((nibbles & 4).bool(), 8 - sizes, 8 | sizes)


def _join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)

"""The layout that every GPU pipeline reads.

The unit is a *weight tile*: 16 channels (an m16 tile) by 128 of K (a k-tile), with their scales and
zeros. Weight tiles are ordered `[k-tile][m16 tile]`, so any range of channels in one k-tile is one
linear copy, whatever the width of a kernel's tile. One fp32 *row scale* for each channel follows
the last of them: see row_scales.py.

A weight tile holds operand A of eight m16k16 MMAs (*steps*), of four m16k32 if the activations have
8 bits, or of two m16k64 if they have 4, already dealt out to the lanes of a warp:

    codes          [chunk][lane 32][word 4]     a lane fetches a chunk with one load; the last
                                                chunk has two words if the width is odd
    scales         [pair 8][group][channel 2]   absent if the row scale is the only one
    zeros          [pair 8][group][channel 2]   zero points or offsets, if the scheme has them
    outer_scales   [pair 8][channel 2]          if they change along a row
    outer_offsets  [pair 8][channel 2]

A group that is longer than a k-tile, or does not divide one, is stored as several shorter ones.

Lane `4 * pair + c` owns channels `2 * pair` and `2 * pair + 1`, which the MMA takes for its rows
`pair` and `pair + 8`. Adjacent channels thus meet in one thread's accumulators. The lane's
fragment register `r` of step `s` holds channel `r % 2` at `k = 16 s + 8 (r / 2) + 2 c` and at
`k + 1`; with 8-bit activations, at the four from `32 s + 16 (r / 2) + 4 c` on, and with 4-bit
ones at eight. placement.py says where in the lane's words a register's codes lie. For a table
format, the channel and `k % 2` trade places, which brings a register's two codes into one byte.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import Format, Quantized, Scheme
from packmul.formats.activations import FP4
from packmul.hardware import SCALED_MMA, SCALED_TCGEN05, Hardware
from packmul.layouts import row_scales
from packmul.layouts.base import Layout
from packmul.layouts.placement import Placement

MMA_CHANNELS = 16  # of an m16 tile
TILE_K = 128  # of a k-tile

# 4-bit operands need no decoding, so their bytes are only reordered: from
# `[m16, pair, channel, k-tile, step, r / 2, c, byte]` to `[k-tile, m16, step, lane, r, byte]`.
_PAIR_DEALING = 3, 0, 4, 1, 6, 5, 2, 7


class Section(NamedTuple):
    """The part of a weight tile that holds one field of `Quantized`, other than the codes."""

    offset: int
    dtype: torch.dtype
    groups: int  # in a weight tile
    group_size: int | None  # in the scheme

    @property
    def nbytes(self) -> int:
        return MMA_CHANNELS * self.groups * self.dtype.itemsize


@dataclass(frozen=True)
class WeightTile:
    """The byte map of one weight tile."""

    scheme: Scheme

    @property
    def groups(self) -> int:
        return TILE_K // math.gcd(self.scheme.group_size or TILE_K, TILE_K)

    @property
    def placement(self) -> Placement:
        activations = self.scheme.activations
        bits = 16 if activations is None else 4 if activations.dtype == FP4 else 8
        return Placement(self.scheme.format, bits)

    @property
    def steps(self) -> int:
        return self.placement.registers // 4

    @property
    def code_bytes(self) -> int:
        return MMA_CHANNELS * TILE_K * self.scheme.format.bits // 8

    @cached_property
    def sections(self) -> dict[str, Section]:
        scheme, outer, contents = self.scheme, self.scheme.outer, {}
        if row_scales.has_group_scales(scheme):
            contents["scales"] = scheme.scale_dtype, self.groups, scheme.group_size
        if scheme.has_zeros:
            contents["zeros"] = scheme.zero_dtype, self.groups, scheme.group_size
        if outer is not None and outer.group_size is not None:
            contents["outer_scales"] = outer.dtype, 1, outer.group_size
            if scheme.has_outer_offsets:
                contents["outer_offsets"] = contents["outer_scales"]
        sections, offset = {}, self.code_bytes
        for name, content in contents.items():
            sections[name] = Section(offset, *content)
            offset += sections[name].nbytes
        return sections

    @cached_property
    def nbytes(self) -> int:
        return self.code_bytes + sum(section.nbytes for section in self.sections.values())


@dataclass(frozen=True)
class TiledLayout(Layout):
    wide_scales: bool = False
    """Some row's scales span more than fp16 can, so they must be applied to fp32 sums."""

    widens_x: bool = False
    """Block-scaled activations reach the kernel as bf16, which holds their rounded values exactly.
    The weight tiles are then those of a weight that leaves x as it comes."""

    @staticmethod
    def on(hardware: Hardware, scheme: Scheme, n: int, k: int) -> "TiledLayout":
        native = hardware.offers(SCALED_MMA) or hardware.offers(SCALED_TCGEN05)
        return TiledLayout(scheme, n, k, widens_x=scheme.is_block_scaled and not native)

    @cached_property
    def weight_tile(self) -> WeightTile:
        return WeightTile(replace(self.scheme, activations=None) if self.widens_x else self.scheme)

    @property
    def m16_tiles(self) -> int:
        return -(-self.n // MMA_CHANNELS)

    @property
    def k_tiles(self) -> int:
        return -(-self.k // TILE_K)

    @property
    def row_scales_offset(self) -> int:
        return self.k_tiles * self.m16_tiles * self.weight_tile.nbytes

    @property
    def nbytes(self) -> int:
        return self.row_scales_offset + 4 * self.m16_tiles * MMA_CHANNELS * self._row_values

    @property
    def _row_values(self) -> int:
        """A row scale that is a rounded product is followed by its terms, for `read`."""
        scheme = self.weight_tile.scheme
        if row_scales.has_row_outer(scheme):
            return 3
        return 2 if row_scales.is_table(scheme.format) or row_scales.scale_unit(scheme) > 1 else 1

    def write(self, data: Tensor, start: int, rows: Quantized) -> bool:
        scheme, tile, count = self.weight_tile.scheme, self.weight_tile, len(rows.codes)
        tiles, row_values = self.views(data, start, start + count)
        spare_rows = row_values.shape[1] - count

        if scheme.is_block_scaled:  # the MMA applies the scales as they are, with fp32's range
            own, wide = torch.ones(count, dtype=torch.float32, device=data.device), None
        elif row_scales.has_group_scales(scheme):
            rows, own, wide = row_scales.split_scales(scheme, rows)
        else:
            own, wide = rows.scales[:, 0].float(), None
        values = [own.double() * row_scales.row_multipliers(scheme, rows), own]
        if rows.outer_scales is not None:
            values.append(rows.outer_scales[:, 0])
        row_values[:, count:] = 0
        for stored, value in zip(row_values, values, strict=False):
            stored[:count] = value

        codes = pad(rows.codes, (0, -self.k % TILE_K, 0, spare_rows))
        tiles[..., : tile.code_bytes] = _deal_codes(codes, tile)
        for name, section in tile.sections.items():
            groups, size = self.k_tiles * section.groups, section.dtype.itemsize
            entries = getattr(rows, name).unsqueeze(2).contiguous().view(torch.uint8)
            entries = entries.repeat_interleave(self._repeats(section), 1)[:, :groups]
            entries = pad(entries, (0, 0, 0, groups - entries.shape[1], 0, spare_rows))
            # [m16, pair, channel, k-tile, group, :] -> [k-tile, m16, pair, group, channel, :]
            dealt = entries.reshape(-1, 8, 2, self.k_tiles, section.groups, size)
            span = slice(section.offset, section.offset + section.nbytes)
            tiles[..., span] = dealt.permute(3, 0, 1, 4, 2, 5).flatten(2)
        return wide is not None and bool(wide.any())

    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        scheme, tile, count = self.weight_tile.scheme, self.weight_tile, stop - start
        tiles, row_values = self.views(data, start, stop)
        own = row_values[min(1, self._row_values - 1), :count]

        codes = _gather_codes(tiles[..., : tile.code_bytes], tile)
        parts = {"codes": codes[:count, : self.k]}
        for name, section in tile.sections.items():
            dealt = tiles[..., section.offset : section.offset + section.nbytes]
            entries = dealt.unflatten(2, (8, section.groups, 2, -1)).permute(1, 2, 4, 0, 3, 5)
            entries = entries.flatten(0, 2).flatten(1, 2)[:count, :: self._repeats(section)]
            entries = entries[:, : -(-self.k // (section.group_size or self.k))]
            copied = entries.clone(memory_format=torch.contiguous_format)
            parts[name] = copied.view(section.dtype).squeeze(2)
        if scheme.outer is not None and row_scales.has_row_outer(scheme):
            parts["outer_scales"] = row_values[2, :count, None].to(scheme.outer.dtype, copy=True)
        if row_scales.has_group_scales(scheme):
            return row_scales.scaled(scheme, Quantized(**parts), own)
        return Quantized(scales=own[:, None].to(scheme.scale_dtype, copy=True), **parts)

    def _repeats(self, section: Section) -> int:
        """How many times a row stores each of a section's entries."""
        padded_k = self.k_tiles * TILE_K
        return min(section.group_size or padded_k, padded_k) * section.groups // TILE_K

    def views(self, data: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Returns these rows' tiles as `[k-tile][m16][byte]`, and their `[row value][channel]`."""
        first, last, end = start // MMA_CHANNELS, -(-stop // MMA_CHANNELS), self.row_scales_offset
        tiles = data[:end].view(self.k_tiles, self.m16_tiles, self.weight_tile.nbytes)
        tail = data[end : self.nbytes].view(torch.float32).view(self._row_values, -1)
        return tiles[:, first:last], tail[:, first * MMA_CHANNELS : last * MMA_CHANNELS]


def _deal_codes(codes: Tensor, tile: WeightTile) -> Tensor:
    """Reorders `[channel, k]` into `[k-tile, m16, byte]`."""
    placement, cells = tile.placement, tile.placement.cells
    m16_tiles, k_tiles = len(codes) // MMA_CHANNELS, codes.shape[1] // TILE_K
    if placement.cell_bits == 4:
        pairs = codes[:, 0::2] | codes[:, 1::2] << 4
        return pairs.reshape(m16_tiles, 8, 2, k_tiles, 2, 2, 4, 4).permute(_PAIR_DEALING).flatten(2)
    by_k = codes.reshape(m16_tiles, 8, 2, k_tiles, tile.steps, 2, 4, cells)
    registers = by_k.permute(_dealing(placement.format))
    by_cell = placement.to_bytes(registers.reshape(k_tiles, m16_tiles, 32, cells, -1))
    words = by_cell.unflatten(4, (-1, 4 // cells)).transpose(3, 4)  # [..., lane, word, cell, byte]
    return torch.cat([chunk.flatten(2) for chunk in words.split(4, 3)], 2)


def _gather_codes(dealt: Tensor, tile: WeightTile) -> Tensor:
    """Undoes `_deal_codes`."""
    placement, cells = tile.placement, tile.placement.cells
    k_tiles, m16_tiles, _ = dealt.shape
    if placement.cell_bits == 4:
        by_k = dealt.reshape(k_tiles, m16_tiles, 2, 8, 4, 2, 2, 4)
        pairs = by_k.movedim(tuple(range(8)), _PAIR_DEALING)
        return torch.stack([pairs & 15, pairs >> 4], -1).reshape(m16_tiles * MMA_CHANNELS, -1)
    chunks = [chunk.unflatten(2, (32, -1, cells, 4 // cells)) for chunk in dealt.split(512, 2)]
    registers = placement.to_codes(torch.cat(chunks, 3).transpose(3, 4).flatten(4))
    by_k = registers.reshape(k_tiles, m16_tiles, 8, 4, cells, tile.steps, 2, 2)
    by_k = by_k.movedim(tuple(range(8)), _dealing(placement.format))
    return by_k.reshape(m16_tiles * MMA_CHANNELS, k_tiles * TILE_K)


def _dealing(format: Format) -> tuple[int, ...]:
    """Returns the permutation from `[m16, pair, channel, k-tile, step, r / 2, c, k % cells]` to
    `[k-tile, m16, lane, cell, register]`."""
    cell, parity = (2, 7) if row_scales.is_table(format) else (7, 2)
    return 3, 0, 1, 6, cell, 4, 5, parity

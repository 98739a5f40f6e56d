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

That is the *arrangement* `fragments`. Three kinds of weights for FP8 activations have their own:

    blocks      FP8 whose rows share their scales (blocks.py). Codes are `[step][r][lane]`, in
                words. So each register is a *core matrix* of 8 rows by 16 bytes, which ldmatrix
                reads as operand A and wgmma as operand B. Only the first pair's scales are stored.
    selectors   MXFP4. A lane's word `2 s + channel` holds the two registers of that step and
                channel. Bits 0 to 2 of nibble `i` are the size of their `i`-th code, by which
                `prmt` looks it up. Bits 7 and 3 of byte `i` are the signs of codes `i` and `4 + i`.
    folded      int4 whose scales are folded. Its words are those of `selectors`, and nibble `i` is
                all of their `i`-th code. Bit 3 says that the code's number is odd, and bit 2 that
                it is negative. Bits 0 and 1 choose among the sizes 1, 3, 5, 7 or 2, 4, 6, 8. In
                place of +8, which int4 lacks, stands 0.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import Quantized, Scheme
from packmul.formats.activations import FP4
from packmul.hardware import SCALED_MMA, SCALED_TCGEN05, Hardware
from packmul.layouts import row_scales
from packmul.layouts.base import Layout
from packmul.layouts.dealing import Arrangement, deal, gather
from packmul.layouts.placement import Placement

MMA_CHANNELS = 16  # of an m16 tile
TILE_K = 128  # of a k-tile


class Section(NamedTuple):
    """The part of a weight tile that holds one field of `Quantized`, other than the codes."""

    offset: int
    dtype: torch.dtype
    groups: int  # in a weight tile
    group_size: int | None  # in the scheme
    pairs: int  # of channels that have entries of their own

    @property
    def entry_bytes(self) -> int:
        return 2 * self.pairs * self.groups * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """TMA and cp.async move multiples of 16 bytes."""
        return self.entry_bytes + -self.entry_bytes % 16


@dataclass(frozen=True)
class WeightTile:
    """The byte map of one weight tile."""

    scheme: Scheme
    arrangement: Arrangement = "fragments"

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
        pairs = 1 if self.arrangement == "blocks" else MMA_CHANNELS // 2
        for name, content in contents.items():
            sections[name] = Section(offset, *content, pairs)
            offset += sections[name].nbytes
        return sections

    @cached_property
    def nbytes(self) -> int:
        return self.code_bytes + sum(section.nbytes for section in self.sections.values())


def usual_arrangement(scheme: Scheme) -> Arrangement:
    """Whether a weight comes in blocks is known only once its scales have been seen."""
    if scheme.folds:
        return "folded"
    return "selectors" if row_scales.may_fold(scheme) else "fragments"


@dataclass(frozen=True)
class TiledLayout(Layout):
    wide_scales: bool = False
    """Some row's scales span more than its decoded weights can, so they must go to fp32 sums."""

    widens_x: bool = False
    """Block-scaled activations reach the kernel as bf16, which holds their rounded values exactly.
    The weight tiles are then those of a weight that leaves x as it comes."""

    arrangement: Arrangement = "fragments"

    @staticmethod
    def on(hardware: Hardware, scheme: Scheme, n: int, k: int) -> "TiledLayout":
        native = hardware.offers(SCALED_MMA) or hardware.offers(SCALED_TCGEN05)
        widens_x = scheme.is_block_scaled and not native
        return TiledLayout(scheme, n, k, widens_x=widens_x, arrangement=usual_arrangement(scheme))

    @cached_property
    def weight_tile(self) -> WeightTile:
        scheme = replace(self.scheme, activations=None) if self.widens_x else self.scheme
        return WeightTile(scheme, self.arrangement)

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
        codes = codes.reshape(-1, MMA_CHANNELS, self.k_tiles, TILE_K)
        tiles[..., : tile.code_bytes] = deal(codes, tile.placement, self.arrangement)
        for name, section in tile.sections.items():
            groups, size = self.k_tiles * section.groups, section.dtype.itemsize
            entries = getattr(rows, name).unsqueeze(2).contiguous().view(torch.uint8)
            entries = entries.repeat_interleave(self._repeats(section), 1)[:, :groups]
            entries = pad(entries, (0, 0, 0, groups - entries.shape[1], 0, spare_rows))
            # [m16, pair, channel, k-tile, group, :] -> [k-tile, m16, pair, group, channel, :]
            dealt = entries.reshape(-1, 8, 2, self.k_tiles, section.groups, size)
            span = slice(section.offset, section.offset + section.entry_bytes)
            tiles[..., span] = dealt[:, : section.pairs].permute(3, 0, 1, 4, 2, 5).flatten(2)
        return wide is not None and bool(wide.any())

    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        scheme, tile, count = self.weight_tile.scheme, self.weight_tile, stop - start
        tiles, row_values = self.views(data, start, stop)
        own = row_values[min(1, self._row_values - 1), :count]

        codes = gather(tiles[..., : tile.code_bytes], tile.placement, self.arrangement)
        parts = {"codes": codes[:count, : self.k]}
        for name, section in tile.sections.items():
            dealt = tiles[..., section.offset : section.offset + section.entry_bytes]
            entries = dealt.unflatten(2, (section.pairs, section.groups, 2, -1))
            entries = entries.expand(-1, -1, 8, -1, -1, -1).permute(1, 2, 4, 0, 3, 5)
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

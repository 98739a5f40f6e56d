"""The layout that every GPU pipeline reads.

The unit is a *record*: a strip of 16 channels by a block of 128 of K, with its scales and zeros.
Records are ordered `[block][strip]`, so any run of channels in one block is one contiguous copy,
whatever the width of a kernel's tile. One fp32 factor for each channel follows the last record.

A record holds operand A of eight m16k16 MMAs (*steps*), already dealt out to the lanes of a warp:

    codes   [chunk][lane 32][word 4]      a lane fetches a chunk with one 16-byte load
    scales  [pair 8][group][channel 2]    absent if a row is one group: the factor is the scale
    zeros   [pair 8][group][channel 2]    uint8; absent if the scheme has none

Lane `4 * pair + c` owns channels `2 * pair` and `2 * pair + 1`, which the MMA takes for its rows
`pair` and `pair + 8`. Adjacent channels thus meet in one thread's accumulators. The lane's
fragment register `r` of step `s` holds channel `r % 2` at `k = 16 s + 8 (r / 2) + 2 c` and at
`k + 1`. Registers fill words in order, lowest bits first, with `k` in the low half of the word
and `k + 1` in the high half, so that one mask extracts both.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import Quantized, Scheme
from packmul.layouts.base import Layout
from packmul.layouts.factors import split_scales

STRIP_CHANNELS = 16
BLOCK_K = 128
STEP_K = 16


@dataclass(frozen=True)
class Record:
    """The byte map of one record."""

    scheme: Scheme

    @property
    def groups(self) -> int:
        return BLOCK_K // (self.scheme.group_size or BLOCK_K)

    @property
    def has_scales(self) -> bool:
        return self.scheme.group_size is not None

    @property
    def scales_offset(self) -> int:
        return STRIP_CHANNELS * BLOCK_K * self.scheme.format.bits // 8

    @property
    def zeros_offset(self) -> int:
        scale_bytes = self.scheme.scale_dtype.itemsize if self.has_scales else 0
        return self.scales_offset + STRIP_CHANNELS * self.groups * scale_bytes

    @property
    def nbytes(self) -> int:
        return self.zeros_offset + STRIP_CHANNELS * self.groups * self.scheme.has_zeros


@dataclass(frozen=True)
class RecordLayout(Layout):
    wide_scales: bool = False
    """Some row's scales span more than fp16 can, so they must be applied to fp32 sums."""

    @cached_property
    def key(self) -> str:
        """Equal for equal layouts, and far quicker to look up."""
        return repr(self)

    @cached_property
    def record(self) -> Record:
        return Record(self.scheme)

    @property
    def strips(self) -> int:
        return -(-self.n // STRIP_CHANNELS)

    @property
    def blocks(self) -> int:
        return -(-self.k // BLOCK_K)

    @property
    def factors_offset(self) -> int:
        return self.blocks * self.strips * self.record.nbytes

    @property
    def nbytes(self) -> int:
        return self.factors_offset + 4 * self.strips * STRIP_CHANNELS

    def write(self, data: Tensor, start: int, rows: Quantized) -> None:
        record, count = self.record, len(rows.codes)
        records, factors = self._views(data, start, start + count)
        groups = self.blocks * record.groups

        def padded(values: Tensor, columns: int) -> Tensor:
            return pad(values, (0, columns - values.shape[1], 0, len(factors) - count))

        codes = padded(rows.codes, self.blocks * BLOCK_K)
        records[..., : record.scales_offset] = _deal_codes(codes, self.scheme.format.bits)
        factors[count:] = 0
        if record.has_scales:
            scales, factors[:count], _ = split_scales(self.scheme, rows.scales)
            dealt = _deal_groups(padded(scales, groups), self.blocks)
            records[..., record.scales_offset : record.zeros_offset] = dealt.view(torch.uint8)
        else:
            factors[:count] = rows.scales[:, 0]
        if rows.zeros is not None:
            zeros = rows.zeros if record.has_scales else rows.zeros.expand(-1, groups)
            records[..., record.zeros_offset :] = _deal_groups(padded(zeros, groups), self.blocks)

    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        scheme, record, count = self.scheme, self.record, stop - start
        records, factors = self._views(data, start, stop)
        groups = scheme.groups(self.k)

        codes = _gather_codes(records[..., : record.scales_offset], scheme.format.bits)
        scales = factors[:count, None]
        if record.has_scales:
            dealt = records[..., record.scales_offset : record.zeros_offset]
            scales = scales * _gather_groups(dealt.view(scheme.scale_dtype))[:count, :groups]
        zeros = None
        if scheme.has_zeros:
            zeros = _gather_groups(records[..., record.zeros_offset :])[:count, :groups].clone()
        return Quantized(codes[:count, : self.k], scales.to(scheme.scale_dtype, copy=True), zeros)

    def _views(self, data: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The records `[block][strip][byte]` and the factors of the strips that hold these rows."""
        first, last = start // STRIP_CHANNELS, -(-stop // STRIP_CHANNELS)
        records = data[: self.factors_offset].view(self.blocks, self.strips, self.record.nbytes)
        factors = data[self.factors_offset :].view(torch.float32)
        return records[:, first:last], factors[first * STRIP_CHANNELS : last * STRIP_CHANNELS]


def _deal_codes(codes: Tensor, bits: int) -> Tensor:
    """`[channel, k]` -> `[block, strip, byte]`."""
    strips, blocks = len(codes) // STRIP_CHANNELS, codes.shape[1] // BLOCK_K
    # [strip, pair, channel, block, step, k / 8, c, k % 2] -> [block, strip, lane, register, half]
    registers = codes.reshape(strips, 8, 2, blocks, 8, 2, 4, 2).permute(3, 0, 1, 6, 4, 5, 2, 7)
    # [..., lane, chunk, word, byte of the half, field of the byte, half]
    fields = registers.reshape(blocks, strips, 32, bits // 2, 4, 2, 8 // bits, 2)
    packed = fields[..., 0, :]
    for field in range(1, 8 // bits):
        packed = packed | fields[..., field, :] << field * bits
    return packed.permute(0, 1, 3, 2, 4, 6, 5).flatten(2)


def _gather_codes(dealt: Tensor, bits: int) -> Tensor:
    """The inverse of `_deal_codes`."""
    blocks, strips, _ = dealt.shape
    packed = dealt.view(blocks, strips, bits // 2, 32, 4, 2, 2).permute(0, 1, 3, 2, 4, 6, 5)
    fields = torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2)
    registers = fields.view(blocks, strips, 8, 4, 8, 2, 2, 2).permute(1, 2, 6, 0, 4, 5, 3, 7)
    return registers.reshape(strips * STRIP_CHANNELS, blocks * BLOCK_K)


def _deal_groups(values: Tensor, blocks: int) -> Tensor:
    """`[channel, group]` -> `[block, strip, (pair, group, channel)]`."""
    by_pair = values.reshape(len(values) // STRIP_CHANNELS, 8, 2, blocks, -1)
    return by_pair.permute(3, 0, 1, 4, 2).contiguous().flatten(2)


def _gather_groups(dealt: Tensor) -> Tensor:
    """The inverse of `_deal_groups`."""
    blocks, strips, _ = dealt.shape
    by_pair = dealt.view(blocks, strips, 8, -1, 2).permute(1, 2, 4, 0, 3)
    return by_pair.reshape(strips * STRIP_CHANNELS, -1)

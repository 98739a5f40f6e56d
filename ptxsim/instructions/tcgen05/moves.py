"""`tcgen05.ld` and `tcgen05.st`, between registers and tensor memory, and `tcgen05.cp` into it.

The registers of a load may be used at once, as the hardware tracks them. It is the memory that
stays in use until the wait.
"""

from functools import cache

import numpy as np

from ptxsim.decoding import Effect, Instruction, each_lane, effect
from ptxsim.faults import TensorMemoryMisuse, Unsupported
from ptxsim.instructions.fragments import need_whole_warp, uniform
from ptxsim.instructions.matrix_descriptor import k_major, read_chunks
from ptxsim.instructions.tcgen05.common import (
    check_descriptor,
    ctas_of,
    take_group,
    take_whole_warp,
)
from ptxsim.lanes import ALL_LANES, WARP_SIZE, Array
from ptxsim.machine import Warp
from ptxsim.tensor_memory import ALL_BANDS, BAND, LANES, TensorMemory, split_address
from ptxsim.tensor_order import Issuer

_REGISTERS = {"32x32b": 1, "16x32bx2": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}  # for .x1


@cache
def _fragment(shape: str, registers: int) -> tuple[Array, Array]:
    """The lane and the column of [register, thread]. The halves of 16x32bx2 lie side by side."""
    r, t = np.mgrid[:registers, :WARP_SIZE]
    return {
        "32x32b": (t, r),
        "16x32bx2": (t % 16, r + t // 16 * registers),
        "16x64b": (t // 4 + t % 2 * 8, t // 2 % 2 + 2 * r),
        "16x128b": (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4),
        "16x256b": (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8),
    }[shape]


class _Transfer:
    """The shape of a load or store. If `halved`, a register's halves have a column each."""

    def __init__(self, i: Instruction, halving: str) -> None:
        take_whole_warp(i)
        i.need("b32")
        self.shape, self.halved = i.need(*_REGISTERS), bool(i.take(halving))
        self.registers = _REGISTERS[self.shape] * int(i.need(*[f"x{1 << n}" for n in range(8)])[1:])
        if self.registers > 128:
            raise Unsupported(f"{self.registers} registers")
        self.lanes = int(self.shape[:2])
        self.fragment = _fragment(self.shape, self.registers)

    def take_address(self, i: Instruction) -> None:
        self.address = i.address()
        self.offsets = [0, i.constant()] if self.shape == "16x32bx2" else [0]
        self.columns = self.registers * WARP_SIZE // self.lanes << self.halved

    def locate(self, warp: Warp, lanes: int) -> tuple[slice, list[int]]:
        """The bands, and the first column of each part."""
        need_whole_warp(lanes)
        lane, column = split_address(uniform(self.address(warp.registers, ALL_LANES)))
        own = WARP_SIZE * (warp.index % 4)
        if lane not in range(own, own + WARP_SIZE, self.lanes):
            raise TensorMemoryMisuse(
                f"access to lanes {lane} to {lane + self.lanes - 1} of tensor memory, where this "
                f"warp reaches {own} to {own + WARP_SIZE - 1}, in steps of {self.lanes}"
            )
        bands = slice(lane // BAND, (lane + self.lanes) // BAND)
        return bands, [column + offset for offset in self.offsets]


@effect("tcgen05.ld")
def load(i: Instruction) -> Effect:
    transfer = _Transfer(i, "pack::16b")
    slots = i.destinations(32, transfer.registers)
    transfer.take_address(i)

    def run(warp: Warp, lanes: int) -> None:
        bands, starts = transfer.locate(warp, lanes)
        memory, access = warp.cta.unit(TensorMemory), warp.unit(Issuer).transfer("ld")
        count = transfer.columns // len(starts)
        words = np.hstack([memory.read(bands, start, count, access) for start in starts])
        if transfer.halved:
            words = words.astype(np.uint16).view(np.uint32)
        for slot, value in zip(slots, words[transfer.fragment], strict=True):
            warp.registers[slot] = value

    return run


@effect("tcgen05.st")
def store(i: Instruction) -> Effect:
    transfer = _Transfer(i, "unpack::16b")
    transfer.take_address(i)
    slots = i.sources(32, transfer.registers)

    def run(warp: Warp, lanes: int) -> None:
        bands, starts = transfer.locate(warp, lanes)
        memory, access = warp.cta.unit(TensorMemory), warp.unit(Issuer).transfer("st")
        words = np.empty((transfer.lanes, transfer.columns >> transfer.halved), np.uint32)
        words[transfer.fragment] = [warp.registers[slot] for slot in slots]
        if transfer.halved:
            words = words.view(np.uint16).astype(np.uint32)
        parts = np.hsplit(words, len(starts))
        if transfer.offsets == [0, 0] and np.array_equal(parts[0], parts[1]):
            starts, parts = starts[:1], parts[:1]  # equal halves need no order
        for start, part in zip(starts, parts, strict=True):
            memory.write(bands, start, part, access)

    return run


@effect("tcgen05.cp")
def copy(i: Instruction) -> Effect:
    group, shape = take_group(i), i.need("128x256b", "128x128b", "32x128b")
    rows, row_bits = map(int, shape.removesuffix("b").split("x"))
    if rows == 32:
        i.need("warpx4")
    address, descriptor = i.address(), i.source(64)

    def run(warp: Warp, thread: int) -> None:
        r, access = warp.registers, warp.unit(Issuer).issue(thread)
        lane, column = split_address(address.of_lane(r, thread))
        if lane:
            raise TensorMemoryMisuse(f"a copy fills all lanes, so it cannot start at lane {lane}")
        chunks = k_major(check_descriptor(r[descriptor].item(thread)), 0, rows, row_bits // 8)
        for cta in ctas_of(warp, group):
            data = read_chunks(cta.shared, chunks, warp.clock, access.stamp)
            words = np.tile(data.view(np.uint32).reshape(rows, -1), (LANES // rows, 1))
            cta.unit(TensorMemory).write(ALL_BANDS, column, words, access)

    return each_lane(run)

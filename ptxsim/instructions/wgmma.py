"""Warpgroup MMA.

Each warp computes its 16 rows when it issues the instruction. What makes it asynchronous is the
bookkeeping: its registers are owned, and its reads of shared memory stay in every clock's future,
until a `wgmma.wait_group` retires its commit group.
"""

from functools import lru_cache

import numpy as np

from ptxsim.barriers import Barrier
from ptxsim.clocks import FENCED, make_stamp
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import IllegalOperation, RegisterHazard, Unsupported
from ptxsim.instructions.fragments import (
    ACCUMULATOR_OF,
    ELEMENT_BYTES,
    accumulate,
    need_whole_warp,
    operand_reader,
    values_of,
)
from ptxsim.lanes import Array
from ptxsim.machine import Block, Warp
from ptxsim.tensor_map import swizzled

_WARPS = 4
_K_BYTES = 32  # the depth of every shape


class _Warpgroup(Barrier):
    """The agent of its MMAs, with an epoch for each commit group. As a barrier, it completes a
    phase when its last warp commits a group."""

    def __init__(self, block: Block, index: int) -> None:
        name = f"warpgroup {index} of {block.name}"
        super().__init__(f"the other warps of {name} to commit")
        self.agent = block.cluster.agents.add(f"a wgmma of {name}")
        self.committed = [0] * _WARPS
        self.issued: list[tuple[int, ...]] = []  # the step and descriptors of each MMA


def _warpgroups(block: Block) -> list[_Warpgroup]:
    return [_Warpgroup(block, index) for index in range(len(block.warps) // _WARPS)]


class _Member:
    def __init__(self, warp: Warp) -> None:
        groups = warp.block.unit(_warpgroups)
        index, self.rank = divmod(warp.index, _WARPS)
        if index >= len(groups):
            raise IllegalOperation("the warp is not part of a whole warpgroup")
        self.group = groups[index]
        self.issued = 0
        self.has_fenced = False

    @property
    def committed(self) -> int:
        return self.group.committed[self.rank]

    def agree(self, *issue: int) -> None:
        """The four warps must issue the same MMAs in the same order."""
        if self.issued == len(self.group.issued):
            self.group.issued.append(issue)
        elif self.group.issued[self.issued] != issue:
            raise IllegalOperation("the warps of a warpgroup differ in a wgmma or its descriptors")
        self.issued += 1


@lru_cache(maxsize=4096)
def _locate(descriptor: int, first_row: int, rows: int, transposed: bool) -> Array:
    """Offsets of an operand's 16-byte chunks: [row, chunk of K], or transposed [k, chunk of rows].

    bits 13..0 start | 29..16 leading offset | 45..32 stride offset (all in units of 16 bytes)
    bits 51..49 base offset | 63..62 swizzle: none, 128, 64, 32
    """
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    span = (0, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Unsupported("a matrix descriptor with a base offset")
    pitch = span or 16  # between the eight lines of a core matrix
    if not transposed:
        row, chunk = np.ogrid[first_row : first_row + rows, : _K_BYTES // 16]
        offsets = row % 8 * pitch + row // 8 * stride + chunk * (16 if span else leading)
    else:
        k, chunk = np.ogrid[:16, first_row // 8 : (first_row + rows) // 8]
        along_k, along_rows = (stride, leading) if span else (leading, stride)
        line, within = np.divmod(16 * chunk, pitch)
        offsets = k % 8 * pitch + k // 8 * along_k + line * along_rows + within
    return swizzled(start + offsets, span).ravel()


def _read_operand(warp: Warp, tile: Array, element: str, transposed: bool, stamp: int) -> Array:
    """Returns [rows, K]."""
    shared = warp.block.shared
    footprint = shared.locate(tile, 16)
    shared.read(footprint.cells, warp.clock, stamp, FENCED)
    values = values_of(shared.rows(16).take(footprint.rows, axis=0), element)
    if transposed:
        return values.reshape(16, -1).T
    return values.reshape(-1, _K_BYTES // ELEMENT_BYTES[element])


def _uniform(values: Array) -> int:
    if values.tobytes() != values[:1].tobytes() * len(values):
        raise IllegalOperation("an operand of wgmma differs between lanes")
    return int(values.item(0))


def _take_sync_aligned(i: Instruction) -> None:
    if i.symbols.entry.architecture != 90:
        raise Unsupported("needs sm_90a")
    i.need("sync")
    i.need("aligned")
    i.aligned()


@effect("wgmma.mma_async")
def multiply(i: Instruction) -> Effect:
    _take_sync_aligned(i)
    i.is_asynchronous = True
    a_type, b_type = i.need(*ELEMENT_BYTES), i.need(*ELEMENT_BYTES)
    kind, depth = i.need(ACCUMULATOR_OF[a_type]), _K_BYTES // ELEMENT_BYTES[a_type]
    saturates = kind == "s32" and bool(i.take("satfinite"))
    shapes = {f"m64n{n}k{depth}": n for n in range(8, 257, 8)}
    columns = shapes[i.need(*shapes)]

    d = i.destinations(32, columns // 2)
    i.reads += d
    a_slots = i.sources(32, 4) if i.operands[0].startswith("{") else []
    descriptors = [i.source(64) for _ in range(1 if a_slots else 2)]
    adds = i.source(1)
    sign = i.constant() * i.constant() if kind == "f32" else 1
    can_transpose = depth == 16
    transpose_a = can_transpose and not a_slots and bool(i.constant())
    transpose_b = can_transpose and bool(i.constant())
    if sign not in (1, -1):
        raise Unsupported("a scale other than 1 or -1")
    read_a = operand_reader(a_slots, 16, a_type) if a_slots else None

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        r, member, owned = warp.registers, warp.unit(_Member), warp.owned
        if not member.has_fenced:
            raise RegisterHazard("no wgmma.fence comes before the first wgmma")
        if any(owned[slot][1] for slot in a_slots if slot in owned):
            raise RegisterHazard("operand A is an accumulator that has not been waited for")
        *a_descriptor, b_descriptor = [_uniform(r[slot]) for slot in descriptors]
        member.agree(warp.step, *a_descriptor, b_descriptor)
        group = member.committed + 1
        stamp = make_stamp(member.group.agent, group, warp.step)

        if read_a:
            a = read_a(r)
        else:
            tile = _locate(a_descriptor[0], 16 * member.rank, 16, transpose_a)
            a = _read_operand(warp, tile, a_type, transpose_a, stamp)
        tile = _locate(b_descriptor, 0, columns, transpose_b)
        product = a.dot(_read_operand(warp, tile, b_type, transpose_b, stamp).T)
        addend = d if _uniform(r[adds]) else None
        accumulate(r, product if sign == 1 else -product, addend, d, kind, saturates)
        owned.update(dict.fromkeys(a_slots, (group, False)))
        owned.update(dict.fromkeys(d, (group, True)))

    return run


@effect("wgmma.fence")
def fence(i: Instruction) -> Effect:
    _take_sync_aligned(i)

    def run(warp: Warp, lanes: int) -> None:
        warp.unit(_Member).has_fenced = True

    return run


@effect("wgmma.commit_group")
def commit_group(i: Instruction) -> Effect:
    _take_sync_aligned(i)

    def run(warp: Warp, lanes: int) -> None:
        member = warp.unit(_Member)
        group = member.group
        group.committed[member.rank] += 1
        if min(group.committed) > group.phase:
            group.complete_phase()

    return run


@effect("wgmma.wait_group")
def wait_group(i: Instruction) -> Effect:
    _take_sync_aligned(i)
    allowed = i.constant()

    def run(warp: Warp, lanes: int) -> None:
        member = warp.unit(_Member)
        retired = member.committed - allowed
        if retired > member.group.phase:
            warp.sleep(lanes, [member.group])
        elif retired > 0:
            warp.clock.learn(make_stamp(member.group.agent, retired))
            warp.owned = {slot: use for slot, use in warp.owned.items() if use[0] > retired}

    return run

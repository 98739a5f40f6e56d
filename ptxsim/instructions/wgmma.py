"""Warpgroup MMA.

Each warp computes its 16 rows when it issues the instruction. What makes it asynchronous is the
bookkeeping: its registers are owned, and its reads of shared memory stay in every clock's future,
until a `wgmma.wait_group` retires its commit group.
"""

from ptxsim.barriers import Barrier
from ptxsim.clocks import make_stamp
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import IllegalOperation, RegisterHazard, Unsupported
from ptxsim.instructions.fragments import (
    ACCUMULATOR_OF,
    ELEMENT_BYTES,
    accumulate,
    need_whole_warp,
    operand_reader,
    uniform,
    values_of,
)
from ptxsim.instructions.matrix_descriptor import K_BYTES, k_major, mn_major, read_chunks
from ptxsim.lanes import Array
from ptxsim.machine import Cta, Warp

_WARPS = 4


class _Warpgroup(Barrier):
    """The agent of its MMAs, with an epoch for each commit group. As a barrier, it completes a
    phase when its last warp commits a group."""

    def __init__(self, cta: Cta, index: int) -> None:
        name = f"warpgroup {index} of {cta.name}"
        super().__init__(f"the other warps of {name} to commit")
        self.agent = cta.cluster.agents.add(f"a wgmma of {name}")
        self.committed = [0] * _WARPS
        self.issued: list[tuple[int, ...]] = []  # the step and descriptors of each MMA


def _warpgroups(cta: Cta) -> list[_Warpgroup]:
    return [_Warpgroup(cta, index) for index in range(len(cta.warps) // _WARPS)]


class _Member:
    def __init__(self, warp: Warp) -> None:
        groups = warp.cta.unit(_warpgroups)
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


def _read_operand(
    warp: Warp, descriptor: int, first: int, rows: int, element: str, transposed: bool, stamp: int
) -> Array:
    """Returns [rows, K]."""
    chunks = (
        mn_major(descriptor, first, rows, 2) if transposed else k_major(descriptor, first, rows)
    )
    values = values_of(read_chunks(warp.cta.shared, chunks, warp.clock, stamp), element)
    return values.reshape(-1, rows).T if transposed else values.reshape(rows, -1)


def _take_sync_aligned(i: Instruction) -> None:
    i.need_target("sm_90a")
    i.need("sync")
    i.need("aligned")
    i.aligned()


@effect("wgmma.mma_async")
def multiply(i: Instruction) -> Effect:
    _take_sync_aligned(i)
    i.is_asynchronous = True
    a_type, b_type = i.need(*ELEMENT_BYTES), i.need(*ELEMENT_BYTES)
    kind, depth = i.need(ACCUMULATOR_OF[a_type]), K_BYTES // ELEMENT_BYTES[a_type]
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
        *a_descriptor, b_descriptor = [uniform(r[slot]) for slot in descriptors]
        member.agree(warp.step, *a_descriptor, b_descriptor)
        group = member.committed + 1
        stamp = make_stamp(member.group.agent, group, warp.step)

        if read_a:
            a = read_a(r)
        else:
            first = 16 * member.rank
            a = _read_operand(warp, a_descriptor[0], first, 16, a_type, transpose_a, stamp)
        product = a.dot(_read_operand(warp, b_descriptor, 0, columns, b_type, transpose_b, stamp).T)
        addend = d if uniform(r[adds]) else None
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

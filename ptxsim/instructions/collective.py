"""Instructions in which the lanes of a warp exchange values."""

import operator
from functools import reduce

import numpy as np

from ptxsim.decoding import BITS, Effect, Instruction, effect
from ptxsim.instructions.control import no_effect
from ptxsim.instructions.integer import REDUCTIONS, dtype_of
from ptxsim.lanes import LANE, as_predicate, broadcast, select, where_true
from ptxsim.machine import Warp

_LANE = LANE.astype(np.int64)


def _member_mask(i: Instruction) -> int:
    """Takes the operand that names the lanes which must meet at the instruction."""
    slot = i.source(32)
    i.members = lambda r, lanes: reduce(operator.or_, set(select(r[slot], lanes).tolist()))
    return slot


@effect("bar.warp.sync")
def warp_barrier(i: Instruction) -> Effect:
    _member_mask(i)
    i.is_warp_barrier = True
    return no_effect


@effect("shfl.sync")
def shuffle(i: Instruction) -> Effect:
    mode = i.need("up", "down", "bfly", "idx")
    i.need("b32")
    d, *in_range = [i.destination(bits) for bits in (32, 1)[: i.unpack()]]
    a, b, c = i.source(32), i.source(32), i.source(32)
    _member_mask(i)

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        # c holds the lane to clamp at in bits 4..0, and the bits that name a segment in 12..8.
        operand, segment = r[b] & 31, r[c] >> 8 & 31
        bound = LANE & segment | r[c] & 31 & ~segment
        if mode == "up":
            source = _LANE - operand
        elif mode == "down":
            source = _LANE + operand
        elif mode == "bfly":
            source = _LANE ^ operand
        else:
            source = _LANE & segment | operand & ~segment
        valid = source >= bound if mode == "up" else source <= bound
        offered = np.where(as_predicate(lanes), r[a], broadcast(-1, 32))  # absent lanes: poison
        r[d] = offered.take(np.where(valid, source, _LANE))
        for slot in in_range:
            r[slot] = valid

    return run


@effect("vote.sync")
def vote(i: Instruction) -> Effect:
    mode = i.need("all", "any", "uni", "ballot")
    i.need("b32" if mode == "ballot" else "pred")
    d, predicate, mask = (
        i.destination(32 if mode == "ballot" else 1),
        i.predicate(),
        _member_mask(i),
    )

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        voters = r[mask] & lanes
        ayes = voters & where_true(predicate(r))
        everyone, nobody = ayes == voters, ayes == 0
        r[d] = {"ballot": ayes, "all": everyone, "any": ~nobody, "uni": everyone | nobody}[mode]

    return run


@effect("match.any.sync")
def match_any(i: Instruction) -> Effect:
    bits = BITS[i.need("b32", "b64")]
    d, a, mask = i.destination(32), i.source(bits), _member_mask(i)

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        equal = np.packbits(r[a][:, None] == r[a], axis=1, bitorder="little")
        r[d] = equal.view(np.uint32).ravel() & r[mask] & lanes

    return run


@effect("redux.sync")
def reduce_lanes(i: Instruction) -> Effect:
    function, dtype = REDUCTIONS[i.need(*REDUCTIONS)], dtype_of(i.need("u32", "s32", "b32"))
    d, a, mask = i.destination(32), i.source(32), _member_mask(i)

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        result = broadcast(0, 32)
        for group in set(select(r[mask], lanes).tolist()):
            total = int(function.reduce(select(r[a].view(dtype), group & lanes)))
            result = np.where(as_predicate(group), broadcast(total, 32), result)
        r[d] = result

    return run


@effect("elect.sync")
def elect(i: Instruction) -> Effect:
    i.need_architecture(90)
    i.unpack()
    leader, elected = i.destination(32), i.destination(1)
    _member_mask(i)

    def run(warp: Warp, lanes: int) -> None:
        lowest = lanes & -lanes
        warp.registers[leader] = broadcast(lowest.bit_length() - 1, 32)
        warp.registers[elected] = as_predicate(lowest)

    return run


@effect("activemask.b32")
def active_mask(i: Instruction) -> Effect:
    d = i.destination(32)

    def run(warp: Warp, lanes: int) -> None:
        warp.registers[d] = broadcast(lanes, 32)

    return run

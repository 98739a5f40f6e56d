"""`tcgen05.alloc`, `dealloc` and `relinquish_alloc_permit`.

In a pair, a warp of each CTA executes them. The first to come may block or may not. Here it
always does, and yet learns nothing from the other, so a kernel can rely on neither.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from ptxsim import spaces
from ptxsim.barriers import Barrier
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import TensorMemoryMisuse
from ptxsim.instructions.fragments import need_whole_warp, uniform
from ptxsim.instructions.tcgen05.common import ctas_of, take_group, take_whole_warp
from ptxsim.machine import Cta, Warp
from ptxsim.tensor_memory import TensorMemory
from ptxsim.tensor_order import Issuer


class _Meeting(Barrier):
    """The two CTAs of a pair meet here. The even one keeps it."""

    def __init__(self, cta: Cta) -> None:
        super().__init__("a warp of the other CTA of its pair")
        self.first: tuple[Warp, str] | None = None  # and what it asks for


def _collective(i: Instruction, operands: list[int], act: Callable[..., None]) -> Effect:
    """Calls `act(warps, *operands)` once the warps have all come."""
    take_whole_warp(i)
    group = take_group(i)

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        values = [uniform(warp.registers[slot]) for slot in operands]
        if group == 1:
            act([warp], *values)
            return
        meeting, request = ctas_of(warp, group)[0].unit(_Meeting), f"{i.name} {values}"
        if meeting.first is None:
            meeting.first = warp, request
            warp.sleep(lanes, [meeting], then=lambda: None)
            return
        (other, expected), meeting.first = meeting.first, None
        if other.cta is warp.cta or request != expected:
            raise TensorMemoryMisuse(
                f"{request} meets {expected} of {other.name}: "
                "one warp of each CTA of a pair must ask for the same"
            )
        act([other, warp], *values)
        meeting.complete_phase()

    return run


@effect("tcgen05.alloc")
def allocate(i: Instruction) -> Effect:
    space = i.take("shared::cta")
    i.need("b32")
    destination, i.store_bytes = i.address(), 4

    def act(warps: list[Warp], columns: int) -> None:
        for warp in warps:
            address = warp.cta.unit(TensorMemory).allocate(columns, warp.stamp())
            word = np.array([[address]], np.uint32).view(np.uint8)
            spaces.store(warp, space, destination(warp.registers, 1), 1, word)

    return _collective(i, [i.source(32)], act)


@effect("tcgen05.dealloc")
def free(i: Instruction) -> Effect:
    i.need("b32")

    def act(warps: list[Warp], address: int, columns: int) -> None:
        memories = [warp.cta.unit(TensorMemory) for warp in warps]
        for warp, memory in product(warps, memories):
            memory.check_idle(address, columns, warp.unit(Issuer).release())
        for memory in memories:
            memory.free(address)

    return _collective(i, [i.source(32), i.source(32)], act)


@effect("tcgen05.relinquish_alloc_permit")
def relinquish(i: Instruction) -> Effect:
    def act(warps: list[Warp]) -> None:
        for warp in warps:
            warp.cta.unit(TensorMemory).may_allocate = False

    return _collective(i, [], act)

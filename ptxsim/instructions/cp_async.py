"""`cp.async`: copies of 4 to 16 bytes a lane, tracked by commit groups or by an mbarrier.

The bytes move at once, but their cells are stamped NEVER, so that touching them is a fault until
the copy lands.

They write through the generic proxy, so an MMA may read them only after a `fence.proxy.async`.
"""

from dataclasses import dataclass, field

import numpy as np

from ptxsim.clocks import FENCED, NEVER, VISIBLE, Clock, make_stamp
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import IllegalOperation, Unsupported
from ptxsim.instructions.load_store import take_cache_hints
from ptxsim.instructions.mbarrier import find_mbarrier
from ptxsim.lanes import ALL_LANES, WARP_SIZE, Array, as_predicate, select, spread, where_true
from ptxsim.machine import Warp
from ptxsim.memory import checked_span
from ptxsim.spaces import locate_shared


@dataclass(slots=True)
class _Copy:
    step: int
    lanes: int
    unlanded: int
    cells: Array  # a row for each of the 32 lanes
    groups: Array  # the commit group that each lane put it in
    landings: list[int] = field(default_factory=list)  # their stamps


class _Queue:
    """A warp's copies. Commit groups belong to threads, so each lane counts its own."""

    def __init__(self, warp: Warp) -> None:
        self.shared = warp.cta.shared
        self.agent = warp.cluster.agents.add(f"a cp.async of {warp.name}")
        self.row = VISIBLE if warp.grid.cp_async_fences else FENCED  # that a landing reaches
        self.awaited = 0  # copies, each an epoch: to know of one must not be to know of later ones
        self.committed = np.zeros(WARP_SIZE, np.int64)
        self.copies: list[_Copy] = []
        self.retired = Clock()  # the landings of the copies that have left the list

    def retire(self) -> None:
        """Drops the copies that have landed, so that the list stays as short as the pipeline."""
        for copy in self.copies:
            if not copy.unlanded:
                self.land(copy, 0, 0, self.retired)
        self.copies = [copy for copy in self.copies if copy.unlanded]

    def land(self, copy: _Copy, lanes: int, stamp: int, observer: Clock) -> None:
        """Lands a copy if it has not landed yet, and in either case tells the observer of it."""
        if landing := lanes & copy.unlanded:
            self.shared.restamp(select(copy.cells, landing), stamp)
            copy.unlanded &= ~landing
            copy.landings.append(stamp)
        for earlier in copy.landings:
            observer.learn(earlier, self.row)


@effect("cp.async.ca", "cp.async.cg")
def copy(i: Instruction) -> Effect:
    space = i.need("shared", "shared::cta")
    i.need("global")
    destination, source, width = i.address(), i.address(), i.constant()
    if width not in ((16,) if i.name == "cp.async.cg" else (4, 8, 16)):
        raise Unsupported(f"a copy of {width} bytes")
    i.store_bytes = width
    # The optional operand is a number of bytes to read, or a predicate that says to read none.
    has_limit = len(i.operands) > ("L2::cache_hint" in i.modifiers)
    is_flag = has_limit and i.symbols.bits(i.symbols.value(i.operands[0], i.scope, 32)) == 1
    limit = i.source(1 if is_flag else 32) if has_limit else i.symbols.literal(width, 32)
    take_cache_hints(i)

    def run(warp: Warp, lanes: int) -> None:
        r, queue, shared = warp.registers, warp.unit(_Queue), warp.cta.shared
        sizes = select(r[limit], lanes)
        data = _read(warp, source(r, lanes), ~sizes * width if is_flag else sizes, width)
        _, (_, _, rows, cells) = locate_shared(warp, space, destination(r, lanes), width)
        shared.write(cells, warp.clock, make_stamp(queue.agent, NEVER, warp.step))
        shared.rows(width)[rows] = data
        queue.copies.append(_Copy(warp.step, lanes, lanes, spread(cells, lanes), queue.committed))

    return run


def _read(warp: Warp, addresses: Array, sizes: Array, width: int) -> Array:
    """Reads `sizes` bytes at each address, filled up with zeros."""
    memory, distinct = warp.grid.memory, set(sizes.tolist())
    if distinct == {width}:
        return memory.load(addresses, width, warp.early)
    if max(distinct) > width:
        raise IllegalOperation(f"a source size of {max(distinct)} in a copy of {width} bytes")
    data = np.zeros((len(addresses), width), np.uint8)
    if width in distinct:
        whole = sizes == width
        data[whole] = memory.load(addresses[whole], width, warp.early)
    if distinct - {0, width}:
        for row in np.flatnonzero(sizes % width):
            start, _ = checked_span(addresses[row : row + 1], width)
            end = start + sizes.item(row)
            data[row, : end - start] = memory.view(start, end, False, warp.early)
    return data


@effect("cp.async.commit_group")
def commit_group(i: Instruction) -> Effect:
    return _commit


def _commit(warp: Warp, lanes: int) -> None:
    queue = warp.unit(_Queue)
    queue.committed = queue.committed + as_predicate(lanes)


@effect("cp.async.wait_group", "cp.async.wait_all")
def wait_group(i: Instruction) -> Effect:
    everything = i.name == "cp.async.wait_all"
    allowed = 0 if everything else i.constant()

    def run(warp: Warp, lanes: int) -> None:
        if everything:
            _commit(warp, lanes)
        queue = warp.unit(_Queue)
        oldest_pending = queue.committed - allowed
        for copy in queue.copies:
            if due := lanes & copy.lanes & where_true(copy.groups < oldest_pending):
                queue.awaited += 1
                queue.land(copy, due, make_stamp(queue.agent, queue.awaited, copy.step), warp.clock)
        queue.retire()
        warp.clock.join(queue.retired)

    return run


@effect("cp.async.mbarrier.arrive")
def arrive_when_landed(i: Instruction) -> Effect:
    counts_itself = not i.take("noinc")
    space = i.take("shared", "shared::cta")
    i.need("b64")
    address = i.address()

    def defer(warp: Warp, lanes: int, at: int) -> None:
        queue, barrier = warp.unit(_Queue), find_mbarrier(warp, space, at)
        copies = [copy for copy in queue.copies if copy.lanes & lanes]
        barrier.check_arrival(warp.clock, warp.cluster.agents)
        issuer, issued = warp.stamp(), warp.publish(release=False)
        issued.join(queue.retired)
        if counts_itself:
            barrier.pending += lanes.bit_count()
        if not barrier.generic_agent:
            barrier.generic_agent = warp.cluster.agents.add(
                f"a cp.async that signals {barrier.name}"
            )

        def land() -> None:
            for copy in copies:
                stamp = make_stamp(barrier.generic_agent, barrier.phase + 1, copy.step)
                queue.land(copy, lanes, stamp, barrier.gathered)
            barrier.gathered.join(issued)
            barrier.arrivals.append(issuer)
            barrier.update(arrivals=lanes.bit_count())

        barrier.in_flight.append(land)

    def run(warp: Warp, lanes: int) -> None:
        warp.unit(_Queue).retire()
        addresses = address(warp.registers, ALL_LANES)
        for at in set(select(addresses, lanes).tolist()):
            defer(warp, lanes & where_true(addresses == at), at)

    return run

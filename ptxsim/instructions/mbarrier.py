"""The mbarrier instructions."""

from functools import lru_cache

import numpy as np

from ptxsim.barriers import MBarrier
from ptxsim.clocks import NEVER, make_stamp
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import BarrierMisuse, IllegalOperation, Misaligned
from ptxsim.lanes import ALL_LANES, Array, as_indices, as_predicate, select, spread
from ptxsim.machine import Warp
from ptxsim.shared import OFFSET_MASK
from ptxsim.spaces import SHARED_SPACES, shared_cta

_BYTES = 8


def find_mbarrier(warp: Warp, space: str | None, address: int) -> MBarrier:
    return shared_cta(warp, space, address).mbarrier(address, warp.clock)


def _take_space(i: Instruction) -> str | None:
    i.need("b64")
    return i.take(*SHARED_SPACES)


def _totals(addresses: Array, amounts: Array) -> dict[int, int]:
    targets, values = addresses.tolist(), amounts.tolist()
    if targets.count(targets[0]) == len(targets):
        return {targets[0]: sum(values)}
    totals = dict.fromkeys(targets, 0)
    for target, value in zip(targets, values, strict=True):
        totals[target] += value
    return totals


@effect("mbarrier.init")
def initialise(i: Instruction) -> Effect:
    space, address, count = _take_space(i), i.address(), i.source(32)

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        each = zip(address(r, lanes).tolist(), select(r[count], lanes).tolist(), strict=True)
        for at, arrivals in each:
            cta, offset = shared_cta(warp, space, at), at & OFFSET_MASK
            if offset % _BYTES:
                raise Misaligned(f"{cta.mbarrier_name(offset)} is not aligned to {_BYTES} bytes")
            cta.shared.check_bounds(offset, offset + _BYTES)
            old = cta.mbarriers.get(offset)
            if old and (old.sleepers or old.in_flight):
                raise BarrierMisuse(f"{old} is initialised again while in use")
            name = cta.mbarrier_name(offset)
            agent = warp.cluster.agents.add(f"a copy that completes on {name}")
            cta.mbarriers[offset] = MBarrier(name, agent, arrivals, warp.stamp())
            # Its bytes are out of bounds for data until mbarrier.inval.
            cta.shared.restamp(
                cta.shared.cell_range(offset, offset + _BYTES),
                make_stamp(warp.agent, NEVER, warp.step),
            )

    return run


@effect("mbarrier.inval")
def invalidate(i: Instruction) -> Effect:
    space, address = _take_space(i), i.address()

    def run(warp: Warp, lanes: int) -> None:
        for at in set(address(warp.registers, lanes).tolist()):
            barrier, offset = find_mbarrier(warp, space, at), at & OFFSET_MASK
            if barrier.sleepers or barrier.copies_in_flight:
                raise BarrierMisuse(f"{barrier} is invalidated while in use")
            cta = shared_cta(warp, space, at)
            del cta.mbarriers[offset]
            cta.shared.restamp(cta.shared.cell_range(offset, offset + _BYTES), warp.stamp())

    return run


@effect("mbarrier.arrive")
def arrive(i: Instruction) -> Effect:
    expects, release = i.take("expect_tx"), i.take("release", "relaxed") != "relaxed"
    i.take("cta", "cluster")
    wants_state = i.operands[:1] != ["_"]
    space, state, address = _take_space(i), i.destination(64), i.address()
    if expects:
        i.need_architecture(90)
    one, zero = i.symbols.literal(1, 32), i.symbols.literal(0, 32)
    nbytes = i.source(32) if expects else zero
    count = i.source(32) if i.operands and not expects else one

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        addresses = address(r, lanes)
        arrivals = _totals(addresses, select(r[count], lanes))
        expected = _totals(addresses, select(r[nbytes], lanes)) if expects else {}
        barriers = {at: find_mbarrier(warp, space, at) for at in arrivals}
        if wants_state:
            phases = [barriers[at].phase for at in addresses.tolist()]
            r[state] = spread(np.array(phases, np.uint64), lanes)
        stamp, clock = warp.stamp(), warp.publish(release)
        for at, barrier in barriers.items():
            barrier.check_arrival(clock, warp.cluster.agents)
            barrier.arrivals.append(stamp)
            barrier.gathered.join(clock)
            barrier.update(arrivals[at], expected.get(at, 0))

    return run


@effect("mbarrier.expect_tx")
def expect_bytes(i: Instruction) -> Effect:
    i.need_architecture(90)
    i.take("relaxed")
    i.take("cta", "cluster")
    space, address, nbytes = _take_space(i), i.address(), i.source(32)

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        for at, total in _totals(address(r, lanes), select(r[nbytes], lanes)).items():
            find_mbarrier(warp, space, at).update(nbytes=total)

    return run


@effect("mbarrier.test_wait", "mbarrier.try_wait")
def wait(i: Instruction) -> Effect:
    """A poll may fail once. If the same one fails again the lanes are spinning, and they sleep."""
    by_parity = i.take("parity")
    i.take("acquire")
    i.take("cta", "cluster")
    i.need("b64")
    space = i.take("shared", "shared::cta")
    done, address, token = i.destination(1), i.address(), i.source(32 if by_parity else 64)
    if i.name == "mbarrier.try_wait":
        i.need_architecture(90)
        if i.operands:
            i.source(32)  # a time limit

    def run(warp: Warp, lanes: int) -> None:
        r, failed = warp.registers, warp.failed_polls
        phases = r[token].astype(np.int64)
        questions = _questions(address(r, ALL_LANES).tobytes(), phases.tobytes(), lanes)
        passed, spinning = 0, False
        for (at, phase), asking in questions.items():
            if by_parity and phase > 1:
                raise IllegalOperation(f"a phase parity of {phase}")
            barrier = find_mbarrier(warp, space, at)
            if (barrier.phase ^ phase) & 1:
                warp.clock.join(barrier.completed)
                passed |= asking
            else:
                spinning |= failed.get((warp.step, barrier)) == barrier.phase
                failed[warp.step, barrier] = barrier.phase
        if passed:
            failed.clear()
        elif spinning:
            # The loop may poll several barriers, and any of them can end it.
            stale = [key for key, phase in failed.items() if key[1].phase != phase]
            for key in stale:
                del failed[key]
            if not stale:
                warp.sleep(lanes, list(dict.fromkeys(barrier for _, barrier in failed)))
        r[done] = as_predicate(passed)

    return run


@lru_cache(maxsize=4096)
def _questions(addresses: bytes, phases: bytes, lanes: int) -> dict[tuple[int, int], int]:
    """(address, phase) -> the lanes that ask about it."""
    at, phase = (np.frombuffer(packed, np.int64).tolist() for packed in (addresses, phases))
    questions: dict[tuple[int, int], int] = {}
    for lane in as_indices(lanes).tolist():
        key = at[lane], phase[lane]
        questions[key] = questions.get(key, 0) | 1 << lane
    return questions

"""`tcgen05.wait`, `tcgen05.fence` and `tcgen05.commit`."""

from ptxsim import spaces
from ptxsim.barriers import MBarrier
from ptxsim.clocks import Clock, make_stamp
from ptxsim.decoding import Effect, Instruction, each_lane, effect
from ptxsim.instructions.fragments import need_whole_warp
from ptxsim.instructions.tcgen05.common import (
    ctas_of,
    need_tensor_memory,
    take_group,
    take_whole_warp,
)
from ptxsim.machine import Cta, Warp
from ptxsim.tensor_order import Issuer, Pipe


@effect("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(i: Instruction) -> Effect:
    take_whole_warp(i)

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        warp.unit(Issuer).wait(i.name[-2:])

    return run


@effect("tcgen05.fence::before_thread_sync")
def fence_before(i: Instruction) -> Effect:
    need_tensor_memory(i)
    return lambda warp, lanes: warp.unit(Issuer).fence_before_sync()


@effect("tcgen05.fence::after_thread_sync")
def fence_after(i: Instruction) -> Effect:
    need_tensor_memory(i)
    return lambda warp, lanes: warp.unit(Issuer).fence_after_sync()


def _arrive_later(pipe: Pipe, cta: Cta, barrier: MBarrier, clock: Clock) -> None:
    pending = pipe.commits.setdefault(cta, [])

    def land() -> None:
        while pending[0][1] is not land:
            earlier, land_earlier = pending[0]
            earlier.in_flight.remove(land_earlier)
            land_earlier()
        del pending[0]
        barrier.commits_in_flight -= 1
        barrier.gathered.join(clock)
        barrier.update(arrivals=1)

    pending.append((barrier, land))
    barrier.commits_in_flight += 1
    barrier.in_flight.append(land)


@effect("tcgen05.commit")
def commit(i: Instruction) -> Effect:
    group = take_group(i)
    i.need("mbarrier::arrive::one")
    i.need("b64")
    space, address = i.take("shared::cluster"), i.address()
    ranks = i.source(16) if i.take("multicast::cluster") else None

    def run(warp: Warp, lane: int) -> None:
        ctas_of(warp, group)
        issuer, at = warp.unit(Issuer), address.of_lane(warp.registers, lane)
        pipe = issuer.pipe(lane)
        issuer.fence_before_sync()
        clock = warp.publish(release=False)
        clock.learn(make_stamp(pipe.agent, pipe.epoch))
        if ranks is None:
            targets = [spaces.shared_cta(warp, space, at)]
        else:
            targets = warp.cluster.ctas_in(warp.registers[ranks].item(lane))
        for cta in targets:
            _arrive_later(pipe, cta, cta.mbarrier(at, warp.clock), clock)

    return each_lane(run)

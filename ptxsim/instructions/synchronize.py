"""CTA and cluster barriers, and fences."""

from ptxsim import global_order
from ptxsim.barriers import NamedBarrier
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import BarrierMisuse
from ptxsim.instructions.control import no_effect
from ptxsim.instructions.load_store import SCOPES
from ptxsim.lanes import broadcast, first, select
from ptxsim.machine import Warp

_NAMED_BARRIERS = 16


@effect("bar", "barrier")
def cta_barrier(i: Instruction) -> Effect:
    i.take("cta")
    i.take("aligned")
    i.aligned()
    mode = i.need("sync", "arrive", "red")
    reduction = i.need("popc", "and", "or") if mode == "red" else None
    bits = 32 if reduction and i.need("u32", "pred") == "u32" else 1
    d = i.destination(bits) if reduction else None
    number = i.source(32)
    count = i.source(32) if len(i.operands) > (mode == "red") else None
    predicate = i.predicate() if reduction else None

    def run(warp: Warp, lanes: int) -> None:
        r, cta = warp.registers, warp.cta
        index = first(r[number], lanes)
        if index >= _NAMED_BARRIERS:
            raise BarrierMisuse(f"barrier {index}: a CTA has {_NAMED_BARRIERS}")
        if index not in cta.named_barriers:
            cta.named_barriers[index] = NamedBarrier(f"barrier {index} of {cta.name}")
        barrier = cta.named_barriers[index]

        def passed() -> None:
            warp.clock.join(barrier.completed)
            if d is not None:
                votes = barrier.result
                tallies = {"popc": sum(votes), "and": all(votes), "or": any(votes)}
                r[d] = broadcast(int(tallies[reduction or ""]), bits)

        if predicate:
            barrier.votes += select(predicate(r), lanes).tolist()
        if mode != "arrive":
            warp.sleep(lanes, [barrier], then=passed)
        threads = None if count is None else first(r[count], lanes)
        barrier.arrive(warp.index, threads, warp.publish(release=True), cta.live_warps)

    return run


@effect("barrier.cluster.arrive")
def cluster_arrive(i: Instruction) -> Effect:
    i.need_architecture(90)
    release = i.take("release", "relaxed") != "relaxed"
    if i.take("aligned"):
        i.aligned()

    def run(warp: Warp, lanes: int) -> None:
        barrier, arrivals = warp.cluster.barrier, warp.cluster_arrivals
        if any(lanes & waiting for waiting in arrivals.values()):
            raise BarrierMisuse(f"second arrival without a wait on {barrier}")
        arrivals[barrier.phase] = arrivals.get(barrier.phase, 0) | lanes
        barrier.arrive(lanes.bit_count(), warp.publish(release))

    return run


@effect("barrier.cluster.wait")
def cluster_wait(i: Instruction) -> Effect:
    i.need_architecture(90)
    i.take("acquire")
    if i.take("aligned"):
        i.aligned()

    def run(warp: Warp, lanes: int) -> None:
        barrier, arrivals = warp.cluster.barrier, warp.cluster_arrivals
        if lanes & ~sum(arrivals.values()):
            raise BarrierMisuse(f"wait without an arrival on {barrier}")
        if lanes & arrivals.get(barrier.phase, 0):
            warp.sleep(lanes, [barrier])
            return
        warp.cluster_arrivals = {
            phase: waiting & ~lanes for phase, waiting in arrivals.items() if waiting & ~lanes
        }
        warp.clock.join(barrier.completed)

    return run


def _fence(acquires: bool, releases: bool, spans_the_gpu: bool) -> Effect:
    """Within a cluster there is nothing to acquire: every wait does so here."""

    def run(warp: Warp, lanes: int) -> None:
        if spans_the_gpu:
            global_order.fence(warp, acquires, releases)
        if releases:
            warp.released = warp.publish(release=True)

    return run


@effect("fence")
def fence(i: Instruction) -> Effect:
    order = i.take("sc", "acq_rel", "acquire", "release")
    if order == "acquire":
        i.take("sync_restrict::shared::cluster")
    elif order == "release":
        i.take("sync_restrict::shared::cta")
    return _fence(order != "release", order != "acquire", i.need(*SCOPES) in ("gpu", "sys"))


@effect("membar")
def memory_barrier(i: Instruction) -> Effect:
    return _fence(True, True, i.need("cta", "gl", "sys") != "cta")


@effect("fence.mbarrier_init.release.cluster")
def fence_initialisation(i: Instruction) -> Effect:
    i.need_architecture(90)
    return no_effect  # any synchronisation after an mbarrier.init publishes it here


@effect("fence.proxy.async")
def fence_proxy(i: Instruction) -> Effect:
    i.need_architecture(90)
    if i.take("global", "shared::cta", "shared::cluster") == "global":
        return no_effect

    def run(warp: Warp, lanes: int) -> None:
        warp.clock.fence_proxy()
        warp.tick()

    return run

"""What orders the accesses to tensor memory, all of which are asynchronous.

They come in streams: a warp's `tcgen05.ld`, its `tcgen05.st`, and one thread's `tcgen05.mma` and
`tcgen05.cp`, which is called its pipe. An access is checked against its warp's *view*, a second
clock. Waits put the warp's own loads and stores into the view, `fence::before_thread_sync` moves
the view into the clock that barriers carry, and `fence::after_thread_sync` moves that clock into
the view. So a missing fence breaks the chain just as a missing barrier does.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from ptxsim.barriers import MBarrier
from ptxsim.clocks import AGENT_MASK, EPOCH_SHIFT, EXECUTED, Clock, make_stamp
from ptxsim.lanes import Array
from ptxsim.machine import Cluster, Cta, Warp


class Stream:
    """It has two agents. The second is never stamped on memory and carries a weaker fact: that
    loads or stores were waited for, or that a pipe's work was issued before a fence."""

    def __init__(self, warp: Warp, name: str) -> None:
        self.agent, _ = (warp.cluster.agents.add(f"{name} of {warp.name}") for _ in range(2))
        self.epoch = 0
        warp.cluster.unit(_streams)[self.agent] = self


def _streams(cluster: Cluster) -> dict[int, Stream]:
    return {}


class Pipe(Stream):
    """Each operation is an epoch."""

    def __init__(self, warp: Warp) -> None:
        super().__init__(warp, "the tensor core work")
        self.accumulators: dict[int, Hashable] = {}  # epoch of an MMA -> its address, shape, kind
        # For each CTA, the commits that have yet to arrive there. They do so in order.
        self.commits: dict[Cta, list[tuple[MBarrier, Callable[[], None]]]] = {}


class Access(NamedTuple):
    warp: Warp
    view: Clock
    stamp: int
    pipe: Pipe | None = None
    accumulator: Hashable = None  # set while an MMA accesses its accumulator

    def first_unordered(self, stamps: Array, are_writes: bool) -> int | None:
        """One of some earlier accesses that this one may overtake."""
        unknown = stamps[stamps > self.view.latest(stamps & AGENT_MASK, EXECUTED)]
        late = (s for s in sorted(set(unknown.tolist())) if not self._is_behind(s, are_writes))
        return next(late, None)

    def _is_behind(self, stamp: int, is_write: bool) -> bool:
        """Pipes keep their order, but an MMA's result is ready only for another just like it.

        The manual does not promise that a copy stays behind an MMA that reads its target. Triton
        relies on that to refill one buffer of scales, so it is accepted."""
        stream = self.warp.cluster.unit(_streams)[stamp & AGENT_MASK]
        if self.pipe is None or not isinstance(stream, Pipe):
            return False
        if stream is not self.pipe and not self.view.knows(stamp + 1):
            return False
        earlier = stream.accumulators.get(stamp >> EPOCH_SHIFT)
        return not is_write or earlier in (None, self.accumulator)

    def explain(self, stamp: int, is_write: bool) -> str:
        cluster, clock = self.warp.cluster, self.warp.clock
        verb, other = "written" if is_write else "read", cluster.agents.describe(stamp)
        if clock.knows(stamp):
            missing = "no tcgen05.fence::after_thread_sync follows the barrier"
        elif isinstance(cluster.unit(_streams)[stamp & AGENT_MASK], Pipe):
            missing = "no tcgen05.commit of that has been waited for"
        elif clock.knows(stamp + 1):
            missing = "no tcgen05.fence::before_thread_sync lies between its wait and the barrier"
        else:
            missing = f"a tcgen05.wait::{'st' if is_write else 'ld'} or a barrier is missing"
        return f"may still be being {verb} by {other}: {missing}"


class Issuer:
    """One warp's streams and view."""

    def __init__(self, warp: Warp) -> None:
        self.warp = warp
        self.view = Clock() if warp.grid.tcgen05_fences else warp.clock
        self._transfers = {name: Stream(warp, f"a tcgen05.{name}") for name in ("ld", "st")}
        self._pipes: dict[int, Pipe] = {}

    def transfer(self, name: str) -> Access:
        stream = self._transfers[name]
        return Access(
            self.warp, self.view, make_stamp(stream.agent, stream.epoch + 1, self.warp.step)
        )

    def wait(self, name: str) -> None:
        stream = self._transfers[name]
        stream.epoch += 1
        self.view.learn(make_stamp(stream.agent, stream.epoch))
        self.warp.clock.learn(make_stamp(stream.agent + 1, stream.epoch))

    def pipe(self, lane: int) -> Pipe:
        if lane not in self._pipes:
            self._pipes[lane] = Pipe(self.warp)
        return self._pipes[lane]

    def issue(self, lane: int, accumulator: Hashable = None) -> Access:
        pipe = self.pipe(lane)
        pipe.epoch += 1
        if accumulator is not None:
            pipe.accumulators[pipe.epoch] = accumulator
        if not self.warp.grid.tcgen05_fences:
            self.fence_before_sync()
        return Access(
            self.warp, self.view, make_stamp(pipe.agent, pipe.epoch, self.warp.step), pipe
        )

    def release(self) -> Access:
        """Freeing is synchronous, so it needs no fence after the barrier."""
        view = self.view.copy()
        view.join(self.warp.clock)
        return Access(self.warp, view, 0)

    def fence_before_sync(self) -> None:
        self.warp.clock.join(self.view)
        for pipe in self._pipes.values():
            self.warp.clock.learn(make_stamp(pipe.agent + 1, pipe.epoch))

    def fence_after_sync(self) -> None:
        self.view.join(self.warp.clock)

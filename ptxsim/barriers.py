"""The three kinds of barrier, as state machines that pass clocks along."""

from collections.abc import Callable
from random import Random

from ptxsim.clocks import STEP_SHIFT, Agents, Clock, make_stamp
from ptxsim.faults import BarrierMisuse
from ptxsim.lanes import WARP_SIZE

_COUNT_LIMIT = 1 << 20  # an mbarrier's fields have 20 bits


class Barrier:
    def __init__(self, name: str) -> None:
        self.name = name
        self.phase = 0  # the number of phases completed
        self.gathered = Clock()  # what all arrivals so far knew
        self.completed = Clock()  # what they knew when the last phase ended
        self.sleepers: list[Callable[[], None]] = []

    def complete_phase(self) -> None:
        self.phase += 1
        self.completed = self.gathered.copy()
        sleepers, self.sleepers = self.sleepers, []
        for wake in sleepers:
            wake()

    def __str__(self) -> str:
        return self.name


class NamedBarrier(Barrier):
    """One of a CTA's 16 `bar.sync` barriers. It counts whole warps."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.arrived: set[int] = set()
        self.threads: int | None = None  # None: every warp that has not exited
        self.votes: list[bool] = []
        self.result: list[bool] = []

    def arrive(self, warp: int, threads: int | None, clock: Clock, live_warps: int) -> None:
        if threads is not None and (threads <= 0 or threads % WARP_SIZE):
            raise BarrierMisuse(f"{self.name} is given {threads} threads: not whole warps")
        if warp in self.arrived:
            raise BarrierMisuse(f"second arrival of one warp on {self}")
        everyone = live_warps * WARP_SIZE
        if self.arrived and (threads or everyone) != (self.threads or everyone):
            raise BarrierMisuse(f"arrival that expects {threads or 'all'} threads on {self}")
        self.arrived.add(warp)
        self.threads = threads
        self.gathered.join(clock)
        self.settle(live_warps)

    def settle(self, live_warps: int) -> None:
        if self.arrived and len(self.arrived) >= (self.threads or live_warps * 32) // WARP_SIZE:
            self.arrived, self.result, self.votes = set(), self.votes, []
            self.complete_phase()
            self.gathered = Clock()  # the next phase may have other members

    def __str__(self) -> str:
        return (
            f"{self.name} (expects {self.threads or 'all'} threads; "
            f"warps {sorted(self.arrived)} have arrived)"
        )


class ClusterBarrier(Barrier):
    """It counts threads, and those that have exited count as arrived."""

    def __init__(self, threads: int) -> None:
        super().__init__("the cluster barrier")
        self.live = self.missing = threads

    def arrive(self, threads: int, clock: Clock, exiting: int = 0) -> None:
        self.gathered.join(clock)
        self.missing -= threads
        self.live -= exiting
        if self.missing == 0:
            self.missing = self.live
            self.complete_phase()

    def __str__(self) -> str:
        return f"{self.name} (phase {self.phase}, {self.missing} threads missing)"


class MBarrier(Barrier):
    """It is also the agent of the copies that complete on it, with an epoch for each phase."""

    def __init__(self, name: str, agent: int, count: int, initialised: int) -> None:
        super().__init__(name)
        if not 0 < count < _COUNT_LIMIT:
            raise BarrierMisuse(f"{name} is initialised with a count of {count}")
        self.agent, self.initialised = agent, initialised
        self.generic_agent = 0  # of the cp.async copies, once there is one
        self.count = self.pending = count
        self.pending_bytes = 0
        self.arrivals: list[int] = []  # the stamps of the warps that have arrived in this phase
        self._previous_arrivals: list[int] = []
        # Asynchronous work that will signal this barrier. It is held back as long as possible.
        self.in_flight: list[Callable[[], None]] = []
        self.copies_in_flight = self.commits_in_flight = 0

    def stamp(self, step: int) -> int:
        """The stamp for data that lands now."""
        return make_stamp(self.agent, self.phase + 1) | step << STEP_SHIFT

    def check_arrival(self, clock: Clock, agents: Agents) -> None:
        """An arrival must follow all those of the previous phase, or it could take one's place."""
        if clock.knows(make_stamp(self.agent, self.phase)):
            return
        for stamp in self._previous_arrivals:
            if not clock.knows(stamp):
                raise BarrierMisuse(
                    f"an arrival on {self.name} could count towards the previous phase, ahead of "
                    f"{agents.describe(stamp)}"
                )

    def update(self, arrivals: int = 0, nbytes: int = 0) -> None:
        if arrivals > self.pending:
            raise BarrierMisuse(f"{arrivals} arrivals on {self}")
        self.pending -= arrivals
        self.pending_bytes += nbytes
        if abs(self.pending_bytes) >= _COUNT_LIMIT:
            raise BarrierMisuse(f"the byte count overflows on {self}")
        if self.pending == 0 and self.pending_bytes == 0:
            self.pending = self.count
            self._previous_arrivals, self.arrivals = self.arrivals, []
            self.gathered.learn(self.stamp(0))
            self.complete_phase()

    def land(self, random: Random) -> None:
        """Lands work in any order, and no more of it than ends the phase."""
        phase = self.phase
        while self.in_flight and self.phase == phase:
            self.in_flight.pop(random.randrange(len(self.in_flight)))()

    def __str__(self) -> str:
        return (
            f"{self.name} (phase {self.phase}, {self.pending} of {self.count} arrivals "
            f"and {self.pending_bytes} bytes pending)"
        )

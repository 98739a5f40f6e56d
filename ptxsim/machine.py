"""The state of a running cluster: its CTAs, their warps, and the paths of diverged lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Self, TypeVar

import numpy as np

from ptxsim.barriers import Barrier, ClusterBarrier, MBarrier, NamedBarrier
from ptxsim.clocks import EXECUTED, STEP_SHIFT, VISIBLE, Agents, Clock, make_stamp
from ptxsim.faults import BarrierMisuse, OutOfBounds
from ptxsim.lanes import LANE, POISON, WARP_SIZE, Array, Registers, as_indices, broadcast
from ptxsim.memory import Memory
from ptxsim.shared import OFFSET_MASK, RANK_SHIFT, SharedMemory
from ptxsim.symbols import SHARED_START, Symbols

Dim3 = tuple[int, int, int]
_Unit = TypeVar("_Unit")


def unflatten(index: Any, shape: Dim3) -> tuple[Any, Any, Any]:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


class _HasUnits:
    @cached_property
    def _units(self) -> dict[object, Any]:
        return {}

    def unit(self, kind: Callable[[Self], _Unit]) -> _Unit:
        """The state that a family of instructions keeps here, made on first use."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        unit: _Unit = self._units[kind]
        return unit


@dataclass
class Grid(_HasUnits):
    """What all the clusters of one launch share."""

    symbols: Symbols
    step_names: list[str]
    cell_bytes: int
    parameters: Array
    memory: Memory
    shape: Dim3
    cta_shape: Dim3
    cluster_shape: Dim3
    shared_bytes: int
    dependent: bool
    tcgen05_fences: bool
    cp_async_fences: bool
    on_sleep: Callable[[], None]
    has_waited: bool = False
    parameter_loads: dict[int, list[Array]] = field(default_factory=dict)  # by step

    @cached_property
    def clusters(self) -> Dim3:
        x, y, z = (n // c for n, c in zip(self.shape, self.cluster_shape, strict=True))
        return x, y, z


class Cluster(_HasUnits):
    def __init__(self, grid: Grid, index: int) -> None:
        self.grid = grid
        self.position = unflatten(index, grid.clusters)
        self.agents = Agents(grid.step_names)
        # A warp that knows this stamp has executed griddepcontrol.wait, or follows one that has.
        self.previous_kernel = make_stamp(self.agents.add("the previous kernel"), 1)
        self.barrier = ClusterBarrier(prod(grid.cluster_shape) * prod(grid.cta_shape))
        self.ready: list[Warp] = []
        self.at_end: list[Callable[[], None]] = []  # stores that nobody waited for
        self.ctas = [Cta(self, rank) for rank in range(prod(grid.cluster_shape))]

    def cta_at(self, address: int) -> "Cta":
        """The CTA whose shared memory an address of the cluster's window points to."""
        rank = address >> RANK_SHIFT
        if not 0 <= rank < len(self.ctas):
            raise OutOfBounds(
                f"shared address {address:#x} is in rank {rank} of a cluster of {len(self.ctas)}"
            )
        cta = self.ctas[rank]
        if not cta.live_warps:
            raise OutOfBounds(f"access to the shared memory of {cta.name}, which has exited")
        return cta

    def ctas_in(self, mask: int) -> list["Cta"]:
        """The CTAs that a multicast goes to."""
        return [self.cta_at(rank << RANK_SHIFT) for rank in as_indices(mask).tolist()]


class Cta(_HasUnits):
    def __init__(self, cluster: Cluster, rank: int) -> None:
        grid = cluster.grid
        self.cluster, self.rank = cluster, rank
        inner = unflatten(rank, grid.cluster_shape)
        position = [
            outer * size + offset
            for outer, size, offset in zip(cluster.position, grid.cluster_shape, inner, strict=True)
        ]
        self.name = f"CTA {position[0] if prod(grid.shape[1:]) == 1 else tuple(position)}"
        end = grid.symbols.dynamic_start + grid.shared_bytes
        self.shared = SharedMemory(self.name, end, grid.cell_bytes, cluster.agents)
        self.mbarriers: dict[int, MBarrier] = {}
        self.named_barriers: dict[int, NamedBarrier] = {}
        self.exit_clock = Clock()
        self.at_exit: list[Callable[[], None]] = []

        facts = {
            "%cluster_ctarank": rank,
            "%cluster_nctarank": prod(grid.cluster_shape),
            "%dynamic_smem_size": grid.shared_bytes,
        }
        for name, values in (
            ("ntid", grid.cta_shape),
            ("ctaid", position),
            ("nctaid", grid.shape),
            ("clusterid", cluster.position),
            ("nclusterid", grid.clusters),
            ("cluster_ctaid", inner),
            ("cluster_nctaid", grid.cluster_shape),
        ):
            facts |= {f"%{name}.{axis}": value for axis, value in zip("xyz", values, strict=True)}
        registers = grid.symbols.initial.copy()
        for name, slot in grid.symbols.special.items():
            if name in facts:
                registers[slot] = broadcast(facts[name], 32)
        for slot in grid.symbols.shared_addresses:
            registers[slot] = registers[slot] + (rank << RANK_SHIFT)

        self.live_warps = -(-prod(grid.cta_shape) // WARP_SIZE)
        self.warps = [Warp(self, index, registers.copy()) for index in range(self.live_warps)]

    def mbarrier(self, address: int, clock: Clock) -> MBarrier:
        offset = address & OFFSET_MASK
        barrier = self.mbarriers.get(offset)
        if barrier is None:
            raise BarrierMisuse(f"{self.mbarrier_name(offset)} is not initialised")
        if not clock.knows(barrier.initialised):
            raise BarrierMisuse(
                f"{barrier.name} may not yet have been initialised by "
                f"{self.cluster.agents.describe(barrier.initialised)}"
            )
        return barrier

    def mbarrier_name(self, offset: int) -> str:
        return f"the mbarrier at shared byte {offset - SHARED_START} of {self.name}"


@dataclass(slots=True, eq=False)
class Path:
    """Lanes of one warp that are at the same step."""

    step: int
    lanes: int
    asleep_on: Sequence[Barrier] = ()
    parked: bool = False  # until the other members of its instruction get there


class Warp(_HasUnits):
    def __init__(self, cta: Cta, index: int, registers: Registers) -> None:
        self.cta, self.index, self.registers = cta, index, registers
        self.cluster, self.grid = cta.cluster, cta.cluster.grid
        self.name = f"warp {index} of {cta.name}"

        threads = prod(self.grid.cta_shape) - index * WARP_SIZE
        self.live = (1 << min(threads, WARP_SIZE)) - 1
        self.path = Path(0, self.live)  # the one that is executing
        self.paths = [self.path]
        self.step = 0  # the one that is executing; `path.step` is already the next
        self.steps_taken = 0
        self.is_ready = False
        self.make_ready()

        self.agent, self.epoch = self.cluster.agents.add(self.name), 0
        self.clock = Clock()
        self.tick()
        self.released = Clock()  # the clock at the last release fence
        if not self.grid.dependent:
            self.clock.learn(self.cluster.previous_kernel)

        self.failed_polls: dict[tuple[int, MBarrier], int] = {}  # (step, barrier) -> its phase
        self.cluster_arrivals: dict[int, int] = {}  # phase -> lanes that have yet to wait for it
        # Registers that an asynchronous MMA owns -> (its commit group, whether it writes them).
        self.owned: dict[int, tuple[int, bool]] = {}

        for name, slot in self.grid.symbols.special.items():
            if name.startswith("%tid"):
                thread = unflatten(LANE + index * WARP_SIZE, self.grid.cta_shape)
                registers[slot] = thread["xyz".index(name[-1])]
            elif name == "%warpid":
                registers[slot] = broadcast(index, 32)
            elif name in _LANE_FACTS:
                registers[slot] = _LANE_FACTS[name]

    @cached_property
    def local(self) -> Array:
        size = self.grid.symbols.local_bytes
        return np.full((WARP_SIZE, size + -size % 16), POISON, np.uint8)

    # Ordering

    def tick(self) -> None:
        """Starts an epoch. It follows every hand-over of the clock, which must not cover what the
        warp does afterwards."""
        self.epoch += 1
        self._stamp = make_stamp(self.agent, self.epoch)
        self.clock.learn(self._stamp, through=VISIBLE)

    def stamp(self) -> int:
        return self._stamp | self.step << STEP_SHIFT

    def publish(self, release: bool) -> Clock:
        """What an arrival tells others. A relaxed one shows only the writes already fenced."""
        if release:
            clock = self.clock.copy()
        else:
            clock = self.clock.copy(through=EXECUTED)
            clock.join(self.released)
        self.tick()
        return clock

    @property
    def early(self) -> bool:
        """Whether the kernel before this one may still be running."""
        return not self.clock.knows(self.cluster.previous_kernel)

    # Control

    def make_ready(self) -> None:
        if not self.is_ready:
            self.is_ready = True
            self.cluster.ready.append(self)

    def split(self, lanes: int) -> Path:
        """Gives some lanes of the executing path a path of their own."""
        if lanes == self.path.lanes:
            return self.path
        self.path.lanes &= ~lanes
        self.paths.append(Path(self.path.step, lanes))
        return self.paths[-1]

    def sleep(
        self, lanes: int, barriers: Sequence[Barrier], then: Callable[[], None] | None = None
    ) -> None:
        """Stops some lanes until one of the barriers completes a phase. They call `then` at that
        moment and go on, or without it execute the instruction again."""
        path = self.split(lanes)
        path.step, path.asleep_on = self.step, barriers

        def wake() -> None:
            if path.asleep_on is barriers:
                path.asleep_on = ()
                if then:
                    path.step += 1
                    then()
                self.make_ready()

        for barrier in barriers:
            barrier.sleepers.append(wake)

    def exit(self, lanes: int) -> None:
        self.paths.remove(self.split(lanes))
        self.live &= ~lanes
        for path in self.paths:
            path.parked = False  # they may have been waiting for these lanes
        barrier, cta = self.cluster.barrier, self.cta
        absent = lanes & ~self.cluster_arrivals.get(barrier.phase, 0)
        barrier.arrive(absent.bit_count(), self.publish(release=False), lanes.bit_count())
        if self.live:
            return
        cta.live_warps -= 1
        cta.exit_clock.join(self.clock)
        for named in cta.named_barriers.values():
            named.settle(cta.live_warps)
        if not cta.live_warps:
            cta.shared.check_release(cta.exit_clock)
            for mbarrier in cta.mbarriers.values():
                if mbarrier.copies_in_flight:
                    raise OutOfBounds(f"{cta.name} exits with a copy in flight to {mbarrier}")
                if mbarrier.commits_in_flight:
                    raise OutOfBounds(f"{cta.name} exits with a commit in flight to {mbarrier}")
            for check in cta.at_exit:
                check()


_OWN_BIT = np.uint32(1) << LANE
_LANE_FACTS: dict[str, Array] = {
    "%laneid": LANE,
    "%lanemask_eq": _OWN_BIT,
    "%lanemask_lt": _OWN_BIT - 1,
    "%lanemask_le": _OWN_BIT - 1 | _OWN_BIT,
    "%lanemask_gt": ~(_OWN_BIT - 1 | _OWN_BIT),
    "%lanemask_ge": ~(_OWN_BIT - 1),
}

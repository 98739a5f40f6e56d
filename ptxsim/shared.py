"""One CTA's shared memory, with a record of who last wrote and read each piece of it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ptxsim.clocks import (
    AGENT_MASK,
    EPOCH_SHIFT,
    EXECUTED,
    FENCED,
    NEVER,
    STEP_MASK,
    VISIBLE,
    Agents,
    Clock,
)
from ptxsim.faults import OutOfBounds, Race
from ptxsim.lanes import POISON, Array
from ptxsim.memory import checked_span
from ptxsim.symbols import SHARED_START

# As on the hardware, a shared address carries the CTA's rank in its cluster above the offset.
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1

# Indices into the records: a slice for a contiguous range, which is much the faster.
Cells = Array | slice


class Footprint(NamedTuple):
    """What some accesses of one width cover."""

    start: int
    end: int
    rows: Array  # of the memory, cut into rows of that width
    cells: Array  # a row for each access


@lru_cache(maxsize=8192)  # every CTA, and every pass over the stages, repeats the same addresses
def _footprint(packed_offsets: bytes, width: int, cell_bytes: int) -> Footprint:
    offsets = np.frombuffer(packed_offsets, np.int64)
    cells = (offsets // cell_bytes)[:, None] + np.arange(max(1, width // cell_bytes))
    return Footprint(*checked_span(offsets, width), offsets // width, cells)


class SharedMemory:
    """Records are kept by cell. A cell is as wide as the kernel's narrowest store, so every write
    covers whole cells and neighbours are never mistaken for a conflict."""

    def __init__(self, owner: str, end: int, cell_bytes: int, agents: Agents) -> None:
        self.owner, self.end = owner, end
        self.data = np.full(end + -end % 16, POISON, np.uint8)
        self._cell_bytes, self._agents = cell_bytes, agents
        self._writes = np.zeros(len(self.data) // cell_bytes, np.int64)
        self._reads = np.zeros((4, len(self._writes)), np.int64)  # a row for each reader
        self._row_of: dict[int, int] = {}
        self._readers = np.zeros(0, np.int64)
        self._last_access: dict[int, int] = {}
        self._updates: dict[int, Array] = {}  # each agent's last atomic on each cell

    def check_bounds(self, start: int, end: int) -> None:
        if start < SHARED_START or end > self.end:
            raise OutOfBounds(
                f"access to bytes {start - SHARED_START} to {end - SHARED_START} of the shared "
                f"memory of {self.owner}, which has {self.end - SHARED_START}"
            )

    def locate(self, offsets: Array, width: int) -> Footprint:
        """Checks accesses of `width` bytes for alignment and bounds."""
        footprint = _footprint(offsets.tobytes(), width, self._cell_bytes)
        self.check_bounds(footprint.start, footprint.end)
        return footprint

    def cell_range(self, start: int, end: int) -> slice:
        return slice(start // self._cell_bytes, -(-end // self._cell_bytes))

    def rows(self, width: int) -> Array:
        return self.data.reshape(-1, width)

    def read(self, cells: Cells, clock: Clock, stamp: int, row: int = VISIBLE) -> None:
        """Checks and records a read. The asynchronous proxy passes `row=FENCED`."""
        self._check_writes("read", cells, clock, row)
        agent = stamp & AGENT_MASK
        if agent not in self._row_of:
            self._add_reader(agent)
        self._reads[self._row_of[agent]][cells] = stamp
        self._last_access[agent] = stamp

    def update(self, cells: Cells, clock: Clock, stamp: int) -> None:
        """Checks and records an atomic. Atomics do not race with each other, so to a write one
        looks like a read. A plain read looks for them with `check_updates`."""
        self.read(cells, clock, stamp)
        agent = stamp & AGENT_MASK
        if agent not in self._updates:
            self._updates[agent] = np.zeros_like(self._writes)
        self._updates[agent][cells] = stamp

    def check_updates(self, cells: Cells, clock: Clock) -> None:
        for stamps in self._updates.values():
            if (index := clock.first_unknown(stamps[cells], VISIBLE)) is not None:
                raise Race(
                    f"read of {self._place(cells, index)}, which may still be being updated by "
                    f"{self._agents.describe(stamps[cells].item(index))}"
                )

    def write(self, cells: Cells, clock: Clock, stamp: int) -> None:
        """Checks and records a write."""
        self._check_writes("write", cells, clock, EXECUTED)
        if readers := len(self._readers):
            reads = self._reads[:readers, cells].reshape(readers, -1)
            unordered = reads > clock.latest(self._readers, EXECUTED)[:, None]
            if (index := unordered.tobytes().find(1)) >= 0:
                raise Race(
                    f"write to {self._place(cells, index % reads.shape[1])}, which may still be "
                    f"being read by {self._agents.describe(reads.item(index))}"
                )
        self._writes[cells] = stamp
        if stamp >> EPOCH_SHIFT < NEVER:
            self._last_access[stamp & AGENT_MASK] = stamp

    def store(self, footprint: Footprint, data: Array, clock: Clock, stamp: int) -> None:
        """A plain store. Warps that store the same value with one instruction need no order."""
        rows, cells = self.rows(data.shape[1]), footprint.cells
        try:
            self.write(cells, clock, stamp)
        except Race:
            same_step = ((self._writes[cells] ^ stamp) & STEP_MASK == 0).all(axis=1)
            repeats = same_step & (rows[footprint.rows] == data).all(axis=1)
            if not repeats.any():
                raise
            self._writes[cells[repeats]] = 0
            self.write(cells, clock, stamp)
        rows[footprint.rows] = data

    def restamp(self, cells: Cells, stamp: int) -> None:
        """Ends a write that was stamped NEVER when it began."""
        self._writes[cells] = stamp

    def check_release(self, clock: Clock) -> None:
        """The CTA exits knowing `clock`, and its memory goes to another."""
        for stamp in self._last_access.values():
            if not clock.knows(stamp):
                raise OutOfBounds(
                    f"{self.owner} may have exited before its shared memory is accessed by "
                    f"{self._agents.describe(stamp)}"
                )

    def _add_reader(self, agent: int) -> None:
        row = self._row_of[agent] = len(self._readers)
        self._readers = np.append(self._readers, agent)
        if row == len(self._reads):
            grown = np.zeros((2 * row, len(self._writes)), np.int64)
            grown[:row] = self._reads
            self._reads = grown

    def _check_writes(self, access: str, cells: Cells, clock: Clock, row: int) -> None:
        writes = self._writes[cells] if isinstance(cells, slice) else self._writes.take(cells)
        if (index := clock.first_unknown(writes, row)) is None:
            return
        stamp = writes.item(index)
        if stamp >> EPOCH_SHIFT == NEVER:
            problem = "is still in use by"
        elif row == FENCED and clock.knows(stamp, VISIBLE):
            problem = "has had no fence.proxy.async since the write by"
        elif clock.knows(stamp):
            problem = "has not been released since the write by"
        else:
            problem = "may still be being written by"
        raise Race(
            f"{access} of {self._place(cells, index)}, which {problem} "
            f"{self._agents.describe(stamp)}"
        )

    def _place(self, cells: Cells, index: int) -> str:
        cell = cells.start + index if isinstance(cells, slice) else cells.item(index)
        return f"shared byte {cell * self._cell_bytes - SHARED_START} of {self.owner}"

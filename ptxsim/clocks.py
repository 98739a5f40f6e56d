"""Vector clocks: what each warp can know to have happened.

An agent is anything that accesses shared memory: a warp, or an asynchronous unit working for it.
An agent's life is cut into numbered epochs, and each access is stamped

    bits 63..36 epoch | 35..16 step of the kernel | 15..0 agent

A clock holds, for each agent, the greatest stamp that it has heard of, so one comparison tells
whether an access is in its past. Synchronisation hands clocks from warp to warp. The verdict thus
depends on the synchronisation that a kernel performs and not on the luck of one interleaving.
"""

import numpy as np

from ptxsim.lanes import Array

STEP_SHIFT = 16
EPOCH_SHIFT = 36
AGENT_MASK = (1 << STEP_SHIFT) - 1
_WHOLE_EPOCH = (1 << EPOCH_SHIFT) - 1
STEP_MASK = _WHOLE_EPOCH - AGENT_MASK

# An epoch that no clock reaches. It marks bytes that nobody may touch for now.
NEVER = 1 << 26

# The rows of a clock, each a stronger statement about an access than the one before.
EXECUTED = 0  # it is over, so its bytes may be overwritten
VISIBLE = 1  # it has been released and acquired, so its bytes may be read
FENCED = 2  # it has also passed a proxy fence, so TMA and wgmma may read them


def make_stamp(agent: int, epoch: int, step: int = 0) -> int:
    return epoch << EPOCH_SHIFT | step << STEP_SHIFT | agent


def step_of(stamp: int) -> int:
    return (stamp & STEP_MASK) >> STEP_SHIFT


class Clock:
    __slots__ = ("table",)

    def __init__(self, table: Array | None = None) -> None:
        # The last column stays zero, and stands for all agents that lie beyond the table.
        self.table = np.zeros((3, 32), np.int64) if table is None else table

    def _widen(self, columns: int) -> None:
        table = np.zeros((3, columns), np.int64)
        table[:, : self.table.shape[1]] = self.table
        self.table = table

    def copy(self, through: int = FENCED) -> "Clock":
        """A copy that keeps the rows up to `through`."""
        table = self.table.copy()
        table[through + 1 :] = 0
        return Clock(table)

    def join(self, other: "Clock") -> None:
        columns = other.table.shape[1]
        if columns > self.table.shape[1]:
            self._widen(columns)
        part = self.table[:, :columns]
        np.maximum(part, other.table, out=part)

    def learn(self, stamp: int, through: int = FENCED) -> None:
        """Takes in the whole epoch of a stamp, in the rows up to `through`."""
        agent, latest = stamp & AGENT_MASK, stamp | _WHOLE_EPOCH
        if agent + 1 >= self.table.shape[1]:
            self._widen(agent + 32 - (agent + 1) % 32 + 1)
        for row in range(through + 1):
            if self.table.item(row, agent) < latest:
                self.table[row, agent] = latest

    def knows(self, stamp: int, row: int = EXECUTED) -> bool:
        agent = stamp & AGENT_MASK
        return agent < self.table.shape[1] and stamp <= self.table.item(row, agent)

    def latest(self, agents: Array, row: int) -> Array:
        stamps: Array = self.table[row].take(agents, mode="clip")
        return stamps

    def first_unknown(self, stamps: Array, row: int) -> int | None:
        """The flat index of the first of `stamps` that is not in this clock's past."""
        unknown = stamps > self.latest(stamps & AGENT_MASK, row)
        index = unknown.tobytes().find(1)
        return index if index >= 0 else None

    def fence_proxy(self) -> None:
        self.table[FENCED] = self.table[VISIBLE]


class Agents:
    """Numbers the agents of one cluster, and words their accesses for a report."""

    def __init__(self, steps: list[str]) -> None:
        self._names = ["nobody"]  # stamp 0, on bytes never accessed, is in every clock's past
        self._steps = steps

    def add(self, name: str) -> int:
        self._names.append(name)
        return len(self._names) - 1

    def describe(self, stamp: int) -> str:
        return f"{self._names[stamp & AGENT_MASK]} ({self._steps[step_of(stamp)]})"

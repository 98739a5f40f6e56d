"""Races in global memory: who wrote what with a plain `st`, and who has been told.

Within a cluster, clocks decide. Between clusters, knowledge travels only through a *flag*: a
location that is accessed atomically, or with `.volatile`, `.relaxed`, `.acquire` or `.release`.
Writing a flag leaves the writer's released clock there, and reading it takes all that were left.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ptxsim.clocks import VISIBLE, Agents, Clock, make_stamp
from ptxsim.faults import Race
from ptxsim.lanes import Array
from ptxsim.machine import Grid, Warp

_LINE_BYTES = 16  # no aligned access crosses a line


class _Write(NamedTuple):
    agents: Agents  # of the cluster that the stamp belongs to
    stamp: int


class _Release(NamedTuple):
    agents: Agents
    clock: Clock


@dataclass
class _History:
    grid: Grid
    lines: dict[int, list[tuple[int, _Write]]] = field(default_factory=dict)  # with masks of bytes
    flags: dict[int, list[_Release]] = field(default_factory=dict)
    # A clock has no columns for other clusters, so a stamp stands for each acquisition.
    acquired: dict[Agents, dict[int, list[_Release]]] = field(default_factory=dict)


class _Pending:
    """What a warp's fences at the GPU's scope act on."""

    def __init__(self, warp: Warp) -> None:
        self.outgoing: list[_Release] = []  # for its next write to a flag
        self.incoming: list[_Release] = []  # from the flags that it has read


def _known_releases(warp: Warp) -> Iterator[_Release]:
    yield _Release(warp.cluster.agents, warp.clock)
    for stamp, releases in warp.grid.unit(_History).acquired.get(warp.cluster.agents, {}).items():
        if warp.clock.knows(stamp, VISIBLE):
            yield from releases


def _conflicts(warp: Warp, addresses: Array, width: int) -> Iterator[tuple[int, _Write]]:
    """The accesses that touch a write which is not in the warp's past, with that write."""
    lines = warp.grid.unit(_History).lines
    if not lines or lines.keys().isdisjoint((addresses // _LINE_BYTES).tolist()):
        return
    known = list(_known_releases(warp))
    for index, address in enumerate(addresses.tolist()):
        line, start = divmod(address, _LINE_BYTES)
        for mask, write in lines.get(line, ()):
            if mask >> start & (1 << width) - 1 and not any(
                agents is write.agents and clock.knows(write.stamp, VISIBLE)
                for agents, clock in known
            ):
                yield index, write


def _race(warp: Warp, access: str, address: int, write: _Write) -> Race:
    return Race(
        f"{access} at {warp.grid.memory.describe(address)}, and nothing orders it after the write "
        f"by {write.agents.describe(write.stamp)}"
    )


def check_read(warp: Warp, addresses: Array, width: int) -> None:
    for index, write in _conflicts(warp, addresses, width):
        raise _race(warp, "read", addresses.item(index), write)


def record_write(warp: Warp, addresses: Array, data: Array) -> None:
    """Comes before the bytes are stored. Writers that agree on the value need no order."""
    width, history = data.shape[1], warp.grid.unit(_History)
    for index, write in _conflicts(warp, addresses, width):
        if (warp.grid.memory.load(addresses[index, None], width, False) != data[index]).any():
            raise _race(warp, "write", addresses.item(index), write)
    write = _Write(warp.cluster.agents, warp.stamp())
    for address in addresses.tolist():
        line, start = divmod(address, _LINE_BYTES)
        mask = (1 << width) - 1 << start
        kept = [(old & ~mask, by) for old, by in history.lines.get(line, ()) if old & ~mask]
        history.lines[line] = [*kept, (mask, write)]


def _release(warp: Warp) -> list[_Release]:
    own, *foreign = _known_releases(warp)
    return [own._replace(clock=warp.publish(release=True)), *dict.fromkeys(foreign)]


def _acquire(warp: Warp, releases: list[_Release]) -> None:
    agents = warp.cluster.agents
    for release in releases:
        if release.agents is agents:
            warp.clock.join(release.clock)
    if foreign := [release for release in dict.fromkeys(releases) if release.agents is not agents]:
        stamp = make_stamp(agents.add("another cluster"), 1)
        warp.grid.unit(_History).acquired.setdefault(agents, {})[stamp] = foreign
        warp.clock.learn(stamp)


def fence(warp: Warp, acquires: bool, releases: bool) -> None:
    """A fence at the scope of the GPU."""
    pending = warp.unit(_Pending)
    if acquires:
        _acquire(warp, pending.incoming)
        pending.incoming = []
    if releases:
        pending.outgoing = _release(warp)


def read_flags(warp: Warp, addresses: Array, acquires: bool) -> None:
    flags = warp.grid.unit(_History).flags
    found = [release for at in set(addresses.tolist()) for release in flags.get(at, ())]
    if acquires:
        _acquire(warp, found)
    else:
        warp.unit(_Pending).incoming += found


def write_flags(warp: Warp, addresses: Array, releases: bool) -> None:
    flags = warp.grid.unit(_History).flags
    left = _release(warp) if releases else warp.unit(_Pending).outgoing
    for at in set(addresses.tolist()):
        flags[at] = list(dict.fromkeys([*flags.get(at, ()), *left]))

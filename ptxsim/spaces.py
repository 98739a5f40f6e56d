"""Loads and stores by state space. Data travels as bytes, one row for each active lane.

Only a *plain* access is checked for races in global memory, and for races with atomics in shared
memory. The others are meant to meet.
"""

import numpy as np

from ptxsim import global_order
from ptxsim.faults import OutOfBounds
from ptxsim.lanes import Array, as_indices
from ptxsim.machine import Cta, Warp
from ptxsim.memory import checked_span
from ptxsim.shared import RANK_SHIFT, Footprint

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")

# A generic address is a host address, or has one of these windows above a host address's bits.
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "shared::cluster": 1, "local": 2, "param": 3}
_SPACE_OF_WINDOW = {window: space for space, window in WINDOWS.items()}
_WITHIN_WINDOW = (1 << WINDOW_SHIFT) - 1


def from_generic(address: int) -> tuple[str, int]:
    space = _SPACE_OF_WINDOW.get(address >> WINDOW_SHIFT)
    return (space, address & _WITHIN_WINDOW) if space else ("global", address)


def shared_cta(warp: Warp, space: str | None, address: int) -> Cta:
    """The CTA that a shared address points to, which only shared::cluster lets be another."""
    if space is None:
        space, address = from_generic(address)
        if space not in SHARED_SPACES:
            raise OutOfBounds(f"the generic address {address:#x} is not in shared memory")
    if address >> RANK_SHIFT == warp.cta.rank:
        return warp.cta
    if space != "shared::cluster":
        raise OutOfBounds(f"shared address {address:#x} is outside the CTA's own memory")
    return warp.cluster.cta_at(address)


def locate_shared(warp: Warp, space: str, addresses: Array, width: int) -> tuple[Cta, Footprint]:
    """Resolves accesses that all go to one CTA."""
    cta = shared_cta(warp, space, addresses.item(0))
    offsets = addresses - (cta.rank << RANK_SHIFT) if cta.rank else addresses
    return cta, cta.shared.locate(offsets, width)


def _is_mixed(space: str | None, addresses: Array) -> bool:
    """Whether the lanes go to different spaces or CTAs, and must be served one by one."""
    if space is None:
        windows = set((addresses >> WINDOW_SHIFT).tolist())
        return len(windows) > 1
    return space == "shared::cluster" and len(set((addresses >> RANK_SHIFT).tolist())) > 1


def _private(
    warp: Warp, space: str, addresses: Array, lanes: int, width: int
) -> tuple[Array, Array]:
    """Local or parameter memory as flat bytes, and the indices that the lanes access."""
    symbols = warp.grid.symbols
    size = symbols.local_bytes if space == "local" else symbols.parameter_bytes
    start, end = checked_span(addresses, width)
    if start < 0 or end > size:
        raise OutOfBounds(f"access to bytes {start} to {end} of {space} memory, which has {size}")
    indices = addresses[:, None] + np.arange(width)
    if space == "param":
        return warp.grid.parameters, indices
    return warp.local.reshape(-1), indices + as_indices(lanes)[:, None] * warp.local.shape[1]


def load(
    warp: Warp, space: str | None, addresses: Array, lanes: int, width: int, plain: bool = True
) -> Array:
    if _is_mixed(space, addresses):
        each = zip(addresses[:, None], as_indices(lanes).tolist(), strict=True)
        return np.concatenate(
            [load(warp, space, one, 1 << lane, width, plain) for one, lane in each]
        )
    if space is None:
        space, _ = from_generic(addresses.item(0))
        inner = addresses - (WINDOWS[space] << WINDOW_SHIFT)
        return load(warp, space, inner, lanes, width, plain)
    if space in SHARED_SPACES:
        cta, footprint = locate_shared(warp, space, addresses, width)
        cta.shared.read(footprint.cells, warp.clock, warp.stamp())
        if plain:
            cta.shared.check_updates(footprint.cells, warp.clock)
        return cta.shared.rows(width).take(footprint.rows, axis=0)
    if space == "global":
        if plain:
            global_order.check_read(warp, addresses, width)
        return warp.grid.memory.load(addresses, width, warp.early)
    memory, indices = _private(warp, space, addresses, lanes, width)
    return memory.take(indices)


def store(
    warp: Warp, space: str | None, addresses: Array, lanes: int, data: Array, plain: bool = True
) -> None:
    width = data.shape[1]
    if _is_mixed(space, addresses):
        for row, lane in enumerate(as_indices(lanes).tolist()):
            store(warp, space, addresses[row : row + 1], 1 << lane, data[row : row + 1], plain)
    elif space is None:
        space, _ = from_generic(addresses.item(0))
        store(warp, space, addresses - (WINDOWS[space] << WINDOW_SHIFT), lanes, data, plain)
    elif space in SHARED_SPACES:
        cta, footprint = locate_shared(warp, space, addresses, width)
        cta.shared.store(footprint, data, warp.clock, warp.stamp())
    elif space == "global":
        if plain:
            global_order.record_write(warp, addresses, data)
        warp.grid.memory.store(addresses, data, warp.early)
    elif space == "local":
        memory, indices = _private(warp, space, addresses, lanes, width)
        memory[indices] = data
    else:
        raise OutOfBounds("write to a kernel parameter")

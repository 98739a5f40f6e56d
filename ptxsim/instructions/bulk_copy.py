"""TMA: `cp.async.bulk`, with or without a tensor map and in both directions, and `st.async`.

As with `cp.async`, bytes bound for shared memory move at once under a NEVER stamp. Bytes bound
for global memory are held back until their group is waited for.
"""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ptxsim import spaces
from ptxsim.barriers import MBarrier
from ptxsim.clocks import FENCED, NEVER, make_stamp
from ptxsim.decoding import BITS, Address, Effect, Instruction, each_lane, effect
from ptxsim.faults import IllegalOperation, Misaligned, OutOfBounds, Unsupported
from ptxsim.instructions.load_store import gather_bytes, take_cache_hints, take_vector
from ptxsim.lanes import Array
from ptxsim.machine import Cta, Warp
from ptxsim.shared import OFFSET_MASK, RANK_SHIFT, Cells
from ptxsim.tensor_map import TENSOR_MAP_BYTES, TensorMap, decode_tensor_map, swizzled

_CHUNK = 16  # everything that the accelerator moves is a multiple of this, and aligned to it
_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_DIMENSIONS = ("1d", "2d", "3d", "4d", "5d")


def _check_multiple(what: str, value: int, unit: int) -> None:
    if value % unit:
        raise Misaligned(f"{what} {value:#x} is not a multiple of {unit}")


def _global_bytes(warp: Warp, start: int, nbytes: int, write: bool) -> Array:
    _check_multiple("the global address", start, _CHUNK)
    _check_multiple("the size", nbytes, _CHUNK)
    if not nbytes:
        raise IllegalOperation("a bulk copy of no bytes")
    return warp.grid.memory.view(start, start + nbytes, write, warp.early)


@lru_cache(maxsize=256)
def _chunk_offsets(start: int, nbytes: int, swizzle: int) -> Array:
    return swizzled(np.arange(start, start + nbytes, _CHUNK), swizzle)


def _footprint(cta: Cta, address: int, nbytes: int, swizzle: int) -> tuple[Cells, Cells]:
    """The cells of a copy in shared memory, and its chunks in the order of the data."""
    start = address & OFFSET_MASK
    _check_multiple("the shared address", start, _CHUNK)
    cta.shared.check_bounds(start, start + nbytes)
    cells = cta.shared.cell_range(start, start + nbytes)  # a swizzle stays within its row
    if swizzle:
        return cells, _chunk_offsets(start, nbytes, swizzle) // _CHUNK
    return cells, slice(start // _CHUNK, (start + nbytes) // _CHUNK)


def _complete_later(warp: Warp, cta: Cta, barrier: MBarrier, cells: Cells, nbytes: int) -> None:
    """Claims cells for a write that will count its bytes on an mbarrier."""
    step = warp.step
    cta.shared.write(cells, warp.clock, make_stamp(barrier.agent, NEVER, step))
    issued = warp.publish(release=False)

    def land() -> None:
        cta.shared.restamp(cells, barrier.stamp(step))
        barrier.copies_in_flight -= 1
        barrier.gathered.join(issued)
        barrier.update(nbytes=-nbytes)

    barrier.copies_in_flight += 1
    barrier.in_flight.append(land)


def _check_together(destination: int, signal: int, group: int = 1) -> None:
    if (destination >> RANK_SHIFT) // group != (signal >> RANK_SHIFT) // group:
        apart = "CTAs" if group == 1 else "pairs of CTAs"
        raise OutOfBounds(f"the destination and its mbarrier are in different {apart}")


class _Delivery:
    """The operands that end a copy into shared memory: its mbarrier, multicast mask and policy.

    With a `group` of 2, the mbarrier may be in either CTA of the destination's pair, and a
    multicast signals the same side of every pair that it reaches.
    """

    def __init__(self, i: Instruction, space: str, destination: Address, group: int = 1) -> None:
        i.need(_COMPLETE_TX)
        self.space, self.destination, self.signal = space, destination, i.address()
        self.ranks = i.source(16) if i.take("multicast::cluster") else None
        self.group = group
        take_cache_hints(i)

    def __call__(self, warp: Warp, lane: int, data: Array, nbytes: int, swizzle: int = 0) -> None:
        """`nbytes` is what the mbarrier counts, which leaves out any padding."""
        r = warp.registers
        destination, signal = self.destination.of_lane(r, lane), self.signal.of_lane(r, lane)
        _check_together(destination, signal, self.group)
        if self.ranks is None:
            ctas = [spaces.shared_cta(warp, self.space, destination)]
        else:
            ctas = warp.cluster.ctas_in(r[self.ranks].item(lane))
        for cta in ctas:
            rank = cta.rank - cta.rank % self.group + (signal >> RANK_SHIFT) % self.group
            barrier = warp.cluster.cta_at(rank << RANK_SHIFT).mbarrier(signal, warp.clock)
            cells, chunks = _footprint(cta, destination, data.size, swizzle)
            _complete_later(warp, cta, barrier, cells, nbytes)
            cta.shared.rows(_CHUNK)[chunks] = data.reshape(-1, _CHUNK)


@dataclass
class _StoreQueue:
    """One thread's bulk stores. It is their agent, with an epoch for each commit group."""

    agent: int
    committed: int = 0
    stores: list[tuple[int, Array, Array]] = field(default_factory=list)  # group, target, data

    def finish(self, groups: float = float("inf")) -> None:
        while self.stores and self.stores[0][0] <= groups:
            _, target, data = self.stores.pop(0)
            target[...] = data


class _StoreQueues(dict[int, _StoreQueue]):
    def __init__(self, warp: Warp) -> None:
        self.warp = warp

    def __missing__(self, lane: int) -> _StoreQueue:
        cluster = self.warp.cluster
        queue = self[lane] = _StoreQueue(cluster.agents.add(f"a bulk store of {self.warp.name}"))
        cluster.at_end.append(queue.finish)
        return queue


def _read_shared(warp: Warp, address: int, nbytes: int, swizzle: int, stamp: int) -> Array:
    cta = spaces.shared_cta(warp, "shared::cta", address)
    cells, chunks = _footprint(cta, address, nbytes, swizzle)
    cta.shared.read(cells, warp.clock, stamp, FENCED)
    return cta.shared.rows(_CHUNK)[chunks].flatten()


@effect("cp.async.bulk")
def bulk_copy(i: Instruction) -> Effect:
    i.need_architecture(90)
    to = i.need("shared::cluster", "shared::cta", "global")
    i.need("shared::cta" if to == "global" else "global")
    destination, source, size = i.address(), i.address(), i.source(32)

    if to != "global":
        deliver = _Delivery(i, to, destination)

        def load(warp: Warp, lane: int) -> None:
            nbytes = warp.registers[size].item(lane)
            start = source.of_lane(warp.registers, lane)
            deliver(warp, lane, _global_bytes(warp, start, nbytes, write=False), nbytes)

        return each_lane(load)

    i.need("bulk_group")
    take_cache_hints(i)

    def store(warp: Warp, lane: int) -> None:
        nbytes, queue = warp.registers[size].item(lane), warp.unit(_StoreQueues)[lane]
        target = _global_bytes(warp, destination.of_lane(warp.registers, lane), nbytes, write=True)
        stamp = make_stamp(queue.agent, queue.committed + 1, warp.step)
        data = _read_shared(warp, source.of_lane(warp.registers, lane), nbytes, 0, stamp)
        queue.stores.append((queue.committed + 1, target, data))

    return each_lane(store)


def _tensor_map_at(warp: Warp, space: str | None, address: int) -> TensorMap:
    _check_multiple("the tensor map's address", address, 64)
    if space is None:
        space, address = spaces.from_generic(address)
    if space == "global":
        return decode_tensor_map(_global_bytes(warp, address, TENSOR_MAP_BYTES, False).tobytes())
    if space != "param" or address + TENSOR_MAP_BYTES > len(warp.grid.parameters):
        raise IllegalOperation("a tensor map must be in global memory or a __grid_constant__")
    return decode_tensor_map(warp.grid.parameters[address : address + TENSOR_MAP_BYTES].tobytes())


class _Box:
    """The operand [tensor map, {coordinates}]."""

    def __init__(self, i: Instruction) -> None:
        rank = int(i.need(*_DIMENSIONS)[0])
        i.take("tile")
        if i.unpack() != 2:
            raise Unsupported("expected [tensor map, {coordinates}]")
        self.address, self.coordinates = i.address(), i.sources(32, rank)

    def __call__(
        self, warp: Warp, lane: int, write: bool
    ) -> tuple[TensorMap, tuple[Array, tuple[slice, ...]] | None]:
        tensor = _tensor_map_at(warp, None, self.address.of_lane(warp.registers, lane))
        corner = [warp.registers[slot].view(np.int32).item(lane) for slot in self.coordinates]
        return tensor, tensor.window(warp.grid.memory, corner, write, warp.early)


@effect("cp.async.bulk.tensor")
def tensor_copy(i: Instruction) -> Effect:
    i.need_architecture(90)
    to = i.need("shared::cluster", "shared::cta", "global")
    i.need("shared::cta" if to == "global" else "global")

    if to != "global":
        destination, box = i.address(), _Box(i)
        if group := i.take("cta_group::1", "cta_group::2"):
            i.need_family(100, 110)
        deliver = _Delivery(i, to, destination, 2 if group == "cta_group::2" else 1)

        def load(warp: Warp, lane: int) -> None:
            _check_multiple("the shared address", destination.of_lane(warp.registers, lane), 128)
            tensor, window = box(warp, lane, write=False)
            data = np.zeros(tensor.box[::-1], np.uint8)
            if window:
                data[window[1]] = window[0]
            deliver(warp, lane, tensor.as_in_shared(data), data.size, tensor.swizzle)

        return each_lane(load)

    i.need("bulk_group")
    box, source = _Box(i), i.address()
    take_cache_hints(i)

    def store(warp: Warp, lane: int) -> None:
        address, queue = source.of_lane(warp.registers, lane), warp.unit(_StoreQueues)[lane]
        _check_multiple("the shared address", address, 128)
        tensor, window = box(warp, lane, write=True)
        stamp = make_stamp(queue.agent, queue.committed + 1, warp.step)
        data = _read_shared(warp, address, tensor.box_bytes, tensor.swizzle, stamp)
        if window:
            inside = data.reshape(tensor.box[::-1])[window[1]]
            queue.stores.append((queue.committed + 1, window[0], inside))

    return each_lane(store)


@effect("cp.async.bulk.commit_group")
def commit_group(i: Instruction) -> Effect:
    def commit(warp: Warp, lane: int) -> None:
        # A thread that has stored nothing need not count: its groups so far are all empty.
        if queue := warp.unit(_StoreQueues).get(lane):
            queue.committed += 1

    return each_lane(commit)


@effect("cp.async.bulk.wait_group")
def wait_group(i: Instruction) -> Effect:
    only_reads, allowed = i.take("read"), i.constant()

    def wait(warp: Warp, lane: int) -> None:
        queue = warp.unit(_StoreQueues).get(lane)
        if queue and queue.committed > allowed:
            warp.clock.learn(make_stamp(queue.agent, queue.committed - allowed))
            if not only_reads:
                queue.finish(queue.committed - allowed)

    return each_lane(wait)


@effect("cp.async.bulk.prefetch.L2.global")
def prefetch_bytes(i: Instruction) -> Effect:
    i.need_architecture(90)
    source, size = i.address(), i.source(32)
    take_cache_hints(i)

    def prefetch(warp: Warp, lane: int) -> None:
        _global_bytes(
            warp, source.of_lane(warp.registers, lane), warp.registers[size].item(lane), write=False
        )

    return each_lane(prefetch)


@effect("cp.async.bulk.prefetch.tensor")
def prefetch_box(i: Instruction) -> Effect:
    i.need_architecture(90)
    i.need("L2")
    i.need("global")
    box = _Box(i)
    take_cache_hints(i)

    def prefetch(warp: Warp, lane: int) -> None:
        box(warp, lane, write=False)

    return each_lane(prefetch)


@effect("prefetch")
def prefetch_tensor_map(i: Instruction) -> Effect:
    i.need_architecture(90)
    i.need("tensormap")
    space, address = i.take("param"), i.address()

    def prefetch(warp: Warp, lane: int) -> None:
        _tensor_map_at(warp, space, address.of_lane(warp.registers, lane))

    return each_lane(prefetch)


@effect("st.async")
def store_async(i: Instruction) -> Effect:
    i.need_architecture(90)
    i.take("weak")
    i.need("shared::cluster")
    i.need(_COMPLETE_TX)
    count, name = take_vector(i)
    destination, slots, signal = i.address(), i.sources(BITS[name], count), i.address()
    width = i.store_bytes = count * BITS[name] // 8

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        addresses, signals = destination(r, lanes), signal(r, lanes)
        data = gather_bytes(r, slots, BITS[name], lanes)
        for at in sorted(set(signals.tolist())):
            rows = signals == at
            cta, place = spaces.locate_shared(warp, "shared::cluster", addresses[rows], width)
            _check_together(cta.rank << RANK_SHIFT, at)
            barrier = cta.mbarrier(at, warp.clock)
            _complete_later(warp, cta, barrier, place.cells, len(place.rows) * width)
            cta.shared.rows(width)[place.rows] = data[rows]

    return run

"""Runs a launch: clusters one at a time, and the warps of a cluster in a seeded random order."""

from collections.abc import Callable, Sequence
from math import prod
from random import Random

import numpy as np

from ptxsim.faults import (
    Deadlock,
    DependentLaunchViolation,
    Fault,
    IllegalOperation,
    RegisterHazard,
)
from ptxsim.kernel import Kernel, Step
from ptxsim.lanes import Array, as_predicate, where_true
from ptxsim.machine import Cluster, Dim3, Grid, Path, Warp
from ptxsim.memory import Memory
from ptxsim.symbols import SHARED_START

# A turn lasts one of these numbers of steps: short ones mix warps, long ones let one run ahead.
_TURNS = (1, 4, 16, 64, 1024)
_SHARED_KIB = {
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    110: 227,
    120: 99,
    121: 99,
}


def launch(
    kernel: Kernel,
    parameters: Sequence[bytes],
    memory: Memory,
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    cluster: int | Sequence[int] = 1,
    shared_bytes: int = 0,
    dependent: bool = False,
    tcgen05_fences: bool = True,
    cp_async_fences: bool = True,
    on_sleep: Callable[[], None] = lambda: None,
    seed: int = 0,
    max_steps: int = 1_000_000,
) -> None:
    """Runs a kernel to its end, or raises a `Fault`.

    `parameters` holds the bytes of each parameter. `grid` counts CTAs, not clusters.
    `dependent` is a programmatic dependent launch. A warp that takes more than `max_steps` is
    taken to loop for ever. A launch that the driver would refuse raises `ValueError`.
    Without `tcgen05_fences`, every barrier is taken to have the two fences around it that the
    manual asks for and Triton leaves out. Without `cp_async_fences`, the same goes for the proxy
    fence after a `cp.async`. `on_sleep` is called at each `nanosleep`, and may change memory as
    another GPU would.
    """
    symbols = kernel.symbols
    mapped = Memory()
    mapped.regions += memory.regions
    for name, table in symbols.tables.items():
        mapped.map(table.ctypes.data, table.nbytes, name, writable=False, constant=True)
    if cluster == 1:
        cluster = symbols.entry.directives.get("reqnctapercluster", 1)
    state = Grid(
        symbols,
        kernel.step_names,
        kernel.narrowest_store,
        _pack_parameters(kernel, parameters),
        mapped,
        _dim3("grid", grid),
        _dim3("block", block),
        _dim3("cluster", cluster),
        shared_bytes,
        dependent,
        tcgen05_fences,
        cp_async_fences,
        on_sleep,
    )
    _check_limits(state)

    random = Random(seed)
    order = list(range(prod(state.clusters)))
    random.shuffle(order)
    with np.errstate(all="ignore"):  # inactive lanes compute on garbage
        for index in order:
            _run_cluster(kernel, Cluster(state, index), random, max_steps)
    if dependent and not state.has_waited:
        raise DependentLaunchViolation(f"{kernel.name} never executes griddepcontrol.wait")


def _dim3(name: str, size: int | Sequence[int]) -> Dim3:
    sizes = list(size) if isinstance(size, Sequence) else [size]
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise ValueError(f"{name}={size}: expected one to three positive sizes")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _pack_parameters(kernel: Kernel, parameters: Sequence[bytes]) -> Array:
    declared = kernel.symbols.variables("param")
    expected, given = [variable.nbytes for variable in declared], [len(p) for p in parameters]
    if given != expected:
        raise ValueError(f"parameters of {given} bytes: {kernel.name} takes {expected}")
    packed = np.zeros(kernel.symbols.parameter_bytes, np.uint8)
    for variable, value in zip(declared, parameters, strict=True):
        start = kernel.symbols.addresses[variable.name]
        packed[start : start + len(value)] = np.frombuffer(value, np.uint8)
    return packed


def _check_limits(grid: Grid) -> None:
    entry = grid.symbols.entry
    threads = min(1024, prod(entry.directives.get("maxntid", (1024,))))
    if prod(grid.cta_shape) > threads:
        raise ValueError(f"block={grid.cta_shape}: {entry.name} allows {threads} threads")
    for name, shape, directive in (
        ("block", grid.cta_shape, "reqntid"),
        ("cluster", grid.cluster_shape, "reqnctapercluster"),
    ):
        if shape != _dim3(name, required := entry.directives.get(directive, shape)):
            raise ValueError(f"{name}={shape}: {entry.name} requires {required}")
    ctas = 8 if entry.architecture >= 90 else 1
    if prod(grid.cluster_shape) > ctas:
        raise ValueError(f"cluster={grid.cluster_shape}: sm_{entry.architecture} allows {ctas}")
    if prod(grid.clusters) * prod(grid.cluster_shape) != prod(grid.shape):
        raise ValueError(f"grid={grid.shape}: not a multiple of cluster={grid.cluster_shape}")
    static = grid.symbols.dynamic_start - SHARED_START
    room = _SHARED_KIB.get(entry.architecture, 48) * 1024 - static
    if not 0 <= grid.shared_bytes <= room:
        raise ValueError(f"shared_bytes={grid.shared_bytes}: sm_{entry.architecture} allows {room}")


def _run_cluster(kernel: Kernel, cluster: Cluster, random: Random, max_steps: int) -> None:
    ready = cluster.ready
    while True:
        while ready:
            warp = random.choice(ready)
            try:
                if not _take_turn(kernel.steps, warp, random.choice(_TURNS)):
                    ready.remove(warp)
                    warp.is_ready = False
                if warp.steps_taken > max_steps:
                    raise Deadlock(f"still running after {max_steps} steps")
            except Fault as fault:
                fault.place = fault.place or f"in {warp.name}: {kernel.step_names[warp.step]}"
                raise
        # Copies land only now, when nothing else can happen, and only those that are waited for.
        awaited = [
            barrier
            for cta in cluster.ctas
            for barrier in cta.mbarriers.values()
            if barrier.sleepers and barrier.in_flight
        ]
        if not awaited:
            break
        random.choice(awaited).land(random)

    if stuck := [warp for cta in cluster.ctas for warp in cta.warps if warp.live]:
        lines = [_describe_wait(kernel, warp, path) for warp in stuck for path in warp.paths]
        raise Deadlock("\n  ".join(["no warp can go on", *lines]))
    for finish in cluster.at_end:
        finish()


def _describe_wait(kernel: Kernel, warp: Warp, path: Path) -> str:
    who = warp.name if len(warp.paths) == 1 else f"{warp.name}, lanes {path.lanes:#010x},"
    what = " or ".join(map(str, path.asleep_on)) or "its other lanes"
    return f"{who} waits for {what}: {kernel.step_names[path.step]}"


def _take_turn(steps: list[Step], warp: Warp, length: int) -> bool:
    """Executes up to `length` steps. Returns whether the warp can go on."""
    registers, paths = warp.registers, warp.paths
    for _ in range(length):
        path = paths[0] if len(paths) == 1 else _choose_path(steps, warp)
        if path is None or path.asleep_on or path.parked:
            return False
        warp.path, warp.step = path, path.step
        warp.steps_taken += 1
        step, lanes = steps[path.step], path.lanes
        if step.guard is not None:
            lanes &= where_true(registers[step.guard]) ^ step.flip
        if step.members and lanes:
            members = step.members(registers, lanes) & warp.live
            if members & ~path.lanes:
                path.parked = True
                continue
            if members != lanes:
                raise IllegalOperation(f"lanes {lanes:#010x} execute it; {members:#010x} must")
        path.step += 1
        if not lanes:
            continue
        if warp.owned and not warp.owned.keys().isdisjoint(step.touched):
            _check_owned_registers(step, warp)
        if lanes == warp.live or not step.results:
            step.run(warp, lanes)
        else:
            before = [registers[slot] for slot in step.results]
            step.run(warp, lanes)
            active = as_predicate(lanes)
            for slot, old in zip(step.results, before, strict=True):
                registers[slot] = np.where(active, registers[slot], old)
    return True


def _choose_path(steps: list[Step], warp: Warp) -> Path | None:
    """Merges paths that have met, and picks the one furthest behind, so that others will."""
    awake: dict[int, Path] = {}
    for path in [path for path in warp.paths if not path.asleep_on]:
        if (kept := awake.setdefault(path.step, path)) is not path:
            kept.lanes |= path.lanes
            kept.parked = False
            warp.paths.remove(path)
    if runnable := [step for step, path in awake.items() if not path.parked]:
        return awake[min(runnable)]

    # Lanes that wait in different bar.warp.sync instructions release each other.
    syncing = [p for p in awake.values() if steps[p.step].parts[0].instruction.is_warp_barrier]
    present = sum(path.lanes for path in syncing)
    released = None
    for path in syncing:
        members = steps[path.step].members
        if members and not members(warp.registers, path.lanes) & warp.live & ~present:
            path.step, path.parked, released = path.step + 1, False, path
    return released


def _check_owned_registers(step: Step, warp: Warp) -> None:
    owned, names = warp.owned, warp.grid.symbols.names
    for part in step.parts:
        instruction = part.instruction
        pending = [slot for slot in instruction.reads if slot in owned and owned[slot][1]]
        if pending and instruction.is_copy:
            # Compilers carry accumulators round a loop in moves that ptxas then removes.
            owned[instruction.writes[0]] = owned[pending[0]]
        elif touched := pending + [slot for slot in instruction.writes if slot in owned]:
            role = "an accumulator" if owned[touched[0]][1] else "operand A"
            fault = RegisterHazard(
                f"{names[touched[0]]} is {'read' if pending else 'overwritten'} while it is "
                f"{role} of a wgmma that has not been waited for"
            )
            fault.place = f"in {warp.name}: {part.statement}"
            raise fault

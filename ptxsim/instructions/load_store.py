"""Loads, stores, atomics, prefetches and conversions between address spaces."""

from typing import NamedTuple

import numpy as np

from ptxsim import global_order, spaces
from ptxsim.decoding import BITS, INTEGERS, Effect, Instruction, Pure, apply, effect, pure
from ptxsim.faults import DependentLaunchViolation, Unsupported
from ptxsim.instructions.integer import REDUCTIONS, Function, dtype_of
from ptxsim.lanes import (
    ALL_LANES,
    Array,
    Registers,
    as_indices,
    broadcast,
    select,
    spread,
    unsigned,
)
from ptxsim.machine import Warp
from ptxsim.memory import checked_span
from ptxsim.shared import OFFSET_MASK, RANK_SHIFT
from ptxsim.spaces import SHARED_SPACES, WINDOW_SHIFT, WINDOWS

SCOPES = ("cta", "cluster", "gpu", "sys")
DATA_TYPES = (*INTEGERS, "f32", "f64")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")
_POLICY = 0x5EED_CAC4E  # what createpolicy gives; the real encoding is opaque too


def take_cache_hints(i: Instruction) -> None:
    """Takes the L2 modifiers, and the policy operand that comes last with `.L2::cache_hint`."""
    i.take("L2::64B", "L2::128B", "L2::256B")
    if i.take("L2::cache_hint"):
        i.source(64)


def take_vector(i: Instruction) -> tuple[int, str]:
    count, name = int((i.take("v2", "v4") or "v1")[1:]), i.need(*DATA_TYPES)
    if count * BITS[name] > 128:
        raise Unsupported("an access of more than 16 bytes")
    return count, name


def gather_bytes(registers: Registers, slots: list[int], bits: int, lanes: int) -> Array:
    """The low `bits` of some registers, side by side, as a row of bytes for each active lane."""
    columns = np.array([registers[slot] for slot in slots]).T
    return np.ascontiguousarray(select(columns, lanes), unsigned(bits)).view(np.uint8)


class _Order(NamedTuple):
    """How an access to global memory synchronises with the rest of the GPU."""

    is_strong: bool
    is_flag: bool
    acquires: bool
    releases: bool


def _take_access_modifiers(i: Instruction) -> tuple[str | None, _Order]:
    """Returns the state space and the order. There is no cache, so hints are dropped."""
    strength = i.take("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
    is_wide = i.take(*SCOPES) not in ("cta", "cluster")
    i.take("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    i.take("L1::no_allocate", *[f"L1::{policy}" for policy in _EVICTIONS])
    space = i.take("global", "const", "local", "param", *SHARED_SPACES)
    is_strong = strength not in (None, "weak") or i.name in ("atom", "red")
    order = _Order(
        is_strong,
        is_flag=is_strong and space in (None, "global"),
        acquires=is_wide and strength in ("acquire", "acq_rel"),
        releases=is_wide and strength in ("release", "acq_rel"),
    )
    return "global" if space == "const" else space, order


@effect("ld", "ldu")
def load(i: Instruction) -> Effect:
    space, order = _take_access_modifiers(i)
    is_read_only = i.take("nc")
    count, name = take_vector(i)
    slots = i.destinations(BITS[name], count, or_wider=True)
    is_fixed = space == "param" and i.operands[0].strip("[]").split("+")[0] in i.symbols.addresses
    address = i.address()
    take_cache_hints(i)
    width, dtype = count * BITS[name] // 8, dtype_of(name)
    stored = unsigned(i.symbols.bits(slots[0]))

    def fetch(warp: Warp, lanes: int) -> list[Array]:
        addresses = address(warp.registers, lanes)
        data = spaces.load(warp, space, addresses, lanes, width, plain=not order.is_strong)
        if order.is_flag:
            global_order.read_flags(warp, addresses, order.acquires)
        if is_read_only and warp.grid.dependent:
            _check_may_be_hoisted(warp, addresses, width)
        return list(spread(data, lanes).view(dtype).T.astype(stored, order="C"))

    def run(warp: Warp, lanes: int) -> None:
        if is_fixed:  # every lane of every warp gets the same
            known = warp.grid.parameter_loads
            values = known.get(warp.step) or known.setdefault(warp.step, fetch(warp, ALL_LANES))
        else:
            values = fetch(warp, lanes)
        for slot, value in zip(slots, values, strict=True):
            warp.registers[slot] = value

    return run


def _check_may_be_hoisted(warp: Warp, addresses: Array, width: int) -> None:
    try:
        warp.grid.memory.load(addresses, width, early=True)
    except DependentLaunchViolation as fault:
        raise DependentLaunchViolation(f"ptxas may move an ld.global.nc up to a {fault}") from None


@effect("st")
def store(i: Instruction) -> Effect:
    space, order = _take_access_modifiers(i)
    count, name = take_vector(i)
    address, slots = i.address(), i.sources(BITS[name], count, or_wider=True)
    take_cache_hints(i)
    if space is None or space in SHARED_SPACES:
        i.store_bytes = count * BITS[name] // 8

    def run(warp: Warp, lanes: int) -> None:
        data = gather_bytes(warp.registers, slots, BITS[name], lanes)
        addresses = address(warp.registers, lanes)
        spaces.store(warp, space, addresses, lanes, data, plain=not order.is_flag)
        if order.is_flag:
            global_order.write_flags(warp, addresses, order.releases)

    return run


_ATOMICS: dict[str, Function] = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@effect("atom", "red")
def atomic(i: Instruction) -> Effect:
    (space, order), operation = _take_access_modifiers(i), i.need(*_ATOMICS)
    name = i.need("b32", "u32", "s32", "b64", "u64", "s64", "f32", "f64")
    bits, function = BITS[name], _ATOMICS[operation]
    dtype = np.dtype(f"f{bits // 8}") if name[0] == "f" else dtype_of(name)
    d = i.destination(bits) if i.name == "atom" else i.symbols.sink(bits)
    address = i.address()
    operands = [i.source(bits) for _ in range(2 if operation == "cas" else 1)]
    take_cache_hints(i)
    if space != "global":
        i.store_bytes = bits // 8

    def run(warp: Warp, lanes: int) -> None:
        r = warp.registers
        result = np.zeros_like(r[d])
        for lane in as_indices(lanes).tolist():
            target = _atomic_target(warp, space, address(r, 1 << lane), bits // 8).view(dtype)
            result[lane] = target.view(result.dtype)[0]
            target[:] = function(target, *[r[slot].view(dtype)[lane] for slot in operands])
        if order.is_flag:
            if i.name == "atom":
                global_order.read_flags(warp, address(r, lanes), order.acquires)
            global_order.write_flags(warp, address(r, lanes), order.releases)
        r[d] = result

    return run


def _atomic_target(warp: Warp, space: str | None, address: Array, width: int) -> Array:
    if space is None:
        space, inner = spaces.from_generic(address.item())
        address = np.array([inner])
    if space in SHARED_SPACES:
        cta, footprint = spaces.locate_shared(warp, space, address, width)
        cta.shared.update(footprint.cells, warp.clock, warp.stamp())
        target: Array = cta.shared.rows(width)[footprint.rows.item()]
        return target
    start, end = checked_span(address, width)
    return warp.grid.memory.view(start, end, True, warp.early)


@effect("prefetch.global")
def prefetch(i: Instruction) -> Effect:
    i.need("L1", "L2", "L2::evict_last", "L2::evict_normal")
    address = i.address()

    def run(warp: Warp, lanes: int) -> None:
        warp.grid.memory.load(address(warp.registers, lanes), 1, warp.early)

    return run


@pure("createpolicy.fractional")
def create_policy(i: Instruction) -> Pure:
    priorities = [f"L2::{policy}" for policy in _EVICTIONS]
    i.need(*priorities)
    i.take(*priorities)
    i.need("b64")
    d = i.destination(64)
    if i.operands:
        i.operand()  # the fraction of accesses that the policy applies to
    return apply(lambda policy: policy, d, i.symbols.literal(_POLICY, 64))


@pure("cvta")
def convert_address(i: Instruction) -> Pure:
    to_space, space = i.take("to"), i.need("const", *WINDOWS, *SHARED_SPACES)
    i.need("u64")
    space = "shared::cluster" if space in SHARED_SPACES else space
    window = i.symbols.literal(WINDOWS.get(space, 0) << WINDOW_SHIFT, 64)
    return apply(np.subtract if to_space else np.add, i.destination(64), i.source(64), window)


@pure("mapa")
def map_to_rank(i: Instruction) -> Pure:
    i.need_architecture(90)
    is_shared, bits = i.take("shared::cluster"), BITS[i.need("u32", "u64")]
    window = 0 if is_shared else WINDOWS["shared::cluster"] << WINDOW_SHIFT
    kept = broadcast(window | OFFSET_MASK, bits)
    return apply(
        lambda address, rank: address & kept | rank.astype(kept.dtype) << RANK_SHIFT,
        *(i.destination(bits), i.source(bits), i.source(32)),
    )

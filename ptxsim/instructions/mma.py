"""Warp-level matrix instructions: `mma.sync`, `ldmatrix` and `stmatrix`."""

from collections.abc import Callable

import numpy as np

from ptxsim import spaces
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import IllegalOperation, Unsupported
from ptxsim.floats import SUB_BYTE_BITS
from ptxsim.instructions.fragments import (
    ACCUMULATOR_OF,
    ELEMENT_BYTES,
    accumulate,
    need_whole_warp,
    operand_reader,
    scaled,
    take_scale_count,
    uniform,
    unpad,
)
from ptxsim.lanes import Array, Registers
from ptxsim.machine import Warp


@effect("mma.sync.aligned")
def multiply(i: Instruction) -> Effect:
    i.aligned()
    i.need("row")
    i.need("col")
    if small := i.take("kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"):
        return _multiply_small_floats(i, small.removeprefix("kind::"))
    depth = int(i.need("m16n8k8", "m16n8k16", "m16n8k32").partition("k")[2])
    a_type, b_type = i.need(*ELEMENT_BYTES), i.need(*ELEMENT_BYTES)
    if a_type in ("e4m3", "e5m2"):
        i.need_architecture(89)
    kind = i.need(ACCUMULATOR_OF[a_type])
    i.need(kind)
    saturates = kind == "s32" and bool(i.take("satfinite"))
    k_tiles = depth * ELEMENT_BYTES[a_type] // 16
    if k_tiles not in (1, 2):
        raise Unsupported(f"k{depth} with .{a_type}")
    d = i.destinations(32, 4)
    read_a = operand_reader(i.sources(32, 2 * k_tiles), 16, a_type)
    read_b = operand_reader(i.sources(32, k_tiles), 8, b_type)
    c = i.sources(32, 4)

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        r = warp.registers
        accumulate(r, read_a(r).dot(read_b(r).T), c, d, kind, saturates)

    return run


def _scale_applier(
    i: Instruction, rows: int, count: int, scale_type: str
) -> Callable[[Registers, Array], Array]:
    """Takes the operands `word, {first byte, selector}`. Row r has its scales in a thread of quad
    r % 8. The selector picks one of four for B, and one of two pairs for A."""
    word, (first, selector) = i.source(32), i.sources(16, 2)
    threads, row = rows // 8, np.arange(rows)

    def apply(r: Registers, values: Array) -> Array:
        if (chosen := uniform(r[selector]) * threads) >= 4:
            raise IllegalOperation(f"scales are to come from thread {chosen} of a quad")
        words = r[word].take(row % 8 * 4 + chosen + row // 8)
        scale_bytes = words.view(np.uint8).reshape(rows, 4)
        return scaled(values, scale_bytes, uniform(r[first]), count, scale_type)

    return apply


def _multiply_small_floats(i: Instruction, kind: str) -> Effect:
    """The forms that sm120 added. With k32, every value has a byte; with k64, a nibble."""
    count, is_packed = take_scale_count(i, kind), kind.startswith("mxf4")
    i.need("m16n8k64" if is_packed else "m16n8k32")
    elements = ("e2m1",) if is_packed else ("e4m3", "e5m2", *SUB_BYTE_BITS)
    a_type, b_type = (i.need(*elements) + "x2" * is_packed for _ in range(2))
    i.need_family(120)
    i.need("f32")
    i.need("f32")
    d = i.destinations(32, 4)
    read_a = operand_reader(i.sources(32, 4), 16, a_type)
    read_b = operand_reader(i.sources(32, 2), 8, b_type)
    c = i.sources(32, 4)
    if count:
        scale_type = i.need("ue8m0", "ue4m3") if count == 4 else i.need("ue8m0")
        scale_a, scale_b = (_scale_applier(i, rows, count, scale_type) for rows in (16, 8))

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        r = warp.registers
        a, b = read_a(r), read_b(r)
        if count:
            a, b = scale_a(r, a), scale_b(r, b)
        accumulate(r, a.dot(b.T), c, d, "f32", saturates=False)

    return run


def _take_tiles(
    i: Instruction, shape: str = "m8n8", element: str = "b16"
) -> tuple[str | None, int, bool]:
    i.aligned()
    for modifier in ("sync", "aligned", shape, element):
        i.need(modifier)
    return i.take("shared", "shared::cta"), int(i.need("x1", "x2", "x4")[1]), bool(i.take("trans"))


def _transposed(tiles: Array) -> Array:
    return np.ascontiguousarray(tiles.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1))


@effect("ldmatrix")
def load_tiles(i: Instruction) -> Effect:
    padded = i.take("b4x16_p64", "b6x16_p32")  # its codes end up in the low bits of bytes
    space, count, transpose = _take_tiles(i, "m8n16", "b8x16") if padded else _take_tiles(i)
    if padded:
        i.need_family(100, 110, 120)
        if transpose:
            raise Unsupported(".trans with .m8n16")
    slots, address = i.destinations(32, count), i.address()
    row_lanes = (1 << 8 * count) - 1  # each gives the address of one row

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        rows = spaces.load(warp, space, address(warp.registers, row_lanes), row_lanes, 16)
        if padded:
            rows = unpad(rows, int(padded[1]))
        tiles = (_transposed(rows) if transpose else rows).view(np.uint32).reshape(count, 32)
        for slot, tile in zip(slots, tiles, strict=True):
            warp.registers[slot] = tile

    return run


@effect("stmatrix")
def store_tiles(i: Instruction) -> Effect:
    i.need_architecture(90)
    space, count, transpose = _take_tiles(i)
    address, slots = i.address(), i.sources(32, count)
    row_lanes = (1 << 8 * count) - 1

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        tiles = np.array([warp.registers[slot] for slot in slots])
        rows = (_transposed(tiles) if transpose else tiles).view(np.uint8).reshape(-1, 16)
        spaces.store(warp, space, address(warp.registers, row_lanes), row_lanes, rows)

    return run


@effect("movmatrix.sync.aligned.m8n8.trans.b16")
def transpose_tile(i: Instruction) -> Effect:
    i.aligned()
    d, a = i.destination(32), i.source(32)

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        warp.registers[d] = _transposed(warp.registers[a]).view(np.uint32).ravel()

    return run

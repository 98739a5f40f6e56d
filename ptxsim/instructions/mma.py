"""Warp-level matrix instructions: `mma.sync`, `ldmatrix` and `stmatrix`."""

import numpy as np

from ptxsim import spaces
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import Unsupported
from ptxsim.instructions.fragments import (
    ACCUMULATOR_OF,
    ELEMENT_BYTES,
    accumulate,
    need_whole_warp,
    operand_reader,
)
from ptxsim.lanes import Array
from ptxsim.machine import Warp


@effect("mma.sync.aligned")
def multiply(i: Instruction) -> Effect:
    i.aligned()
    depth = int(i.need("m16n8k8", "m16n8k16", "m16n8k32").partition("k")[2])
    i.need("row")
    i.need("col")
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


def _take_tiles(i: Instruction) -> tuple[str | None, int, bool]:
    i.aligned()
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        i.need(modifier)
    return i.take("shared", "shared::cta"), int(i.need("x1", "x2", "x4")[1]), bool(i.take("trans"))


def _transposed(tiles: Array) -> Array:
    return np.ascontiguousarray(tiles.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1))


@effect("ldmatrix")
def load_tiles(i: Instruction) -> Effect:
    space, count, transpose = _take_tiles(i)
    slots, address = i.destinations(32, count), i.address()
    row_lanes = (1 << 8 * count) - 1  # each gives the address of one row

    def run(warp: Warp, lanes: int) -> None:
        need_whole_warp(lanes)
        rows = spaces.load(warp, space, address(warp.registers, row_lanes), row_lanes, 16)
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

"""Describes routing.cuh, sort.cuh and spread.cuh: how rows find their experts."""

import struct
from typing import NamedTuple

from packmul.hardware import Hardware
from packmul.kernels.gemm.base import LENGTH_STEP
from packmul.kernels.sources import headers
from packmul.runtime import LaunchShape, Program

ROUTING = struct.Struct("2Q Qq q 2i")
"""`Routing`: pieces, sources; ids and their size; an expert's bytes; experts, top_k."""
SORTING = struct.Struct("Qq 2Q 4i Q2i Q2i")
"""`Sorting`: indices and their size; places, sources; rows, experts, top_k, share; two lists."""
SPREADING = struct.Struct("3Q q 2I")
"""`Spreading`: x, rows, places; x's pitch; a row's vectors, top_k."""
NO_ROUTING = bytes(ROUTING.size)

M_TILE_WORDS = 4  # a list has one more entry, for its count
_WARPS = 16
_GROUP_BYTES = 16
_SPREAD_THREADS = 128


class Grouping(NamedTuple):
    """What the host knows of a grouped matmul's rows."""

    experts: int
    sorted: bool = True  # if not, each row is a piece of its own
    gathers: bool = False


def max_m_tiles(m: int, tile_tokens: int, grouping: Grouping | None) -> int:
    """That `m` rows can fall into, whatever their routing."""
    if grouping is None:
        return -(-m // tile_tokens)
    if not grouping.sorted:
        return m
    groups = min(m, grouping.experts + 1)  # offsets may leave rows over
    return (m + groups * (tile_tokens - 1)) // tile_tokens


def sort_program() -> Program:
    source = (
        f'constexpr int kWarps = {_WARPS}, kLengthStep = {LENGTH_STEP};\n#include "moe/sort.cuh"\n'
    )
    return Program("packmul_sort", source, headers())


def sort_shape(hardware: Hardware, ids: int, experts: int) -> LaunchShape:
    """Every block reads all ids, so more blocks only share the scattered writes."""
    blocks = max(2, min(-(-ids // (32 * _WARPS)), hardware.sms // 4)) if ids else 1
    shared_bytes = _GROUP_BYTES * (experts + 1)
    return LaunchShape(blocks, 32 * _WARPS, shared_bytes, dependent=hardware.has_tma)


def spread_program() -> Program:
    source = f'constexpr int kThreads = {_SPREAD_THREADS};\n#include "moe/spread.cuh"\n'
    return Program("packmul_spread", source, headers())


def spread_shape(hardware: Hardware, tokens: int, vectors: int) -> LaunchShape:
    blocks = tokens * -(-vectors // _SPREAD_THREADS)
    return LaunchShape(blocks, _SPREAD_THREADS, dependent=hardware.has_tma)

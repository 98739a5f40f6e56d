"""The 64-bit descriptors by which `wgmma` and `tcgen05` find a matrix in shared memory.

    bits 13..0 start | 29..16 leading offset | 45..32 stride offset (all in units of 16 bytes)
    bits 51..49 base offset | 63..62 swizzle: none, 128, 64, 32

`tcgen05` also wants 1 in bits 48..46, and has rarer layouts under bits 52 and 61.
"""

from functools import lru_cache

import numpy as np

from ptxsim.clocks import FENCED, Clock
from ptxsim.faults import Unsupported
from ptxsim.lanes import Array
from ptxsim.shared import SharedMemory
from ptxsim.tensor_map import swizzled

K_BYTES = 32  # the depth of every MMA


def _fields(descriptor: int) -> tuple[int, int, int, int]:
    """The start, the two offsets and the span of the swizzle, in bytes."""
    span = (0, 128, 64, 32)[descriptor >> 62]
    if span and descriptor >> 49 & 7:  # it only shifts the pattern of a swizzle
        raise Unsupported("a matrix descriptor with a base offset")
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    return start, leading, stride, span


@lru_cache(maxsize=4096)
def k_major(descriptor: int, first_row: int, rows: int, row_bytes: int = K_BYTES) -> Array:
    """Offsets of 16-byte chunks, in the order [row, chunk of K]."""
    start, leading, stride, span = _fields(descriptor)
    pitch = span or 16  # between the eight lines of a core matrix
    row, chunk = np.ogrid[first_row : first_row + rows, : row_bytes // 16]
    offsets = row % 8 * pitch + row // 8 * stride + chunk * (16 if span else leading)
    return swizzled(start + offsets, span).ravel()


@lru_cache(maxsize=4096)
def mn_major(descriptor: int, first_row: int, rows: int, element_bytes: int) -> Array:
    """Offsets of 16-byte chunks, in the order [k, chunk of rows]."""
    start, leading, stride, span = _fields(descriptor)
    pitch, per_chunk = span or 16, 16 // element_bytes
    k, chunk = np.ogrid[
        : K_BYTES // element_bytes, first_row // per_chunk : (first_row + rows) // per_chunk
    ]
    along_k, along_rows = (stride, leading) if span else (leading, stride)
    line, within = np.divmod(16 * chunk, pitch)
    offsets = k % 8 * pitch + k // 8 * along_k + line * along_rows + within
    return swizzled(start + offsets, span).ravel()


def read_chunks(shared: SharedMemory, offsets: Array, clock: Clock, stamp: int) -> Array:
    """A read through the asynchronous proxy. Returns [chunks, 16] bytes."""
    footprint = shared.locate(offsets, 16)
    shared.read(footprint.cells, clock, stamp, FENCED)
    return shared.rows(16).take(footprint.rows, axis=0)
